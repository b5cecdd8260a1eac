//! The output of GNU `time`, with and without `-v`.

use anyhow::{Context, Result, ensure};
use teesched_common::profile::{Profile, rounded};
use teesched_sacct::number;

use super::{credit_all, program_in};

pub const HEADER: &str = "command being timed";

/// `h:mm:ss` or `m:ss.cc`.
fn clock(text: &str) -> Result<f64> {
    ensure!(
        !text.ends_with('s'),
        "this is busybox's time, whose resident size can be four times too large"
    );
    number::clock(text)
}

/// The two lines that `time` prints without `-v`, as the words after each figure and the line of
/// `-v` that has that figure.
const BRIEF: [&[(&str, &str)]; 2] = [
    &[
        ("user ", "user time (seconds):"),
        ("system ", "system time (seconds):"),
        ("elapsed ", "elapsed (wall clock) time (h:mm:ss or m:ss):"),
        ("maxresident)k", "maximum resident set size (kbytes):"),
    ],
    &[
        ("inputs+", "file system inputs:"),
        ("outputs (", "file system outputs:"),
        ("major+", "major (requiring i/o) page faults:"),
        ("minor)pagefaults", "minor (reclaiming a frame) page faults:"),
    ],
];

/// Whether a lower-case line starts the output of `time` without `-v`.
pub fn is_brief(line: &str) -> bool {
    line.contains("maxresident)k")
}

/// A lower-case line as `-v` would have put it: several lines if it is one of [`BRIEF`].
fn spelt_out(line: String) -> Vec<String> {
    let figures = |fields: &&[(&str, &str)]| {
        let mut rest = line.as_str();
        let take = |(word, label): &(&str, &str)| {
            let (before, after) = rest.split_once(word)?;
            rest = after;
            // The command's last output may have no line end, and then comes just before.
            let figure = before.rsplit(|c: char| !c.is_ascii_digit() && !".,:".contains(c)).next();
            Some(format!("{label} {}", figure?))
        };
        fields.iter().map(take).collect::<Option<Vec<_>>>()
    };
    BRIEF.iter().find_map(figures).unwrap_or(vec![line])
}

/// Reads the output of one run, whose first line is line `first_line` of its file.
pub fn read(text: &str, first_line: usize) -> Result<Profile> {
    let lines: Vec<(usize, String)> = (first_line..)
        .zip(text.lines())
        .filter(|(_, line)| line.len() < 1024)
        .flat_map(|(number, line)| {
            let plain = line.split_whitespace().collect::<Vec<_>>().join(" ").to_ascii_lowercase();
            spelt_out(plain).into_iter().map(move |line| (number, line))
        })
        .collect();
    let value = |label: &str, parse: fn(&str) -> Result<f64>| {
        let found =
            lines.iter().find_map(|(number, line)| Some((number, line.strip_prefix(label)?)));
        found
            .map(|(number, text)| parse(text.trim()).with_context(|| format!("line {number}")))
            .transpose()
    };
    let count = |label| Ok::<_, anyhow::Error>(value(label, number::count)?.map(|n| n as u64));
    // Blocks of 512 bytes that reached a disk: none at all says nothing about cached I/O.
    let bytes = |label| {
        Ok::<_, anyhow::Error>(count(label)?.filter(|n| *n > 0).map(|n| n.saturating_mul(512)))
    };
    let system_s = value("system time (seconds):", number::seconds)?;
    let signal = count("command terminated by signal")?;
    let status = count("command exited with non-zero status")?.or(count("exit status:")?);
    let command = text.lines().find(|line| line.to_ascii_lowercase().contains(HEADER));
    let mut profile = Profile {
        program: command.and_then(|line| program_in(line.split('"').nth(1)?)),
        partial: signal.is_some(),
        exit_code: signal.map(|n| n.saturating_add(128)).or(status).and_then(|n| n.try_into().ok()),
        elapsed_s: value("elapsed (wall clock) time (h:mm:ss or m:ss):", clock)?.map(rounded),
        cpu_s: value("user time (seconds):", number::seconds)?
            .zip(system_s)
            .map(|(u, s)| rounded(u + s)),
        system_s,
        peak_resident_mib: value("maximum resident set size (kbytes):", number::count)?
            .filter(|kib| *kib > 0.0)
            .map(|kib| kib / 1024.0),
        minor_faults: count("minor (reclaiming a frame) page faults:")?,
        major_faults: count("major (requiring i/o) page faults:")?,
        voluntary_switches: count("voluntary context switches:")?,
        involuntary_switches: count("involuntary context switches:")?,
        read_bytes: bytes("file system inputs:")?,
        written_bytes: bytes("file system outputs:")?,
        ..Profile::default()
    };
    credit_all(&mut profile, if command.is_some() { "time -v" } else { "time" });
    Ok(profile)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hours_and_a_fatal_signal_are_read() {
        let text = "Command terminated by signal 9\n\tElapsed (wall clock) time (h:mm:ss or m:ss): 1:02:03\n\tExit status: 0\n";
        let profile = read(text, 1).unwrap();
        assert_eq!(
            (profile.elapsed_s, profile.exit_code, profile.partial),
            (Some(3723.0), Some(137), true)
        );
    }
}
