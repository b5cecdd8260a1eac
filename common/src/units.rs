//! Sizes, times, signals and slowdowns, as Slurm's options give them.

use nix::sys::signal::Signal;

use crate::{Error, Result, fail};

const MAX_MIB: f64 = (1_u64 << 40) as f64;

/// From a number, which `K`, `M`, `G` or `T` may follow. It is rounded up.
pub fn mib(text: &str) -> Result<u64> {
    let size = text.trim().to_uppercase();
    let (number, unit) = size.split_at(size.find(char::is_alphabetic).unwrap_or(size.len()));
    let power = match unit.as_bytes() {
        [] => Some(1),
        [letter] | [letter, b'B'] | [letter, b'I', b'B'] => {
            b"KMGT".iter().position(|known| known == letter)
        }
        _ => None,
    };
    let count = number.trim_end().parse::<f64>().ok().filter(|count| count.is_sign_positive());
    match count.zip(power).map(|(count, power)| count * 1024_f64.powi(power as i32 - 1)) {
        Some(mib) if mib <= MAX_MIB => Ok(mib.ceil() as u64),
        _ => fail!("'{text}' is not an amount of memory; write it like 500M or 8G"),
    }
}

/// From `M`, `M:S`, `H:M:S` or `D-H[:M[:S]]`, rounded up as Slurm does. No limit is 0.
pub fn minutes(text: &str) -> Result<u64> {
    let time = text.trim().to_lowercase();
    if ["-1", "infinite", "unlimited"].contains(&time.as_str()) {
        return Ok(0);
    }
    let (days, clock) = time.split_once('-').unwrap_or(("0", &time));
    let has_hours = time.contains('-') || clock.matches(':').count() == 2;
    let mut units = if has_hours { &[86400, 3600, 60, 1][..] } else { &[86400, 60, 1] }.iter();
    let seconds = |field: &str| Some(u64::from(field.parse::<u32>().ok()?) * units.next()?);
    match [days].into_iter().chain(clock.split(':')).map(seconds).sum::<Option<u64>>() {
        Some(seconds) => Ok(seconds.div_ceil(60)),
        None => fail!(
            "'{text}' is not a time; write minutes (90), hours:minutes:seconds (1:30:00) or \
             days-hours (2-12)"
        ),
    }
}

/// The number of the signal in a value for `--signal`, such as `B:USR1@60`.
pub fn signal(text: &str) -> Result<i32> {
    let value = text.trim().to_uppercase();
    let (flags, rest) = value.split_once(':').unwrap_or(("B", &value));
    let (name, seconds) = rest.split_once('@').unwrap_or((rest, "0"));
    let named = format!("SIG{}", name.strip_prefix("SIG").unwrap_or(name)).parse::<Signal>();
    let number = named.map(|signal| signal as i32).ok().or(name.parse().ok());
    let is_whole = ["B", "R", "BR", "RB"].contains(&flags) && seconds.parse::<u32>().is_ok();
    number.filter(|number| is_whole && (1..=64).contains(number)).ok_or_else(|| {
        Error(format!("'{text:.64}' is not a signal; write it like TERM, 10 or B:USR1@60"))
    })
}

/// The same, if it is for the batch script. Without `B:` Slurm signals only steps.
pub fn batch_signal(text: &str) -> Result<Option<i32>> {
    let is_for_script = text.split_once(':').is_some_and(|(flags, _)| flags.contains(['B', 'b']));
    Ok(Some(signal(text)?).filter(|_| is_for_script))
}

/// From `1.5`, `1,5` or `1.5x`. `1,500` could be either of two numbers.
pub fn slowdown(text: &str) -> Result<f64> {
    let number = text.trim().trim_end_matches(['x', 'X']);
    let ambiguous = number.split_once(',').is_some_and(|(_, decimals)| decimals.len() == 3);
    number.replace(',', ".").parse().ok().filter(|x: &f64| *x >= 1.0 && !ambiguous).ok_or_else(|| {
        let shown: String = text.chars().take(32).collect();
        Error(format!("--tee-max-slowdown={shown:?} is not a slowdown; give a number of at least 1, such as 1.5"))
    })
}
