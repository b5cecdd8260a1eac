//! Times, sizes and counts as sacct prints them, in any letter case.

use anyhow::{Result, bail, ensure};
use jiff::SignedDuration;
use jiff::civil::{DateTime, date};

use crate::number;

/// `[D-]HH:MM:SS` or `MM:SS[.mmm]`. A narrow column cuts only the seconds off a time of many days.
pub fn seconds(text: &str) -> Result<f64> {
    let (days, clock) = text.split_once('-').unwrap_or(("0", text));
    let clock = match clock.strip_suffix('+').map(|cut| cut.get(..5)) {
        Some(Some(to_the_minute)) if text.contains('-') => number::clock(to_the_minute)? * 60.0,
        _ if !clock.contains(':') => bail!("cannot read {text:?} as a time"),
        _ => number::clock(clock)?,
    };
    Ok(number::count(days)? * 86_400.0 + clock)
}

/// Elapsed or CPUTime, which sacct prints with hours, minutes and seconds.
pub fn elapsed(text: &str) -> Result<f64> {
    let seconds = seconds(text)?;
    ensure!(
        text.matches(':').count() > 1 || text.ends_with('+'),
        "{text:?} is ambiguous: it could be a spreadsheet's hours and minutes, or minutes and seconds"
    );
    Ok(seconds)
}

/// The CPU time that was used. sacct leaves out its hours only where it prints a fraction.
pub fn cpu_time(text: &str) -> Result<f64> {
    if text.contains(['.', ',']) { seconds(text) } else { elapsed(text) }
}

/// A figure with one of Slurm's units of 1024, or with none.
fn scaled(text: &str, plain: fn(&str) -> Result<f64>) -> Result<f64> {
    let figure = text.trim_end_matches(|c: char| c.is_ascii_alphabetic() || c == ' ');
    let unit = text[figure.len()..].trim().as_bytes();
    let letter = unit.first().map_or(b'b', u8::to_ascii_lowercase);
    let power = b"bkmgtp".iter().position(|known| *known == letter);
    let is_unit = unit.iter().skip(1).all(|letter| b"iIbB".contains(letter));
    match power.filter(|_| is_unit && !figure.is_empty()) {
        Some(0) => plain(figure),
        Some(power) => Ok(number::decimal(figure)? * 1024_f64.powi(power as i32)),
        None => bail!("cannot read {text:?} as a number"),
    }
}

/// A size such as `5266672K` or `5.02 GB`. With no unit it is bytes.
pub fn mib(text: &str) -> Result<f64> {
    Ok(scaled(text, number::decimal)? / 1_048_576.0)
}

/// A count such as `48` or `1.50K`.
pub fn count(text: &str) -> Result<f64> {
    scaled(text, number::count).map(f64::round)
}

/// A Unix time by a clock that is `offset_s` ahead of UTC.
pub fn local(unix: i64, offset_s: i64) -> DateTime {
    date(1970, 1, 1).at(0, 0, 0, 0).saturating_add(SignedDuration::from_secs(unix + offset_s))
}

/// `2026-01-31T14:00:00` or a Unix time, by the local clock. `None` for what has not happened.
pub fn moment(text: &str, offset_s: i64) -> Result<Option<DateTime>> {
    if ["", "unknown", "none"].iter().any(|word| text.eq_ignore_ascii_case(word)) {
        return Ok(None);
    }
    // A spreadsheet's own dates count days.
    let unix = text.parse::<u32>().ok().filter(|unix| *unix > 1_000_000);
    match unix.map(|unix| local(unix.into(), offset_s)).or_else(|| text.parse().ok()) {
        None => bail!("cannot read {text:?} as a date such as 2026-01-31T14:00:00"),
        time => Ok(time),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_read_in_every_form() {
        for (text, expected) in [
            ("02:25:15", 8715.0),
            ("2:25:15", 8715.0),
            ("12:30.500", 750.5),
            ("12:30,5", 750.5),
            ("1-00:00:10", 86_410.0),
            ("10-01:02:+", 867_720.0),
            ("100-01:02+", 8_643_720.0),
        ] {
            assert_eq!(seconds(text).ok(), Some(expected), "{text}");
        }
        for text in ["", "0.1008", "12:01:00 AM", "INVALID", "1000-01:0+", "01:02:+"] {
            assert!(seconds(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_and_counts_read_in_every_unit() {
        for text in ["1536M", "1.50G", "1,5g", "1572864K", "1610612736", "1.5 GiB"] {
            assert_eq!(mib(text).ok(), Some(1536.0), "{text}");
        }
        assert_eq!(count("1.50K").ok(), Some(1536.0));
        for text in ["5266672+", "12X", "G", "3 Gallons", "-1K"] {
            assert!(mib(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_date_is_read_only_where_it_is_certain() {
        for text in ["2026-01-01T01:00:00", "2026-01-01 01:00", "1767225600"] {
            assert_eq!(moment(text, 3600).unwrap(), Some(date(2026, 1, 1).at(1, 0, 0, 0)));
        }
        assert_eq!(moment("Unknown", 0).unwrap(), None);
        assert!(moment("01/02/2026 10:00", 0).is_err() && moment("46023", 0).is_err());
    }
}
