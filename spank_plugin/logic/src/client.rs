//! What the command line of an sbatch, salloc or srun asks for, and what salloc would run by itself.

use std::path::Path;

use teesched_common::asked::command::{self, Program, has};
use teesched_common::asked::{self, Asked, script};
use teesched_common::slurm::{self, options::is_long};

pub const ONLY_STEPS: &str = "only srun steps are protected, so start each command with srun";
/// None of these works on a file's content.
const IDLE: &str = "true : sleep echo printf date hostname seq test [ [[ false wait cd pwd mkdir \
    unset set shift exit break continue umask ulimit module";
/// srun takes these for `--prolog` and `--epilog`.
const HOOK_VARIABLES: [&str; 2] = ["SLURM_PROLOG", "SLURM_EPILOG"];
const MAX_DEPTH: u32 = 4;

#[repr(C)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Client {
    Sbatch,
    Salloc,
    Srun,
}

pub struct CommandLine<'a> {
    pub client: Client,
    /// The program's name first.
    pub words: &'a [String],
    /// Where getopt stopped. Of a heterogeneous job, that is within one of its components.
    pub options_end: usize,
    pub cwd: &'a Path,
    pub wrap: Option<&'a str>,
    pub export: Option<&'a str>,
    pub multi_prog: bool,
    pub no_shell: bool,
}

pub struct Reading {
    pub asked: Asked,
    /// Any `--tee` among a batch script's arguments is its own.
    pub keeps_arguments: bool,
    /// The first program that salloc would run, if it would start no step.
    pub native: Option<String>,
    /// This salloc has no command, so the site may make its shell a step.
    pub is_bare: bool,
    /// This salloc runs nothing but `srun` itself.
    pub steps_only: bool,
}

impl CommandLine<'_> {
    pub fn read(&self) -> Reading {
        let (options, command) = self.words.split_at(self.options_end.min(self.words.len()));
        let given = script::levels_among(options);
        let has_shell = self.client == Client::Salloc && !self.no_shell;
        let is_bare = has_shell && command.is_empty();
        let is_heterogeneous = self.words.iter().any(|word| word == ":");
        let programs = match self.client {
            Client::Sbatch => command::in_shell(self.wrap.unwrap_or_default(), self.cwd),
            Client::Salloc if self.no_shell => Vec::new(),
            Client::Salloc if is_bare => command::in_words(&["sh".into()], self.cwd),
            Client::Salloc if !is_heterogeneous => command::in_words(command, self.cwd),
            Client::Salloc | Client::Srun => self.tasks(),
        };
        // A person will type into it.
        let prompts =
            has_shell && matches!(&programs[..], [one] if one.is_a_shell() && one.text().is_none());
        Reading {
            steps_only: self.client == Client::Salloc
                && (self.no_shell || is_only_srun(command, self.cwd)),
            asked: Asked::of(&programs, &given, self.export),
            keeps_arguments: asked::keeps_arguments(&given),
            native: (has_shell && !prompts).then(|| native(programs)).flatten(),
            is_bare,
        }
    }

    /// Slurm does not say which component it has just parsed, so each is read as if it were that one.
    fn tasks(&self) -> Vec<Program> {
        let read = if self.multi_prog { command::in_multi_prog } else { command::in_words };
        let components = self.words.get(1..).unwrap_or_default().split(|word| word == ":");
        let commands = components.filter_map(|words| words.get(self.options_end.max(1) - 1..));
        commands.flat_map(|words| read(words, self.cwd)).collect()
    }
}

/// Whether this is the `srun` that came with this salloc, and it runs no program on this host.
fn is_only_srun(command: &[String], cwd: &Path) -> bool {
    let real = std::env::current_exe().and_then(|own| own.with_file_name("srun").canonicalize());
    let given = command::in_words(command.get(..1).unwrap_or_default(), cwd).pop();
    let given = given.and_then(|program| program.file?.canonicalize().ok());
    real.is_ok_and(|real| given == Some(real))
        && !command.iter().any(|word| is_long(word, "--pr[olog] --ep[ilog]"))
        && !HOOK_VARIABLES.iter().any(|name| std::env::var_os(name).is_some())
}

/// A command that starts no step gets nothing from its level.
fn native(programs: Vec<Program>) -> Option<String> {
    let all: Vec<Program> = programs.into_iter().flat_map(|one| unfold(one, 0)).collect();
    if all.iter().any(|program| program.name() == "srun") {
        return None;
    }
    // `./test` is not the shell's.
    let works = |program: &&Program| {
        !has(IDLE, program.word.trim_start_matches("/usr").trim_start_matches("/bin/"))
            && !has(slurm::COMMANDS, program.name())
    };
    Some(all.iter().find(works)?.word.chars().take(200).collect())
}

/// A shell script's programs, or else the program itself. A site's srun may be a script too.
fn unfold(program: Program, depth: u32) -> Vec<Program> {
    let is_opaque = program.takes_levels() || depth == MAX_DEPTH;
    match (!is_opaque).then(|| program.parts()).flatten() {
        Some(parts) => parts.into_iter().flat_map(|part| unfold(part, depth + 1)).collect(),
        None => vec![program],
    }
}
