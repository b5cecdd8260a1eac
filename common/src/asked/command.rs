//! The programs that a command would run, seen through shells, interpreters and such as `env`.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::shell::{self, KEYWORDS};
use crate::process::{is_executable, which};
use crate::slurm;

pub const SHELLS: &str = "sh ash bash dash ksh mksh zsh csh tcsh fish source .";
/// Without their versions.
const INTERPRETERS: &str = "python pypy perl ruby Rscript julia node lua php tclsh";
/// These run the program that follows their own options.
pub const WRAPPERS: &str = "env time nice ionice nohup timeout stdbuf setsid taskset numactl chrt \
    prlimit exec command busybox xargs mpirun mpiexec strace valgrind";
/// The same, but with operands of their own, any of which may have a program's name.
const WITH_OPERANDS: &str = "flock perf apptainer singularity conda mamba micromamba uv pixi";
/// A wrapper's options that name its program's directory.
const CHDIRS: &str = "-C --chdir --cwd --pwd --directory -wd -wdir --wdir";
/// A shell's words that start something else than a command.
const HEADINGS: &str = "for case select";
const MAX_DEPTH: u32 = 8;
const MAX_FOLDERS: usize = 32;
const SUBMIT_DIR: &str = "SLURM_SUBMIT_DIR";

/// Whether a list of words that spaces separate has this one.
pub fn has(list: &str, word: &str) -> bool {
    list.split_whitespace().any(|item| item == word)
}

#[derive(Debug)]
pub struct Program {
    /// As the command has it. For a script that is given to an interpreter, the script's.
    pub word: String,
    pub arguments: Vec<String>,
    /// Where it would start.
    pub cwd: PathBuf,
    pub file: Option<PathBuf>,
    /// Whether a shell or another interpreter is given the file. If neither, its first line decides.
    in_shell: Option<bool>,
}

impl Program {
    pub fn name(&self) -> &str {
        base_name(&self.word)
    }

    /// Whether a `--tee` among its arguments is in the right place.
    pub fn takes_levels(&self) -> bool {
        has(slurm::COMMANDS, self.name()) || self.name() == "teesched"
    }

    /// A shell without a script, which reads its input.
    pub fn is_a_shell(&self) -> bool {
        self.in_shell == Some(true) && has(SHELLS, self.name())
    }

    /// `None` unless it is a script that can be read.
    pub fn text(&self) -> Option<String> {
        read_script(self.file.as_ref()?)
    }

    /// The programs of a shell script, without those of the scripts that it calls.
    pub fn parts(&self) -> Option<Vec<Self>> {
        let text = self.text()?;
        self.is_shell(&text).then(|| in_shell(&text, &self.cwd))
    }

    /// Whether a shell would read its `text`.
    pub(super) fn is_shell(&self, text: &str) -> bool {
        self.in_shell.unwrap_or_else(|| is_for_a_shell(text))
    }
}

/// Whether a script's first line leaves it to a shell.
pub fn is_for_a_shell(text: &str) -> bool {
    let first = text.strip_prefix("#!").and_then(|rest| rest.lines().next());
    first.is_none_or(|line| line.split_whitespace().any(|word| has(SHELLS, base_name(word))))
}

pub fn base_name(word: &str) -> &str {
    word.rsplit('/').next().unwrap_or(word)
}

/// Opens nothing but a regular file, and reads only the start of a compiled program.
fn read_script(path: &Path) -> Option<String> {
    let file = path.is_file().then(|| File::open(path).ok())??;
    let mut bytes = Vec::new();
    (&file).take(128).read_to_end(&mut bytes).ok().filter(|_| !bytes.contains(&0))?;
    file.take(slurm::MAX_SCRIPT_BYTES).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into())
}

/// What these words would run, if they started in `cwd` with this process's `PATH`.
pub fn in_words(words: &[String], cwd: &Path) -> Vec<Program> {
    let mut search = Search::new(cwd);
    search.command(words, 0);
    search.found
}

/// The same for a piece of shell that a new job runs.
pub fn in_shell(text: &str, cwd: &Path) -> Vec<Program> {
    let mut search = Search::new(cwd);
    search.variables.insert(SUBMIT_DIR.into(), absolute(".".as_ref()));
    search.shell(text, 0);
    search.found
}

/// The same for the file of `srun --multi-prog`, each line of which starts with its tasks.
pub fn in_multi_prog(words: &[String], cwd: &Path) -> Vec<Program> {
    // srun reads it before anything changes directory.
    let text = words.first().and_then(|name| read_script(name.as_ref())).unwrap_or_default();
    let command = |line: Vec<String>| in_words(&[&line[1..], &words[1..]].concat(), cwd);
    shell::commands(&text).into_iter().flat_map(command).collect()
}

fn absolute(path: &Path) -> String {
    std::path::absolute(path).unwrap_or_default().to_string_lossy().into()
}

struct Search {
    /// Every directory seen, the latest last. Any may be the one that a command starts in.
    folders: Vec<PathBuf>,
    variables: HashMap<String, String>,
    found: Vec<Program>,
}

impl Search {
    fn new(cwd: &Path) -> Self {
        Self { folders: vec![cwd.into()], variables: HashMap::new(), found: Vec::new() }
    }

    fn cwd(&self) -> &Path {
        &self.folders[self.folders.len() - 1]
    }

    fn enter(&mut self, name: &str) {
        let seen = self.folders.iter().filter_map(|folder| folder.join(name).canonicalize().ok());
        for folder in seen.filter(|path| path.is_dir()).collect::<Vec<_>>() {
            self.folders.retain(|other| *other != folder);
            self.folders.push(folder);
        }
        self.folders.drain(1..self.folders.len().saturating_sub(MAX_FOLDERS).max(1));
    }

    fn variable(&self, name: &str) -> Option<String> {
        let inherited = || std::env::var(name).ok();
        self.variables.get(name).cloned().or_else(|| match name {
            "PWD" => Some(absolute(self.cwd())),
            SUBMIT_DIR => inherited().or_else(|| Some(absolute(".".as_ref()))),
            _ => inherited(),
        })
    }

    /// Whether the word is an assignment.
    fn assign(&mut self, word: &str) -> bool {
        let pair = word.split_once('=').filter(|(name, _)| name.chars().all(shell::is_in_name));
        let expanded =
            pair.map(|(name, value)| (name.into(), shell::expand(value, |n| self.variable(n))));
        self.variables.extend(expanded);
        pair.is_some()
    }

    fn shell(&mut self, text: &str, depth: u32) {
        for words in shell::commands(text) {
            let expand = |word: &String| shell::expand(word, |name| self.variable(name));
            let words: Vec<String> =
                words.iter().map(expand).filter(|word| !word.is_empty()).collect();
            // Such as `RUN="srun -n1"`: where it is called cannot always be told.
            if words
                .iter()
                .flat_map(|word| word.split(|c| !shell::is_in_name(c)))
                .any(|part| part == "srun")
            {
                self.add("srun", &[], Vec::new(), None);
            }
            let start = words.iter().position(|word| !has(KEYWORDS, word) && !self.assign(word));
            let command = &words[start.unwrap_or(words.len())..];
            let Some((first, rest)) = command.split_first() else { continue };
            match first.as_str() {
                _ if has(HEADINGS, first) => {}
                "cd" | "pushd" => {
                    let home = self.variable("HOME").unwrap_or_default();
                    self.enter(rest.last().unwrap_or(&home));
                }
                "export" => rest.iter().for_each(|word| _ = self.assign(word)),
                "eval" if depth < MAX_DEPTH => self.shell(&rest.join(" "), depth + 1),
                _ => self.command(command, depth),
            }
        }
    }

    fn command(&mut self, words: &[String], depth: u32) {
        let Some((word, arguments)) = words.split_first() else { return };
        let name = base_name(word);
        let is_shell = has(SHELLS, name);
        let unversioned = name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
        if depth < MAX_DEPTH && (is_shell || has(INTERPRETERS, unversioned)) {
            return self.interpreter(word, arguments, is_shell, depth + 1);
        }
        let is_wrapper = depth < MAX_DEPTH && (has(WRAPPERS, name) || has(WITH_OPERANDS, name));
        let starts = if is_wrapper { self.candidates(name, arguments) } else { Vec::new() };
        if starts.is_empty() {
            self.add(word, arguments, self.programs(word), None);
        }
        for (at, start) in starts.iter().enumerate() {
            let end = starts.get(at + 1).copied().unwrap_or(arguments.len());
            self.command(&arguments[*start..end], depth + 1);
        }
    }

    /// Where a wrapper's program may start, up to the first place at which it must.
    fn candidates(&mut self, wrapper: &str, arguments: &[String]) -> Vec<usize> {
        let (mut starts, mut before) = (Vec::new(), "");
        for (at, word) in arguments.iter().enumerate() {
            let (option, value) = word.split_once('=').unwrap_or((before, word));
            if has(CHDIRS, option) {
                self.enter(value);
            }
            // A container's image may be executable too.
            let is_image = Path::new(word).extension() == Some("sif".as_ref());
            if !self.assign(word) && !is_image && !self.programs(word).is_empty() {
                starts.push(at);
                if (has(WRAPPERS, wrapper) && !may_take_a_value(before))
                    || has(slurm::COMMANDS, base_name(word))
                {
                    break;
                }
            }
            before = word;
        }
        starts
    }

    fn interpreter(&mut self, word: &str, arguments: &[String], is_shell: bool, depth: u32) {
        let (options, operands) = arguments.split_at(options_length(arguments, is_shell));
        let has_flag = |letter: char| {
            let flags = options.iter().filter_map(|word| word.strip_prefix('-'));
            is_shell
                && flags.filter(|flags| !flags.starts_with('-')).any(|flags| flags.contains(letter))
        };
        let reads_input = has_flag('s') || (!is_shell && options.iter().any(|word| word == "-"));
        match operands.split_first() {
            Some((text, rest)) if has_flag('c') => {
                let known = self.found.len();
                self.shell(text, depth);
                // The words after the text are usually passed on, as "$0" "$@".
                for program in &mut self.found[known..] {
                    if program.arguments.iter().any(|word| word.contains('$')) {
                        program.arguments.extend_from_slice(rest);
                    }
                }
                let start = rest.iter().position(|word| !self.programs(word).is_empty());
                self.command(&rest[start.unwrap_or(rest.len())..], depth);
            }
            Some((script, rest)) if !reads_input => {
                let mut files = self.files(script, Path::is_file);
                if files.is_empty() {
                    files = self.programs(script);
                }
                self.add(script, rest, files, Some(is_shell));
            }
            _ => {
                // In a piece of shell, the file after `<` is the last word.
                let mut files =
                    operands.last().map(|last| self.files(last, Path::is_file)).unwrap_or_default();
                files.push("/dev/stdin".into());
                self.add(word, arguments, files, Some(is_shell));
            }
        }
    }

    fn files(&self, name: &str, fits: fn(&Path) -> bool) -> Vec<PathBuf> {
        let paths = self.folders.iter().map(|folder| folder.join(name));
        let mut files: Vec<PathBuf> = paths.filter(|path| fits(path)).collect();
        files.dedup();
        files
    }

    /// Slurm looks in the working directory too.
    fn programs(&self, word: &str) -> Vec<PathBuf> {
        let paths = [self.variable("PATH").map(Into::into), std::env::var_os("PATH")];
        let on_path =
            || paths.iter().find_map(|path| which(word.as_ref(), path.as_deref(), self.cwd()));
        let found = (!word.contains('/')).then(on_path).flatten();
        found.map_or_else(|| self.files(word, is_executable), |file| vec![file])
    }

    /// One program for each file that it may be, or one without a file.
    fn add(
        &mut self,
        word: &str,
        arguments: &[String],
        files: Vec<PathBuf>,
        in_shell: Option<bool>,
    ) {
        let unknown = files.is_empty().then_some(None);
        for file in files.into_iter().map(Some).chain(unknown) {
            let (word, arguments, cwd) = (word.into(), arguments.into(), self.cwd().into());
            self.found.push(Program { word, arguments, cwd, file, in_shell });
        }
    }
}

/// Whether the word after this one of a wrapper's may be an option's value.
pub fn may_take_a_value(word: &str) -> bool {
    let is_long = word.len() > 2 && word.starts_with("--") && !word.contains('=');
    is_long || matches!(word.as_bytes(), [b'-', b'A'..=b'z']) || has(CHDIRS, word)
}

/// How many of an interpreter's arguments are options, or values as in `-o pipefail` and `-W all`.
fn options_length(arguments: &[String], is_shell: bool) -> usize {
    let letters = if is_shell { ['o', 'O'] } else { ['W', 'X'] };
    let mut at = 0;
    while let Some(option) = arguments.get(at).filter(|word| word.starts_with(['-', '+'])) {
        let has_value = has("--rcfile --init-file", option)
            || (!option.starts_with("--") && option.ends_with(letters));
        at += 1 + usize::from(has_value);
    }
    at.min(arguments.len())
}
