//! Times and sizes, as Slurm's options give them.

/// From `M`, `M:S`, `H:M:S` or `D-H[:M[:S]]`, rounded up as Slurm does. No limit is 0.
pub fn minutes(text: &str) -> Result<u64, &'static str> {
    if ["-1", "infinite", "unlimited"].contains(&&*text.to_lowercase()) {
        return Ok(0);
    }
    let units: &[u64] = match (text.contains('-'), text.matches(':').count()) {
        (true, _) => &[86400, 3600, 60, 1],
        (false, 2) => &[3600, 60, 1],
        (false, _) => &[60, 1],
    };
    let (fields, mut units) = (text.replacen('-', ":", 1), units.iter());
    let seconds = |field: &str| Some(u64::from(field.parse::<u32>().ok()?) * units.next()?);
    let seconds: Option<u64> = fields.split(':').map(seconds).sum();
    seconds
        .map(|seconds| seconds.div_ceil(60))
        .ok_or("give minutes, or [DAYS-]HOURS:MINUTES:SECONDS")
}

/// From a number, which `K`, `M`, `G` or `T` may follow.
pub fn mib(text: &str) -> Result<u64, &'static str> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let shift = match unit.to_uppercase().trim_end_matches('B') {
        "K" => Some(0),
        "" | "M" => Some(10),
        "G" => Some(20),
        "T" => Some(30),
        _ => None,
    };
    let kib = number.parse::<u32>().ok().zip(shift).map(|(count, shift)| u64::from(count) << shift);
    kib.map(|kib| kib.div_ceil(1024)).ok_or("give a size such as 500M or 4G")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn they_are_read_as_slurm_reads_them() {
        let times = ["5", "0:01", "2:00:30", "1-2", "1-0:3", "UNLIMITED"];
        assert_eq!(times.map(|text| minutes(text).unwrap()), [5, 1, 121, 1560, 1443, 0]);
        assert_eq!(["7", "1025k", "2GB"].map(|text| mib(text).unwrap()), [7, 2, 2048]);
        for text in ["", "soon", "1:2:3:4", "1-2-3", "1.5"] {
            assert!(minutes(text).is_err() && mib(text).is_err(), "{text}");
        }
    }
}
