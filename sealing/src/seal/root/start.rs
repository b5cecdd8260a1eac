//! Whether the root can start the script. It follows `#!` lines as Linux does, and runs nothing.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use teesched_bundle::root::PATH;

use super::elf;
use super::environment::{Environment, Search};
use super::view::{Found, View};

/// For a script without a `#!` line.
const SHELL: &str = "/bin/sh";
/// What Linux reads of a program to tell its kind.
const HEAD_BYTES: u64 = 256;
/// Linux allows five scripts in a row, and `env` may start the count again.
const MAX_DEPTH: usize = 10;

struct Check<'a> {
    view: &'a View<'a>,
    programs: Search,
    libraries: Search,
}

/// The interpreter, and its one argument.
fn shebang(head: &[u8]) -> Option<(String, String)> {
    let line = head.strip_prefix(b"#!")?.split(|byte| *byte == b'\n').next()?;
    let (line, blank) = (String::from_utf8_lossy(line), [' ', '\t']);
    let line = line.trim_matches(blank);
    let (program, argument) = line.split_once(blank).unwrap_or((line, ""));
    (!program.is_empty()).then(|| (program.into(), argument.trim_matches(blank).into()))
}

/// Returns the shell that must be named before the script, if it has no `#!` line.
pub fn check(view: &View, environment: &Environment, script: &[u8]) -> Result<Option<String>> {
    let programs = environment.search(view, "PATH", PATH);
    let libraries = environment.search(view, "LD_LIBRARY_PATH", "");
    // If one of these were hidden, the job might go on with another version of a program.
    for folder in programs.folders.iter().chain(&libraries.folders) {
        if folder.starts_with('/') {
            view.find(folder)?;
        }
    }
    let text = String::from_utf8_lossy(script);
    let code = text.lines().filter(|line| !line.trim_start().starts_with('#'));
    let words =
        code.flat_map(|line| line.split(|c: char| !c.is_alphanumeric() && !"/._-+".contains(c)));
    let is_covered = |word: &&str| {
        let mut names =
            ["/tmp/", "/var/tmp/", "/output/"].iter().filter_map(|f| word.strip_prefix(f));
        word.starts_with("/input/") || names.any(|name| name.contains(char::is_alphanumeric))
    };
    for word in words.filter(is_covered) {
        view.find(word)?;
    }

    let line = shebang(script);
    let shell = line.is_none().then(|| SHELL.to_owned());
    let (program, argument) = line.unwrap_or((SHELL.into(), String::new()));
    Check { view, programs, libraries }.interpreter(&program, &argument, 0)?;
    Ok(shell)
}

impl Check<'_> {
    fn interpreter(&self, name: &str, argument: &str, depth: usize) -> Result<()> {
        let file = self.view.find(name)?.with_context(|| {
            let name = name.escape_debug();
            format!("the root has no {name}, which runs the script; add it, or change the script's #! line")
        })?;
        ensure!(
            self.program(&file, depth)?,
            "the root's {name} is neither a program for Linux nor a script with a #! line; replace it"
        );
        if Path::new(name).ends_with("env") {
            self.env(&file, argument, depth)?;
        }
        Ok(())
    }

    /// Says whether Linux knows its format.
    fn program(&self, file: &Found, depth: usize) -> Result<bool> {
        let shown = file.path.display();
        ensure!(depth < MAX_DEPTH, "the root's {shown} is its own interpreter; change its #! line");
        ensure!(
            file.is_executable(),
            "the root's {shown}, which runs the script, is not an executable file; chmod +x it, or change the script's #! line"
        );
        let mut head = Vec::new();
        if File::open(&file.source).and_then(|f| f.take(HEAD_BYTES).read_to_end(&mut head)).is_err()
        {
            // Only this machine cannot read it.
            return Ok(true);
        }
        if let Some((name, argument)) = shebang(&head) {
            return self.interpreter(&name, &argument, depth + 1).map(|()| true);
        }
        if !head.starts_with(b"\x7fELF") {
            return Ok(false);
        }
        if let Some(cpu) = elf::foreign_cpu(&head) {
            bail!("the root's {shown} is for {cpu}; build the root for amd64 (x86-64)");
        }
        elf::check(self.view, file, &self.libraries).map(|()| true)
    }

    fn env(&self, env: &Found, argument: &str, depth: usize) -> Result<()> {
        let split = ["-S", "-vS", "--split-string="].iter().find_map(|o| argument.strip_prefix(o));
        ensure!(
            split.is_none() || !env.path.ends_with("busybox"),
            "the root's env is busybox's, which has no -S; name the interpreter in the script's #! line"
        );
        let words = split.map_or(vec![argument], |words| words.split_whitespace().collect());
        let mut search = self.programs.clone();
        for word in words {
            // What these do is env's to say.
            if word.starts_with(['-', '#'])
                || word.starts_with("LD_")
                || word.contains(['$', '\\', '"', '\''])
            {
                break;
            }
            match word.split_once('=').filter(|_| split.is_some()) {
                Some(("PATH", value)) => search = Search::of(value),
                Some(_) => {}
                None if word.is_empty() => {
                    bail!("the script's #! line gives env no program; add one")
                }
                None => return self.on_path(word, &search, depth + 1),
            }
        }
        Ok(())
    }

    fn on_path(&self, name: &str, search: &Search, depth: usize) -> Result<()> {
        ensure!(
            !name.contains([' ', '\t']),
            "env takes {name:?} in a #! line as one name; write `env -S {name}`"
        );
        if name.contains('/') {
            return self.interpreter(name, "", depth);
        }
        let mut files = self.view.find_in(&search.folders, name)?;
        files.sort_by_key(|file| !file.is_executable());
        if !search.by_scripts {
            files.truncate(1);
        }
        let works = |file: &Found| self.program(file, depth).is_ok();
        if files.iter().any(works)
            || (search.is_open && self.view.find_anywhere(name).iter().any(works))
        {
            return Ok(());
        }
        let first = files.first().with_context(|| {
            let name = name.escape_debug();
            format!("the root has no {name} on its PATH, which runs the script; add it, or give --env PATH=...")
        })?;
        self.program(first, depth).map(drop)
    }
}
