//! `srun --multi-prog FILE`: lines of ranks, a program and its arguments.

use std::ffi::OsString;

use anyhow::{Context, Result};

/// The command of `task`. `shared` are the arguments that follow the file's name.
pub fn command(text: &str, task: u32, shared: &[OsString]) -> Result<Vec<OsString>> {
    for line in text.replace("\\\n", "").lines().filter(|line| !line.starts_with('#')) {
        let words = shlex::split(line).with_context(|| format!("a quote is open in {line:?}"))?;
        let [ranks, command @ ..] = &words[..] else { continue };
        let position =
            offset(ranks, task).ok().filter(|_| !command.is_empty()).with_context(|| {
                format!("{line:?} is not ranks and a program, such as 0,2-3 ./work")
            })?;
        if let Some(position) = position {
            let fill = |word: &String| {
                word.replace("%t", &task.to_string()).replace("%o", &position.to_string()).into()
            };
            return Ok(command.iter().map(fill).chain(shared.iter().cloned()).collect());
        }
    }
    anyhow::bail!("no line is for task {task}; add one, or ask for fewer tasks")
}

/// Where `task` stands among ranks such as `0,2-3` or `*`, if it is one of them.
fn offset(ranks: &str, task: u32) -> Result<Option<u32>> {
    if ranks == "*" {
        return Ok(Some(task));
    }
    let mut before = 0u32;
    for range in ranks.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last): (u32, u32) = (first.parse()?, last.parse()?);
        if (first..=last).contains(&task) {
            return Ok(Some(before.saturating_add(task - first)));
        }
        before = before.saturating_add(last.saturating_sub(first)).saturating_add(1);
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_task_gets_its_own_line() {
        let text = "# it's a comment\n\n4,0-1 echo 'a  b' %t:%o\n2 true\n";
        assert_eq!(command(text, 1, &["z".into()]).unwrap(), ["echo", "a  b", "1:2", "z"]);
        assert_eq!(command(text, 2, &[]).unwrap(), ["true"]);
        for (text, fault) in [(text, "task 3"), ("one true", "not ranks"), ("3", "not ranks")] {
            assert!(command(text, 3, &[]).unwrap_err().to_string().contains(fault));
        }
    }
}
