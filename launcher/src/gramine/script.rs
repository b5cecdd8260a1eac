//! Lines of a batch script that lose data under Gramine.

use std::collections::BTreeSet;

/// Warns of a shell script that sends several commands' output to one file. Gramine's processes
/// share neither a file's position nor its size, so they would overwrite each other in silence.
pub fn warning(script: &[u8]) -> Option<String> {
    let text = String::from_utf8_lossy(script);
    let interpreter = text.lines().next()?.strip_prefix("#!")?;
    interpreter.split_whitespace().find(|word| word.ends_with("sh"))?;
    let group = "redirects a group of commands, whose output may be lost under Gramine; write \
                 `| cat > FILE` instead of `> FILE`";
    let append = "has the shell append to a file that a program also writes, which may overwrite \
                  the program's output under Gramine; write `| cat >> FILE` instead of `>> FILE`";
    let (index, fault) = (text.lines().position(redirects_a_group).map(|index| (index, group)))
        .or_else(|| Some((appends_beside_a_program(&text)?, append)))?;
    Some(format!("warning: line {} of the script {fault}", index + 1))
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
    let to_file = |(at, _): (usize, &str)| {
        let target = line[at..].trim_start_matches(['>', ' ']);
        let statement = line[..at].rsplit([';', '|']).next().unwrap_or_default();
        let before = statement.trim_end_matches(['1', '2', '&']).trim();
        let group = ["done", "fi", "esac", "}", "exec"].contains(&before)
            || before.starts_with("done <")
            || (before.ends_with(')') && line.starts_with(['(', ')']));
        group && !target.starts_with(['&', '(']) && !target.starts_with("/dev/")
    };
    !line.starts_with('#') && line.match_indices('>').any(to_file)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn warns(line: &str) -> bool {
        warning(format!("#!/usr/bin/env bash\n{line}\n").as_bytes()).is_some()
    }

    #[test]
    fn the_shell_appending_beside_a_program_is_warned_of() {
        assert!(warns("echo a >>log\nwork >> \"log\" 2>&1\necho b >> log"));
        for lines in ["echo a >>f; echo b >>f", "echo a >f; work >>f", "work >f; echo | cat >>f"] {
            assert!(!warns(lines), "{lines}");
        }
    }

    #[test]
    fn only_a_group_redirected_to_a_file_is_warned_of() {
        for line in ["for f in *; do wc $f; done > n", "{ a; b; } >>log", "exec 2>e", "(a; b) >f"] {
            assert!(warns(line), "{line}");
        }
        for line in ["a ${b} > f", "a $(b) > f", "echo done > f", "done | cat > f", "} >/dev/null"]
        {
            assert!(!warns(line), "{line}");
        }
    }
}
