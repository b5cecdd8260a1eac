//! The output of GNU `time -v`.

use anyhow::{Context, Result};
use teesched_core::profile::{Profile, Source};

use super::{number, program_in};
use crate::run::rounded;

pub const HEADER: &str = "command being timed";
const FROM: &str = "time -v";

/// `h:mm:ss` or `m:ss.cc`.
fn clock(text: &str) -> Result<f64> {
    text.split(':').try_fold(0.0, |sum, part| Ok(sum * 60.0 + number::seconds(part)?))
}

/// Reads the output of one run, whose first line is line `first_line` of its file.
pub fn read(text: &str, first_line: usize) -> Result<Profile> {
    let lines: Vec<(usize, String)> = (first_line..)
        .zip(text.lines())
        .filter(|(_, line)| {
            line.len() < 1024
                && !line.trim_start().starts_with(|c: char| c.is_ascii_digit() || c == '{')
        })
        .map(|(number, line)| {
            (number, line.split_whitespace().collect::<Vec<_>>().join(" ").to_ascii_lowercase())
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
    let amounts = [
        ("elapsed_s", profile.elapsed_s),
        ("cpu_s", profile.cpu_s),
        ("system_s", system_s),
        ("peak_resident_mib", profile.peak_resident_mib),
    ];
    let totals = profile.totals().into_iter().map(|(key, count)| (key, count.is_some()));
    for (key, _) in amounts
        .map(|(key, amount)| (key, amount.is_some()))
        .into_iter()
        .chain(totals)
        .filter(|entry| entry.1)
    {
        // `time` knows only the largest process, not the sum of those that ran together.
        let is_bound = key.ends_with("_bytes") || key == "peak_resident_mib";
        profile
            .credit(&[key], &if is_bound { Source::at_least(FROM) } else { Source::exact(FROM) });
    }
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
