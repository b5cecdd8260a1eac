//! The programs that a command would run, seen through shells, interpreters and such as `env`.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::shell;
use crate::process::{is_executable, which};
use crate::slurm;

const SHELLS: &str = "sh ash bash dash ksh mksh zsh csh tcsh fish source .";
/// Without their versions.
const INTERPRETERS: &str = "python pypy perl ruby Rscript julia node lua php tclsh";
/// These run the program that follows their own options.
const WRAPPERS: &str = "env time nice ionice nohup timeout stdbuf setsid taskset numactl chrt \
    prlimit flock exec command busybox xargs mpirun mpiexec perf strace valgrind apptainer \
    singularity conda mamba micromamba uv pixi";
/// A shell's words that come before a command, and those that start something else.
const KEYWORDS: &str = "if then elif else fi while until do done esac { } !";
const HEADINGS: &str = "for case select";
/// Slurm's default for the largest batch script.
const MAX_SCRIPT_BYTES: u64 = 4 << 20;
const MAX_DEPTH: u32 = 8;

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
    file: Option<PathBuf>,
    /// A shell reads the file, whatever its first line says.
    in_shell: bool,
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
        self.in_shell && has(SHELLS, self.name())
    }

    /// `None` unless it is a script that can be read.
    pub fn text(&self) -> Option<String> {
        read_script(self.file.as_ref()?)
    }

    /// The programs of a shell script, without those of the scripts that it calls.
    pub fn parts(&self) -> Option<Vec<Self>> {
        let text = self.text()?;
        let first = text.strip_prefix("#!").and_then(|rest| rest.lines().next());
        let names_a_shell =
            |line: &str| line.split_whitespace().any(|word| has(SHELLS, base_name(word)));
        (self.in_shell || first.is_some_and(names_a_shell)).then(|| in_shell(&text, &self.cwd))
    }
}

fn base_name(word: &str) -> &str {
    word.rsplit('/').next().unwrap_or(word)
}

/// Opens nothing but a regular file, and reads only the start of a compiled program.
fn read_script(path: &Path) -> Option<String> {
    let file = path.is_file().then(|| File::open(path).ok())??;
    let mut bytes = Vec::new();
    (&file).take(128).read_to_end(&mut bytes).ok().filter(|_| !bytes.contains(&0))?;
    file.take(MAX_SCRIPT_BYTES).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into())
}

/// What these words would run, if they started in `cwd` with this process's `PATH`.
pub fn in_words(words: &[String], cwd: &Path) -> Vec<Program> {
    let mut search = Search { cwd: cwd.into(), found: Vec::new() };
    search.command(words, 0);
    search.found
}

/// The same for a piece of shell.
pub fn in_shell(text: &str, cwd: &Path) -> Vec<Program> {
    let mut search = Search { cwd: cwd.into(), found: Vec::new() };
    search.shell(text, 0);
    search.found
}

/// The same for the file of `srun --multi-prog`, each line of which starts with its tasks.
pub fn in_multi_prog(words: &[String], cwd: &Path) -> Vec<Program> {
    let text = words.first().and_then(|name| read_script(&cwd.join(name))).unwrap_or_default();
    let command = |line: Vec<String>| in_words(&[&line[1..], &words[1..]].concat(), cwd);
    shell::commands(&text).into_iter().flat_map(command).collect()
}

struct Search {
    cwd: PathBuf,
    found: Vec<Program>,
}

impl Search {
    fn shell(&mut self, text: &str, depth: u32) {
        let is_assignment = |word: &str| {
            let name = word.split_once('=').map(|(name, _)| name);
            name.is_some_and(|name| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'))
        };
        for words in shell::commands(text) {
            let start = words.iter().position(|word| !has(KEYWORDS, word) && !is_assignment(word));
            match &words[start.unwrap_or(words.len())..] {
                [first, ..] if has(HEADINGS, first) => {}
                [first, folder] if first == "cd" => self.cwd.push(folder),
                command => self.command(command, depth),
            }
        }
    }

    fn command(&mut self, words: &[String], depth: u32) {
        let Some((word, arguments)) = words.split_first() else { return };
        let name = base_name(word);
        let is_shell = has(SHELLS, name);
        let unversioned = name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
        if has(WRAPPERS, name) && depth < MAX_DEPTH {
            // A container's image may be executable too.
            let is_image = |word: &str| Path::new(word).extension() == Some("sif".as_ref());
            let is_program = |word: &String| !is_image(word) && self.program(word).is_some();
            if let Some(at) = arguments.iter().position(is_program) {
                return self.command(&arguments[at..], depth + 1);
            }
        } else if (is_shell || has(INTERPRETERS, unversioned)) && depth < MAX_DEPTH {
            let (options, operands) = arguments.split_at(options_length(arguments));
            let has_text = options.iter().any(|word| !word.starts_with("--") && word.contains('c'));
            return match operands.split_first() {
                Some((text, rest)) if is_shell && has_text => {
                    self.shell(text, depth + 1);
                    // The words after the text are usually passed on, as "$0" "$@".
                    let start = rest.iter().position(|word| self.program(word).is_some());
                    self.command(&rest[start.unwrap_or(rest.len())..], depth + 1);
                }
                Some((script, rest)) => {
                    let here = Some(self.cwd.join(script)).filter(|path| path.is_file());
                    self.add(script, rest, here.or_else(|| self.program(script)), is_shell);
                }
                None => self.add(word, options, Some("/dev/stdin".into()), is_shell),
            };
        }
        self.add(word, arguments, self.program(word), false);
    }

    /// Slurm looks in the working directory too.
    fn program(&self, word: &str) -> Option<PathBuf> {
        let here = Some(self.cwd.join(word)).filter(|path| is_executable(path));
        let path = std::env::var_os("PATH");
        let on_path = || which(word.as_ref(), path.as_deref(), &self.cwd);
        if word.contains('/') { here } else { on_path().or(here) }
    }

    fn add(&mut self, word: &str, arguments: &[String], file: Option<PathBuf>, in_shell: bool) {
        let (word, arguments, cwd) = (word.into(), arguments.into(), self.cwd.clone());
        self.found.push(Program { word, arguments, cwd, file, in_shell });
    }
}

/// How many of an interpreter's arguments are options, or values as in `-o pipefail` and `-W all`.
fn options_length(arguments: &[String]) -> usize {
    let mut at = 0;
    while let Some(option) = arguments.get(at).filter(|word| word.starts_with(['-', '+'])) {
        at += if !option.starts_with("--") && option.ends_with(['o', 'W', 'X']) { 2 } else { 1 };
    }
    at.min(arguments.len())
}
