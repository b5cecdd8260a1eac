//! Finding the scripts of an `sbatch` in a guest, in case the node cannot read them.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::sys::statfs::{FUSE_SUPER_MAGIC, fstatfs};
use teesched_common::asked::{Asked, command};
use teesched_common::site::is_tag;
use teesched_common::slurm::options::{SBATCH_FLAGS, for_sbatch, is_long};
use teesched_protocol::slurm::Script;

use super::syntax::Syntax;

/// Slurm's `max_script_size` is 4 MiB unless a site raises it.
const MAX_BYTES: u64 = 32 << 20;
const SYNTAX: Syntax = Syntax {
    long_flags: "consolidate-segments contiguous exclusive get-user-env help hold ignore-pbs nice \
        no-kill no-requeue oom-kill-step overcommit oversubscribe parsable propagate quiet reboot \
        requeue resv-ports spread-job spread-segments stepmgr test-only usage use-min-nodes verbose \
        version wait",
    short_flags: SBATCH_FLAGS,
    short_optional: "k",
};
const WRAP: &str = "--wr[ap]";

#[derive(Debug, PartialEq)]
enum Source {
    Argument(usize),
    Stdin,
    None,
}

/// A script that is on PATH gets its full name in `arguments`.
pub fn script(arguments: &mut [OsString]) -> Result<Option<Script>> {
    let (argument, source): (_, Box<dyn Read>) = match source(arguments) {
        Source::None => return Ok(None),
        Source::Stdin => (None, Box::new(io::stdin())),
        Source::Argument(at) => {
            if let Some(found) = on_path(&arguments[at]) {
                arguments[at] = found.into();
            }
            match File::open(&arguments[at]) {
                Ok(file) if !is_on_node(&arguments[at], &file) => (Some(at), Box::new(file)),
                // The node's sbatch reads it, or says why it cannot.
                _ => return Ok(None),
            }
        }
    };
    let mut content = Vec::new();
    source.take(MAX_BYTES + 1).read_to_end(&mut content).context("cannot read the script")?;
    ensure!(
        content.len() as u64 <= MAX_BYTES,
        "the script is over {} MiB; keep its data in a file of its own",
        MAX_BYTES >> 20
    );
    Ok(Some(Script { argument, content }))
}

/// A `--tee` for each level that the programs of `--wrap` ask for. The node has neither the guest's
/// `PATH` nor its own files.
pub fn wrapped_levels(arguments: &[OsString]) -> Vec<OsString> {
    let words: Vec<_> = arguments.iter().map(|word| word.to_string_lossy()).collect();
    let wrap = for_sbatch(&words, WRAP, None).filter(|_| source(arguments) == Source::None);
    let Some(wrap) = wrap else { return Vec::new() };
    let cwd = for_sbatch(&words, "--ch[dir]", Some('D')).unwrap_or(".");
    let asked = Asked::of(&command::in_shell(wrap, cwd.as_ref()), &[], None);
    let tags = asked.levels.iter().filter(|level| is_tag(level));
    tags.map(|level| format!("--tee={level}").into()).collect()
}

/// As sbatch looks for a script that is not in the working directory. It need not be executable.
fn on_path(name: &OsStr) -> Option<PathBuf> {
    let is_there = |path: &Path| path.metadata().is_ok_and(|found| !found.is_dir());
    if matches!(name.as_encoded_bytes(), [b'.' | b'/', ..]) || is_there(name.as_ref()) {
        return None;
    }
    let path = std::env::var_os("PATH")?;
    std::env::split_paths(&path).map(|folder| folder.join(name)).find(|found| is_there(found))
}

/// A name such as /dev/stdin means something else there.
fn is_on_node(name: &OsString, file: &File) -> bool {
    let is_special = ["/dev", "/proc"].iter().any(|top| Path::new(name).starts_with(top));
    !is_special && fstatfs(file).is_ok_and(|system| system.filesystem_type() == FUSE_SUPER_MAGIC)
}

fn source(arguments: &[OsString]) -> Source {
    let (options, start) = SYNTAX.split(arguments);
    let needs_none = |option: &&[OsString]| {
        let word = option[0].to_string_lossy();
        is_long(&word, WRAP) || ["--help", "--usage", "--version", "-h", "-V"].contains(&&*word)
    };
    match options.iter().any(needs_none) {
        _ if start < arguments.len() => Source::Argument(start),
        true => Source::None,
        false => Source::Stdin,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_script_is_the_first_word_that_no_option_takes() {
        let of = |line: &str| source(&line.split(' ').map(Into::into).collect::<Vec<_>>());
        assert_eq!(of("-t 5 --mem 1G --pars job.sh -o x"), Source::Argument(5));
        assert_eq!(of("-Qt5 --tee low --exclusive -k --tee-keep-time a"), Source::Argument(6));
        assert_eq!(of("-Wo out --wait-all-nodes 1"), Source::Stdin);
        assert_eq!(of("--wrap true"), Source::None);
        assert_eq!(of("-- -odd"), Source::Argument(1));
    }
}
