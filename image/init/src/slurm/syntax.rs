//! Where the options of `sbatch` or `srun` end, and its script or command starts.

use std::ffi::OsString;

/// The options that never take the next word as their value.
pub struct Syntax {
    pub long_flags: &'static str,
    pub short_flags: &'static str,
    /// These take a value only if it is attached.
    pub short_optional: &'static str,
}

impl Syntax {
    /// Each option with any value that follows it, and the place of the first other word.
    pub fn split<'a>(&self, words: &'a [OsString]) -> (Vec<&'a [OsString]>, usize) {
        let (mut options, mut at) = (Vec::new(), 0);
        while let Some(word) = words.get(at).map(|word| word.to_string_lossy()) {
            let takes_next = if word == "--" {
                return (options, at + 1);
            } else if let Some(long) = word.strip_prefix("--") {
                let is_flag = self.long_flags.split_whitespace().any(|flag| flag.starts_with(long));
                !(is_flag || long.contains('=') || long.starts_with("tee-k"))
            } else if let Some(letters) = word.strip_prefix('-').filter(|rest| !rest.is_empty()) {
                let rest = letters.trim_start_matches(|letter| self.short_flags.contains(letter));
                rest.len() == 1 && !self.short_optional.contains(rest)
            } else {
                break;
            };
            let end = words.len().min(at + 1 + usize::from(takes_next));
            options.push(&words[at..end]);
            at = end;
        }
        (options, at)
    }
}
