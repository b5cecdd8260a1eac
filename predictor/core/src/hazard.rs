//! What a script may do that is known to break in an enclave. docs/enclaves.md has the reasons.

use std::collections::BTreeSet;
use std::fmt;

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
pub enum Kind {
    // Gramine's processes share neither a file's position nor its size, so in the first two
    // they would overwrite each other in silence.
    #[strum(to_string = "redirects a group of commands, whose output may be lost under Gramine; \
                     write `| cat > FILE` instead of `> FILE`")]
    GroupOutput,
    #[strum(to_string = "has the shell append to a file that a program also writes, which may \
                     overwrite the program's output under Gramine; write `| cat >> FILE` \
                     instead of `>> FILE`")]
    SharedOutput,
    #[strum(to_string = "makes a link, which fails in an enclave; copy the file instead")]
    Link,
    #[strum(
        to_string = "uses process substitution, which fails in an enclave; use a temporary file"
    )]
    Substitution,
    #[strum(to_string = "runs a Slurm command, which fails in an enclave; run it from outside")]
    Slurm,
    #[strum(to_string = "starts MPI, which fails in an enclave; use threads instead")]
    Mpi,
    #[strum(to_string = "waits for a signal that does not reach an enclave; use SIGTERM instead")]
    Signal,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Hazard {
    pub kind: Kind,
    /// Counted from 1. `None` if it is on the command line.
    pub line: Option<usize>,
}

impl fmt::Display for Hazard {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.line {
            Some(line) => write!(f, "line {line} of the script {}", self.kind),
            None => write!(f, "the job {}", self.kind),
        }
    }
}

/// A script's worst hazard: one that loses data in silence, else the first.
pub fn in_script(script: &[u8]) -> Option<Hazard> {
    let text = String::from_utf8_lossy(script);
    let interpreter = text.lines().next().and_then(|line| line.strip_prefix("#!"));
    let is_shell =
        interpreter.is_some_and(|line| line.split_whitespace().any(|w| w.ends_with("sh")));
    let loses_output = || {
        (text.lines().position(redirects_a_group).map(|index| (index, Kind::GroupOutput)))
            .or_else(|| Some((appends_beside_a_program(&text)?, Kind::SharedOutput)))
    };
    let fails =
        || text.lines().enumerate().find_map(|(at, line)| Some((at, in_line(line, is_shell)?)));
    let (index, kind) = is_shell.then(loses_output).flatten().or_else(fails)?;
    Some(Hazard { kind, line: Some(index + 1) })
}

/// The first hazard in the words of a command.
pub fn in_command(words: &str) -> Option<Hazard> {
    in_line(words, true).map(|kind| Hazard { kind, line: None })
}

fn in_line(line: &str, is_shell: bool) -> Option<Kind> {
    let code = line.trim_start();
    let code = if code.starts_with('#') { "" } else { code.split(" # ").next()? };
    if is_shell && (code.contains("<(") || code.contains(">(")) {
        return Some(Kind::Substitution);
    }
    let words = code.split(|c: char| c.is_whitespace() || ";|&`'\"(){}[],=".contains(c));
    let has_trap = words.clone().any(|word| word == "trap");
    words.map(|word| word.rsplit('/').next().unwrap_or(word)).find_map(|word| match word {
        "ln" if is_shell => Some(Kind::Link),
        "os.symlink" | "os.link" | "--symbolic-link" => Some(Kind::Link),
        // The last is Snakemake's, and runs each rule through srun.
        "srun" | "sbatch" | "scontrol" | "squeue" | "scancel" | "slurm-jobstep" => {
            Some(Kind::Slurm)
        }
        "mpirun" | "mpiexec" | "mpiexec.hydra" | "orterun" | "mpi4py" => Some(Kind::Mpi),
        "USR1" | "USR2" | "SIGUSR1" | "SIGUSR2" if has_trap => Some(Kind::Signal),
        "signal.SIGUSR1" | "signal.SIGUSR2" => Some(Kind::Signal),
        _ => None,
    })
}

/// The first line on which `echo` or `printf` appends to a file that another command writes too.
fn appends_beside_a_program(text: &str) -> Option<usize> {
    let (mut by_shell, mut by_programs) = (Vec::new(), BTreeSet::new());
    for (index, line) in text.lines().enumerate().filter(|(_, l)| !l.trim().starts_with('#')) {
        for statement in line.split([';', '|']) {
            let Some((command, rest)) = statement.split_once('>') else { continue };
            let file = rest.trim_start_matches('>').split_whitespace().next().unwrap_or("&");
            let file = file.trim_matches(['"', '\'']);
            if file.starts_with('&') || file.starts_with("/dev/") {
                continue;
            }
            if !command.split_whitespace().any(|word| ["echo", "printf"].contains(&word)) {
                by_programs.insert(file);
            } else if rest.starts_with('>') {
                by_shell.push((index, file));
            }
        }
    }
    by_shell.into_iter().find_map(|(index, file)| by_programs.contains(file).then_some(index))
}

fn redirects_a_group(line: &str) -> bool {
    let line = line.trim_start();
    let ends_a_group = |part: &str| {
        let command = part.trim_end_matches(['1', '2', '&']).trim();
        ["done", "fi", "esac", "}", "exec"].contains(&command)
            || command.starts_with("done <")
            || (command.ends_with(')') && line.starts_with(['(', ')']))
    };
    let is_file = |part: &str| {
        !(part.is_empty() || part.starts_with(['&', '(']) || part.starts_with("/dev/"))
    };
    // This runs under slurmctld's locks, so it never goes back over a line.
    let to_file = |statement: &str| {
        let mut parts = statement.split('>').map(str::trim);
        parts.any(ends_a_group) && parts.any(is_file)
    };
    !line.starts_with('#') && line.replace(">|", ">").split([';', '|']).any(to_file)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn warns(line: &str) -> bool {
        kind(line).is_some()
    }

    fn kind(line: &str) -> Option<Kind> {
        in_script(format!("#!/usr/bin/env bash\n{line}\n").as_bytes()).map(|hazard| hazard.kind)
    }

    #[test]
    fn what_fails_in_an_enclave_is_found_but_not_in_comments_or_longer_names() {
        for (line, expected) in [
            ("cd w && /bin/ln -s a b", Kind::Link),
            ("diff <(sort a) b", Kind::Substitution),
            ("n=$(srun hostname)", Kind::Slurm),
            ("time mpirun -n 4 ./a", Kind::Mpi),
            ("trap 'save' SIGUSR1", Kind::Signal),
        ] {
            assert_eq!(kind(line), Some(expected), "{line}");
        }
        for line in ["# srun a", "a # not ln", "bwa aln x.ln srun.log", "trap save TERM EXIT"] {
            assert_eq!(kind(line), None, "{line}");
        }
        assert_eq!(in_script(b"#!/usr/bin/python3\nln = a <(b)\n"), None);
    }

    #[test]
    fn the_shell_appending_beside_a_program_is_warned_of() {
        assert!(warns("echo a >>log\nwork >> \"log\" 2>&1\necho b >> log"));
        for lines in ["echo a >>f; echo b >>f", "echo a >f; work >>f", "work >f; echo | cat >>f"] {
            assert!(!warns(lines), "{lines}");
        }
    }

    #[test]
    fn the_end_of_a_line_as_long_as_a_script_may_be_is_reached() {
        for filler in ["<a>", ">", "> "] {
            let line = format!("{}; done 2>&1 >f", filler.repeat(1 << 20));
            assert_eq!(kind(&line), Some(Kind::GroupOutput));
        }
    }

    #[test]
    fn only_a_group_redirected_to_a_file_is_warned_of() {
        for line in ["for f in *; do wc $f; done > n", "{ a; b; } >>log", "exec 2>e", "(a; b) >f"] {
            assert!(warns(line), "{line}");
        }
        assert!(warns("(cd d && make 2>&1) > log") && warns("done >| f"));
        for line in ["a ${b} > f", "a $(b) > f", "echo done > f", "done | cat > f", "} >/dev/null"]
        {
            assert!(!warns(line), "{line}");
        }
    }
}
