//! Finding one option among the words of a Slurm command, as getopt would.
//!
//! A long option is written with what may be left out in brackets, as in `--ar[ray]`. Spaces
//! separate its names.

/// sbatch's short options that take no value.
pub const SBATCH_FLAGS: &str = "hHOQsvVW";

/// Whether a word, which may end in `=VALUE`, is this long option.
pub fn is_long(word: &str, long: &str) -> bool {
    let name = word.split('=').next().unwrap_or(word);
    long.split(' ').any(|spelling| {
        let (least, rest) = spelling.split_once('[').unwrap_or((spelling, ""));
        name.strip_prefix(least).is_some_and(|more| rest.starts_with(more))
    })
}

/// Whatever could be a value of the option. `short` may follow letters for which `is_flag` holds.
pub fn values<'a>(
    words: &'a [impl AsRef<str>],
    long: &str,
    short: Option<char>,
    is_flag: fn(char) -> bool,
) -> Vec<&'a str> {
    let value = |at: usize| {
        let word = words[at].as_ref();
        let attached = if word.starts_with("--") {
            is_long(word, long).then(|| word.split_once('=').map(|(_, value)| value))?
        } else {
            let letters = word.strip_prefix('-')?.trim_start_matches(is_flag);
            Some(letters.strip_prefix(short?)?).filter(|value| !value.is_empty())
        };
        Some(attached.or(words.get(at + 1).map(AsRef::as_ref)).unwrap_or_default())
    };
    (0..words.len()).filter_map(value).collect()
}

/// The value that sbatch would use, which is the last.
pub fn for_sbatch<'a>(
    words: &'a [impl AsRef<str>],
    long: &str,
    short: Option<char>,
) -> Option<&'a str> {
    values(words, long, short, |letter| SBATCH_FLAGS.contains(letter)).pop()
}
