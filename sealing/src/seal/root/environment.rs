//! An image's variables: those of an OCI config, and those that Apptainer's scripts set.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use teesched_bundle::root::{PATH, is_hidden};
use teesched_common::asked::command::has;
use teesched_common::asked::shell;

use super::view::View;
use crate::seal::tools::{run, tool};

/// The root's directory for the shell that reads the scripts.
pub const SHELL: &str = ".teesched";
const SCRIPTS: &str = "/.singularity.d/env";
/// Before Singularity 2.3, this was the only script. It means nothing in an OCI image.
const OLD_SCRIPT: &str = "/environment";
/// Apptainer's own, which lead to no other program or library unless an app is chosen.
const STOCK: [&str; 3] = ["95-apps.sh", "99-base.sh", "99-runtimevars.sh"];

pub struct Environment<'a> {
    /// `NAME=VALUE`, from an OCI config.
    pub image: Vec<String>,
    user: &'a [String],
    /// By their paths in the guest, in order.
    scripts: Vec<String>,
}

/// Where a variable such as `PATH` leads.
#[derive(Clone, Default)]
pub struct Search {
    /// In order, unless scripts chose them.
    pub folders: Vec<String>,
    pub by_scripts: bool,
    /// There may be others, which only running the scripts would show.
    pub is_open: bool,
}

impl Search {
    pub fn of(value: &str) -> Self {
        Self { folders: value.split(':').map(Into::into).collect(), ..Self::default() }
    }
}

fn last_value<'a>(entries: &'a [String], name: &str) -> Option<&'a str> {
    entries.iter().rev().find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
}

/// The files that a script gives to `source` under no condition, and without hiding its errors.
fn always_sourced(text: &str) -> Vec<String> {
    let (mut files, mut depth) = (Vec::new(), 0);
    for shell::Command { start, words } in shell::outline(text).commands {
        let keywords = words.iter().take_while(|word| has(shell::KEYWORDS, word)).count();
        let count =
            |list| words.iter().take(keywords + 1).filter(|word| has(list, word)).count() as isize;
        depth += count("if case for while until {") - count("fi esac done }");
        if count("return exit") > 0 {
            break;
        }
        let is_joined =
            text[..start].trim_end_matches([' ', '\t', '\n', '\\']).ends_with(['&', '|', '(', '`']);
        let is_plain = || !text[start..].lines().next().unwrap_or_default().contains('>');
        if depth == 0 && has("source .", &words[0]) && !is_joined && is_plain() {
            files.extend(words.get(1).cloned());
        }
    }
    files
}

impl<'a> Environment<'a> {
    pub fn new(view: &View, mut image: Vec<String>, user: &'a [String]) -> Result<Self> {
        // Apptainer keeps the user's HOME, and adds what the image's PATH lacks of its own.
        image.retain(|entry| {
            entry.find('=').is_some_and(|at| at > 0) && !entry.starts_with("HOME=")
        });
        if let Some(path) = last_value(&image, "PATH") {
            let own = path.split(':').filter(|_| !path.is_empty());
            let lacking = PATH.split(':').filter(|folder| own.clone().all(|has| has != *folder));
            image
                .push(format!("PATH={}", own.clone().chain(lacking).collect::<Vec<_>>().join(":")));
        }
        let mut names = Vec::from_iter(image.is_empty().then(|| OLD_SCRIPT.to_owned()));
        if let Some(folder) = view.find(SCRIPTS)?.filter(|found| found.source.is_dir()) {
            names.clear();
            for entry in fs::read_dir(folder.source).context(SCRIPTS)? {
                let name = entry?.file_name().to_string_lossy().into_owned();
                if !name.starts_with('.') && Path::new(&name).extension().is_some_and(|e| e == "sh")
                {
                    names.push(format!("{SCRIPTS}/{name}"));
                }
            }
        }
        names.sort();
        let mut scripts = Vec::new();
        for name in names {
            scripts.extend(view.find(&name)?.filter(|found| found.source.is_file()).map(|_| name));
        }
        Ok(Self { image, user, scripts })
    }

    fn own_scripts(&self) -> impl Iterator<Item = &String> {
        self.scripts.iter().filter(|path| !STOCK.iter().any(|stock| path.ends_with(stock)))
    }

    /// Refuses a script that is sure to read a file which will not be there.
    pub fn check(&self, view: &View) -> Result<()> {
        let mut is_home_empty = last_value(self.user, "HOME").is_none();
        for script in self.own_scripts() {
            let text = view.text(script).unwrap_or_default();
            is_home_empty &=
                !text.split(|c| !shell::is_in_name(c) && c != '=').any(|w| w.starts_with("HOME="));
            for file in always_sourced(&text) {
                let is_at_home =
                    ["~/", "$HOME/", "${HOME}/"].iter().any(|home| file.starts_with(home));
                // A script may have written what is in a directory of the guest's own.
                let is_fixed = file.strip_prefix('/').is_some_and(|place| {
                    !place.contains(['$', '*', '?', '[', '{']) && !is_hidden(Path::new(place))
                });
                ensure!(
                    !(is_at_home && is_home_empty || is_fixed && view.find(&file)?.is_none()),
                    "the root's {script} reads {}, which the job will not have; remove that line, or test for the file first",
                    file.escape_debug()
                );
            }
        }
        Ok(())
    }

    /// It runs nothing, since the image may be hostile.
    pub fn search(&self, view: &View, name: &str, default: &str) -> Search {
        if let Some(value) = last_value(self.user, name) {
            return Search::of(value);
        }
        let mut search = Search::of(last_value(&self.image, name).unwrap_or(default));
        let text = self.own_scripts().map(|path| view.text(path)).collect::<Option<Vec<_>>>();
        search.is_open = text.is_none();
        let text = text.unwrap_or_default().join("\n");
        for line in text.lines().map(str::trim).filter(|l| !l.is_empty() && !l.starts_with('#')) {
            let (variable, value) =
                line.trim_start_matches("export ").split_once('=').unwrap_or((" ", ""));
            search.is_open |= variable.contains(|c: char| !c.is_alphanumeric() && c != '_')
                || value.contains([';', '&'])
                || value.contains(&format!("{name}="));
            if variable == name {
                let itself = [format!("${{{name}:-"), format!("${{{name}}}"), format!("${name}")];
                let value = itself.iter().fold(value.to_owned(), |v, form| v.replace(form, ":"));
                search.is_open |= value.contains(['$', '`', ' ', '\\', '~']);
                let value = value.replace(['"', '\'', '}'], "");
                search.folders.extend(value.split(':').map(Into::into));
                search.by_scripts = true;
            }
        }
        search.by_scripts |= search.is_open;
        search
    }

    /// If there are scripts, puts a shell for them in `folder`.
    ///
    /// Apptainer reads them with an interpreter of its own that knows bash's forms, whatever shell
    /// the image has. So the root gets this machine's bash, with its loader and libraries.
    pub fn add_shell(&self, folder: &Path) -> Result<()> {
        if self.scripts.is_empty() {
            return Ok(());
        }
        fs::create_dir(folder)?;
        fs::write(folder.join("environment.sh"), include_str!("environment.sh"))?;
        fs::copy("/bin/bash", folder.join("bash"))
            .context("cannot copy /bin/bash; install bash")?;
        for line in run(tool("ldd", "libc-bin")?.env_clear().arg("/bin/bash"))?.lines() {
            let (name, source) = match line.split_whitespace().collect::<Vec<_>>()[..] {
                [loader, ..] if loader.starts_with('/') => ("ld.so", loader),
                [name, "=>", library, ..] => (name, library),
                _ => continue,
            };
            fs::copy(source, folder.join(name)).with_context(|| format!("cannot copy {source}"))?;
        }
        ensure!(
            folder.join("ld.so").exists(),
            "ldd names no loader for /bin/bash; install bash again"
        );
        Ok(())
    }

    /// The words that start that shell.
    pub fn prefix(&self) -> Vec<String> {
        if self.scripts.is_empty() {
            return Vec::new();
        }
        let mut words = vec![format!("/{SHELL}/ld.so"), "--library-path".into()];
        words.extend([format!("/{SHELL}"), format!("/{SHELL}/bash")]);
        // -p ignores BASH_ENV and SHELLOPTS, which are meant for the script.
        words.extend(["-p".into(), format!("/{SHELL}/environment.sh")]);

        // Apptainer sets the user's variables after 99-base.sh.
        let is_early =
            |path: &String| *path <= format!("{SCRIPTS}/99-base.sh") || path == OLD_SCRIPT;
        let (early, late): (Vec<_>, Vec<_>) = self.scripts.iter().cloned().partition(is_early);
        let steps = [
            ("set", &[format!("PATH={PATH}")][..]),
            ("set", &self.image),
            ("read", &early),
            ("set", self.user),
            ("read", &late),
        ];
        for (verb, objects) in steps {
            words.extend(objects.iter().map(|object| format!("{verb} {object}")));
        }
        words.push("--".into());
        words
    }
}
