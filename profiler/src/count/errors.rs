//! A counting run's standard error, whose last line may say why it failed.

use std::fs::File;
use std::os::unix::fs::FileExt;

/// How much of the end is searched. Valgrind's report of a crash is shorter.
const TAIL_BYTES: u64 = 16 << 10;
const MAX_CHARACTERS: usize = 200;

pub fn last_line(errors: &File) -> Option<String> {
    let length = errors.metadata().ok()?.len();
    let start = length.saturating_sub(TAIL_BYTES);
    let mut tail = vec![0; (length - start) as usize];
    errors.read_exact_at(&mut tail, start).ok()?;
    let text = String::from_utf8_lossy(&tail);
    let mut lines = text.rsplit(['\n', '\r']).map(str::trim);
    let line = lines.find(|line| !line.is_empty() && !is_report(line))?;
    Some(line.replace(char::is_control, "?").chars().take(MAX_CHARACTERS).collect())
}

/// Valgrind starts each line of a report with `==PID==`, and ends a report with general advice.
fn is_report(line: &str) -> bool {
    let pid = line.strip_prefix("==").and_then(|rest| rest.split_once("=="));
    pid.is_some_and(|(pid, _)| pid.parse::<u32>().is_ok())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn shown(text: &[u8]) -> Option<String> {
        let mut errors = tempfile::tempfile().unwrap();
        errors.write_all(text).unwrap();
        last_line(&errors)
    }

    #[test]
    fn the_last_line_is_the_programs_own_and_is_safe_to_show() {
        assert_eq!(shown(b"\n==7== Process terminating\n"), None);
        assert_eq!(shown(b"a\n10%\r== b ==\n\n==7== \n").unwrap(), "== b ==");
        assert_eq!(shown(b"\x1b[2J\xff").unwrap(), "?[2J\u{fffd}");
        assert_eq!(shown(&vec![b'x'; 99_999]).unwrap().len(), MAX_CHARACTERS);
    }
}
