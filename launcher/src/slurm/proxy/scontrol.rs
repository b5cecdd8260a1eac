//! What a guest may ask of scontrol.
//!
//! scontrol takes many spellings. A command that changes jobs is passed on in the plain one, so that
//! what runs is what was checked.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result, bail, ensure};

/// Names, each with the fewest of its letters that scontrol takes for it.
type Names = &'static [(&'static str, usize)];

const READING: Names = &[("ping", 3), ("show", 3), ("version", 4)];
const CHANGING: Names = &[
    ("hold", 4),
    ("holdu", 5),
    ("release", 3),
    ("requeue", 3),
    ("requeuehold", 11),
    ("uhold", 5),
    ("update", 1),
];
const UPDATABLE: Names = &[
    ("JobId", 3),
    ("ArrayTaskThrottle", 10),
    ("Comment", 3),
    ("Deadline", 3),
    ("Dependency", 1),
    ("EligibleTime", 2),
    ("EndTime", 2),
    ("JobName", 4),
    ("MailType", 5),
    ("MailUser", 5),
    ("Name", 2),
    ("Nice", 2),
    ("Priority", 2),
    ("Requeue", 4),
    ("StartTime", 2),
    ("TimeLimit", 5),
    ("TimeMin", 5),
];
const REQUEUE_FLAGS: [&str; 3] = ["incomplete", "state=se", "state=specialexit"];
/// In one range of ids.
const MAX_JOBS: usize = 10_000;
/// The options that take no value.
const FLAGS: &str = "all details future help hide json local oneliner quiet verbose version yaml";
const FLAG_LETTERS: &str = "adFhoQvV";

fn full_name(names: Names, word: &[u8]) -> Option<&'static str> {
    let starts = |name: &str| name.get(..word.len()).is_some_and(|start| same(start, word));
    names.iter().find(|(name, fewest)| word.len() >= *fewest && starts(name)).map(|(name, _)| *name)
}

fn same(name: &str, word: &[u8]) -> bool {
    name.as_bytes().eq_ignore_ascii_case(word)
}

/// Refuses the command, or returns the lists of jobs that it would change.
pub fn check(arguments: &mut Vec<OsString>) -> Result<Vec<String>> {
    let (options, words) = split(arguments)?;
    let (verb, words) = words.split_first().context("in a TEE guest, scontrol needs a command")?;
    if full_name(READING, verb.as_bytes()).is_some() {
        return Ok(Vec::new());
    }
    let verb = full_name(CHANGING, verb.as_bytes()).with_context(|| {
        format!(
            "`{}` cannot be used in a TEE guest, which has show, update, hold, release and \
             requeue; run it outside",
            verb.to_string_lossy()
        )
    })?;
    let (words, jobs) = if verb == "update" { update(words)? } else { listed(verb, words)? };
    ensure!(!jobs.is_empty(), "in a TEE guest, `{verb}` needs the id of a job");
    *arguments = [options, vec!["--".into(), verb.into()], words].concat();
    Ok(jobs)
}

/// The options, and the other words.
fn split(arguments: &[OsString]) -> Result<(Vec<OsString>, Vec<OsString>)> {
    let (mut options, mut words, mut rest) = (Vec::new(), Vec::new(), arguments.iter().cloned());
    while let Some(word) = rest.next() {
        let text = word.to_string_lossy().into_owned();
        let Some(option) = text.strip_prefix('-').filter(|option| !option.is_empty()) else {
            words.push(word);
            continue;
        };
        let letters = option.trim_start_matches(|letter| FLAG_LETTERS.contains(letter));
        let long = option.strip_prefix('-').map(|long| long.split('=').next().unwrap_or(long));
        let takes_next = match long {
            _ if option == "-" => break,
            Some("cluster" | "clusters") => !option.contains('='),
            Some(long) if FLAGS.split(' ').any(|flag| flag.starts_with(long)) => false,
            None if letters.is_empty() || letters.starts_with('M') => letters == "M",
            _ => bail!("{text} cannot be used in a TEE guest; leave it out, or run this outside"),
        };
        options.push(word);
        options.extend(rest.by_ref().take(takes_next.into()));
    }
    words.extend(rest);
    Ok((options, words))
}

/// Reads `KEY=VALUE`, `KEY+=VALUE` and `KEY VALUE`. Returns them with `=`, and the jobs.
fn update(words: &[OsString]) -> Result<(Vec<OsString>, Vec<String>)> {
    let (mut plain, mut jobs, mut words) = (Vec::new(), Vec::new(), words.iter());
    while let Some(word) = words.next() {
        let shown = word.to_string_lossy();
        let end = word.as_bytes().iter().position(|byte| !byte.is_ascii_alphabetic());
        let (key, setting) = word.as_bytes().split_at(end.unwrap_or(word.len()));
        let has_value = matches!(setting, [b'=', ..] | [b'+' | b'-', b'=', ..]);
        let key = full_name(UPDATABLE, key).filter(|_| has_value || setting.is_empty());
        let key = key.with_context(|| {
            format!(
                "`{shown}` cannot be used in a TEE guest, which changes a job's times, name, \
                 comment, dependencies, mail and priority; run this outside"
            )
        })?;
        let setting = match key {
            _ if has_value => setting.to_vec(),
            // The only key that scontrol takes alone.
            "Nice" => b"=100".into(),
            _ => {
                let value = words.next().with_context(|| format!("`{shown}` needs a value"))?;
                [b"=", value.as_bytes()].concat()
            }
        };
        if key == "JobId" {
            jobs.push(whole_jobs(&String::from_utf8_lossy(&setting[1..]))?);
        }
        plain.push(OsStr::from_bytes(&[key.as_bytes(), &setting].concat()).into());
    }
    Ok((plain, jobs))
}

/// For the commands that take a list of jobs.
fn listed(verb: &str, words: &[OsString]) -> Result<(Vec<OsString>, Vec<String>)> {
    let is_flag = |word: &String| verb.starts_with("requeue") && REQUEUE_FLAGS.contains(&&**word);
    let ids = |word: String| {
        whole_jobs(
            ["jobid=", "job="].iter().find_map(|key| word.strip_prefix(key)).unwrap_or(&word),
        )
    };
    let lowered = words.iter().map(|word| word.to_string_lossy().to_lowercase());
    Ok((words.into(), lowered.filter(|word| !is_flag(word)).map(ids).collect::<Result<_>>()?))
}

/// The jobs of which a list such as `7,8_[1-3,5],9+1` names all or part, joined by commas.
fn whole_jobs(list: &str) -> Result<String> {
    let mut in_brackets = false;
    let items = list.split(|letter| {
        in_brackets = (in_brackets || letter == '[') && letter != ']';
        !in_brackets && matches!(letter, ',' | ' ')
    });
    let whole = |item: &str| {
        let (job, part) = item.split_once(['_', '+']).unwrap_or((item, ""));
        let range = part.strip_prefix('[').and_then(|part| part.strip_suffix(']'));
        let is_part = range.map_or_else(|| is_digits(part, "*-"), |range| is_digits(range, ",-:"));
        expand(job).filter(|_| is_part)
    };
    let jobs: Option<Vec<_>> = items.filter(|item| !item.is_empty()).map(whole).collect();
    jobs.filter(|jobs| !jobs.is_empty()).map(|jobs| jobs.concat().join(",")).with_context(|| {
        format!(
            "`{list}` cannot be used in a TEE guest; name jobs by their ids, or run this outside"
        )
    })
}

fn is_digits(text: &str, or: &str) -> bool {
    text.chars().all(|letter| letter.is_ascii_digit() || or.contains(letter))
}

/// The ids in `7` or `1[08-12,20]`. squeue, which checks them, would take the second for job 1.
fn expand(job: &str) -> Option<Vec<String>> {
    let (start, ranges) = job.strip_suffix(']').map_or(Some(("", job)), |j| j.split_once('['))?;
    let mut ids = Vec::new();
    for range in ranges.split(',').filter(|_| is_digits(start, "")) {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (numbers, width) = (first.parse::<u32>().ok()?..=last.parse().ok()?, first.len());
        ids.extend(numbers.take(MAX_JOBS + 1).map(|number| format!("{start}{number:0width$}")));
        (ids.len() <= MAX_JOBS).then_some(())?;
    }
    Some(ids).filter(|ids| !ids.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_spelling_becomes_the_plain_one_and_its_jobs_are_found() {
        for (line, plain, jobs) in [
            ("-dd sho job 7", "-dd sho job 7", ""),
            ("u job 7 com a=b", "-- update JobId=7 Comment=a=b", "7"),
            ("UPDATE timel+=5 -Q JOBI=7 ni", "-Q -- update TimeLimit+=5 JobId=7 Nice=100", "7"),
            ("rel 1[09-11]_2-3", "-- release 1[09-11]_2-3", "109,110,111"),
            ("-M a update job 7+1 -- name -x", "-M a -- update JobId=7+1 Name=-x", "7"),
            (
                "req incomplete 7_[1,3-4],8 Job=9",
                "-- requeue incomplete 7_[1,3-4],8 Job=9",
                "7,8 9",
            ),
        ] {
            let mut words = line.split(' ').map(Into::into).collect();
            assert_eq!(check(&mut words).unwrap().join(" "), jobs);
            assert_eq!(words.join(OsStr::new(" ")), plain);
        }
    }
}
