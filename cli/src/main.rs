//! `teesched`: finds the command's program beside itself, and passes the words on.

// Rust's own `main` would ignore SIGPIPE and fill closed streams, and the command would inherit that.
#![no_main]

mod commands;

use std::convert::Infallible;
use std::ffi::{CString, OsString, c_int};
use std::io;
use std::os::unix::ffi::OsStringExt;

use clap::{Arg, Command, value_parser};

use crate::commands::{COMMANDS, Program};

const EPILOG: &str = "examples:
  teesched profile -o align.json -- ./align.sh sample.fq
  teesched predict align.json --mem 8G --cpus 4 --time 2:00:00
  sbatch --tee=confidential --tee-profile=align.json job.sh

exit codes:
  0   success
  1   a check failed, or the input was wrong
  2   an option was unknown or malformed
  78  a launch was refused, or a sealed result was rejected
  profile, launch, unseal, sandbox run and sandbox shell pass on the exit code of their command.";

fn own_options() -> Command {
    let config = Arg::new("config")
        .long("config")
        .value_name("FILE")
        .value_parser(value_parser!(OsString))
        .help("The site file [default: $TEESCHED_CONFIG, else teesched.toml beside slurm.conf]");
    Command::new("teesched")
        .about("Run sensitive Slurm jobs in the cheapest TEE that protects them enough.")
        .arg(config)
        .after_help(EPILOG)
}

/// The command that was asked for, and its words, with any `--config` moved among them.
fn chosen() -> Option<(&'static str, &'static Program, Vec<OsString>)> {
    let own = own_options().infer_long_args(true).args_override_self(true);
    let matches = own.allow_external_subcommands(true).try_get_matches().ok()?;
    let (asked, rest) = matches.subcommand()?;
    let (name, program, _) = COMMANDS.iter().find(|(name, ..)| *name == asked)?;
    let mut words = Vec::from_iter(program.takes_name.then(|| OsString::from(name)));
    if let Some(path) = matches.get_one::<OsString>("config") {
        words.push(OsString::from_vec([b"--config=", path.as_encoded_bytes()].concat()));
    }
    words.extend(rest.get_many("").into_iter().flatten().cloned());
    Some((name, program, words))
}

fn run(name: &str, program: &Program, words: Vec<OsString>) -> Result<Infallible, String> {
    let own = std::env::current_exe().map_err(|_| "cannot find its own folder; mount /proc")?;
    let path = own.with_file_name(program.file);
    if !path.exists() {
        let package = program.package;
        return Err(format!("`{name}` is not installed here; the package {package} has it"));
    }
    let start = || -> io::Result<Infallible> {
        let argv = [path.clone().into()].into_iter().chain(words);
        let argv: Vec<_> =
            argv.map(|word| CString::new(word.into_vec())).collect::<Result<_, _>>()?;
        Ok(nix::unistd::execv(&argv[0], &argv)?)
    };
    start().map_err(|error| format!("cannot run {}: {error}; install it again", path.display()))
}

#[unsafe(no_mangle)]
extern "C" fn main() -> c_int {
    let Some((name, program, words)) = chosen() else {
        // What is left is help, the version or a mistake.
        let listed = COMMANDS.iter().map(|(name, _, summary)| Command::new(name).about(summary));
        teesched_options::matches(own_options().subcommands(listed).subcommand_required(true));
        return 2;
    };
    let Err(fault) = run(name, program, words);
    eprintln!("teesched: {fault}");
    1
}
