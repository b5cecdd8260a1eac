//! Which of Slurm's commands are about the job's steps, of which the site's Slurm knows nothing.

use std::ffi::OsString;

use anyhow::{Result, bail, ensure};
use teesched_common::asked::command::has;
use teesched_common::slurm::options::is_long;

const SCANCEL_FLAGS: &str = "-b -f -H -i -Q -v -- --batch --ctld --full --hurry --interactive \
    --me --quiet --verbose";

/// The job that this guest is of.
pub struct Own {
    /// Its id, and as an array's task that form of it.
    pub names: Vec<String>,
    pub inner_id: u32,
    pub has_steps: bool,
}

/// The command's words for the guests' Slurm, or `None` if it is for the site's.
pub fn words(name: &str, arguments: &[OsString], own: &Own) -> Result<Option<Vec<OsString>>> {
    let words: Vec<String> = arguments.iter().map(|word| word.to_string_lossy().into()).collect();
    let is_own = |id: &str| own.names.iter().any(|name| id.split('.').next() == Some(name));
    let is_own_step = |id: &str| is_own(id) && id.contains('.');
    let all = || words.iter().flat_map(|word| pieces(word)).filter(|piece| is_id(piece));
    let lists_steps = match name {
        "squeue" => words.iter().any(|word| is_long(word, "--ste[ps]") || is_short(word, 's')),
        "scontrol" => words.iter().any(|word| has("step steps", word)),
        _ => false,
    };
    let is_inward = match name {
        "sbcast" => return Ok(Some(arguments.into())),
        "scancel" | "sattach" => all().any(is_own_step),
        _ => lists_steps && all().any(is_own),
    };
    // An option's value, as in `-s 15` or `-o %10i`, is no job.
    let is_value = |before: &String| match name {
        "scancel" => {
            before.starts_with('-') && !before.contains('=') && !has(SCANCEL_FLAGS, before)
        }
        _ => {
            before.ends_with(['o', 'O', 'i'])
                || is_long(before, "--form[at] --Form[at] --it[erate]")
        }
    };
    let is_named = |at: usize| {
        let word = &words[at];
        let names_jobs = !word.starts_with('-') || (name == "squeue" && !word.contains('%'));
        names_jobs && (at == 0 || !is_value(&words[at - 1]))
    };
    // A user's or a node's name may have digits too.
    let is_name = |word: &str| word.starts_with(|first: char| first.is_ascii_alphabetic());
    let named = (0..words.len()).filter(|at| is_named(*at) && !is_name(&words[*at]));
    let named = named.flat_map(|at| pieces(&words[at]));
    let other = named
        .filter(|piece| is_id(piece))
        .find(|id| !(is_own_step(id) || lists_steps && is_own(id)));
    if !is_inward {
        ensure!(
            !(lists_steps && own.has_steps) || other.is_some(),
            "this job's steps are known only in its guests; name the job, or another, by its id"
        );
        return Ok(None);
    }
    if let Some(other) = other {
        bail!(
            "this job's steps are known only in its guests; name {other} in a command of its own"
        );
    }
    let renamed = |piece: &str| match piece.find('.').unwrap_or(piece.len()) {
        end if is_own(piece) => format!("{}{}", own.inner_id, &piece[end..]),
        _ => piece.into(),
    };
    Ok(Some(
        words.iter().map(|word| pieces(word).map(renamed).collect::<String>().into()).collect(),
    ))
}

/// A word in runs, of which each id, such as 12, 12.0 or 12_3.0, is one.
fn pieces(word: &str) -> impl Iterator<Item = &str> {
    let is_part = |byte: &u8| byte.is_ascii_digit() || b"._".contains(byte);
    let runs = word.as_bytes().chunk_by(move |a, b| is_part(a) == is_part(b));
    runs.filter_map(|run| std::str::from_utf8(run).ok())
}

fn is_id(piece: &str) -> bool {
    piece.starts_with(|first: char| first.is_ascii_digit())
}

/// Whether a word of squeue's has this short option, after any that take no value.
fn is_short(word: &str, letter: char) -> bool {
    let letters =
        word.strip_prefix('-').map(|all| all.trim_start_matches(['a', 'h', 'l', 'r', 'v']));
    letters.is_some_and(|rest| rest.starts_with(letter))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_goes_to_one_slurm_or_is_refused() {
        let own = Own { names: vec!["12".into(), "9_3".into()], inner_id: 12, has_steps: true };
        for (command, expected) in [
            ("scancel 12", "site"),
            ("scancel 9_3 13.0 112.0", "site"),
            ("scancel -s 15 12.0", "-s 15 12.0"),
            ("scancel -s15 9_3.0", "-s15 12.0"),
            ("scancel 12.0 13", "refused"),
            ("scancel -Q 13 12.0", "refused"),
            ("sattach 9_3.1", "12.1"),
            ("squeue -j 12", "site"),
            ("squeue -hs -j9_3 -o %10i", "-hs -j12 -o %10i"),
            ("squeue --steps --jobs=13", "site"),
            ("squeue -s -j 12,13", "refused"),
            ("squeue -s -u user7", "refused"),
            ("squeue -s -o %10i", "refused"),
            ("scontrol show step 12", "show step 12"),
            ("scontrol show steps", "refused"),
            ("scontrol show job 12", "site"),
        ] {
            let all: Vec<OsString> = command.split(' ').map(Into::into).collect();
            let found = match words(&all[0].to_string_lossy(), &all[1..], &own) {
                Ok(Some(inward)) => inward.join(" ".as_ref()),
                Ok(None) => "site".into(),
                Err(_) => "refused".into(),
            };
            assert_eq!(found, expected, "{command}");
        }
    }
}
