//! Numbers in any locale. Whether a field is a count or has decimals is known from its place, and
//! that decides what its commas and points mean.

use anyhow::{Result, bail};

/// Comma, point, apostrophes, spaces (plain, no-break, thin, narrow), the Arabic marks, and what a
/// locale's mark becomes if it is not in UTF-8.
const MARKS: [char; 11] =
    [',', '.', '\'', '’', ' ', '\u{a0}', '\u{2009}', '\u{202f}', '٬', '٫', '\u{fffd}'];
const DECIMAL_MARKS: [char; 3] = [',', '.', '٫'];

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Digits, grouped in threes, or as in India (12,34,567) or Taiwan (123,4567).
fn whole(text: &str) -> Option<f64> {
    let Some(mark) = text.chars().find(|c| MARKS.contains(c)) else {
        return text.parse().ok().filter(|_| is_digits(text));
    };
    let groups: Vec<&str> = text.split(mark).collect();
    let [first, middle @ .., last] = groups.as_slice() else { return None };
    let regular = groups.iter().all(|group| is_digits(group))
        && !first.starts_with('0')
        && (3..=4).contains(&last.len())
        && first.len() <= last.len()
        && middle.iter().all(|group| group.len() == 2 || group.len() == last.len());
    groups.concat().parse().ok().filter(|_| regular)
}

pub fn is_whole(text: &str) -> bool {
    whole(text).is_some()
}

fn with_fraction(text: &str) -> Option<f64> {
    let (at, mark) = text.rmatch_indices(DECIMAL_MARKS).next()?;
    let (before, fraction) = (&text[..at], &text[at + mark.len()..]);
    let value = format!("{}.{fraction}", whole(before)?).parse().ok();
    value.filter(|_| is_digits(fraction) && !before.contains(mark))
}

pub fn count(text: &str) -> Result<f64> {
    match whole(text).or_else(|| with_fraction(text).filter(|value| value.fract() == 0.0)) {
        Some(value) => Ok(value),
        None => bail!("cannot read {text:?} as a count"),
    }
}

pub fn decimal(text: &str) -> Result<f64> {
    let after_mark = text.rsplit(DECIMAL_MARKS).next().unwrap_or_default();
    match (with_fraction(text), whole(text)) {
        // perf prints no counter with three decimals, so somebody has edited this.
        (Some(small), Some(large)) if after_mark.len() == 3 => {
            bail!("{text:?} is ambiguous: it could be {small} or {large}")
        }
        (Some(value), _) | (None, Some(value)) => Ok(value),
        (None, None) => bail!("cannot read {text:?} as a number"),
    }
}

/// Times always have decimals, and `perf stat -r` prints as many as their spread calls for.
pub fn seconds(text: &str) -> Result<f64> {
    with_fraction(text).map_or_else(|| decimal(text), Ok)
}

/// The seconds in `h:mm:ss` or `m:ss.cc`.
pub fn clock(text: &str) -> Result<f64> {
    text.split(':').try_fold(0.0, |sum, part| Ok(sum * 60.0 + seconds(part)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_read_alike_in_every_locale() {
        for text in [
            "1234567",
            "1,234,567",
            "1.234.567",
            "1\u{202f}234\u{202f}567",
            "1’234’567",
            "12,34,567",
            "123,4567",
            "1234567,000000",
        ] {
            assert_eq!(count(text).ok(), Some(1_234_567.0), "{text}");
        }
        assert_eq!(count("162.032").ok(), Some(162_032.0));
    }

    #[test]
    fn decimals_read_alike_in_every_locale() {
        for text in ["1101.01", "1101,01", "1,101.01", "1.101,01", "1 101,01", "1'101.01"] {
            assert_eq!(decimal(text).ok(), Some(1101.01), "{text}");
        }
    }

    #[test]
    fn doubtful_numbers_are_refused() {
        for text in ["12.5", "5.93E+09", "-3", "1,234.567,890", "", "inf"] {
            assert!(count(text).is_err(), "{text}");
        }
        assert!(decimal("1,234").unwrap_err().to_string().contains("ambiguous"));
    }
}
