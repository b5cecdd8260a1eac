//! Errors for a name that is not known.

use crate::Error;

/// "did you mean ...?" for the known word nearest to `word`, or nothing.
pub fn suggestion(word: &str, known: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let word: String = word.chars().take(64).flat_map(char::to_lowercase).collect();
    known
        .into_iter()
        .map(|candidate| (strsim::jaro_winkler(&word, candidate.as_ref()), candidate))
        .filter(|(likeness, _)| *likeness > 0.8)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map_or_else(String::new, |(_, best)| format!(" (did you mean `{}`?)", best.as_ref()))
}

pub fn unknown<'a>(kind: &str, name: &str, known: impl Iterator<Item = &'a String>) -> Error {
    let known: Vec<&str> = known.map(String::as_str).collect();
    let shown: String = name.chars().take(64).collect();
    Error(format!(
        "unknown {kind} {shown:?}{}; the {kind}s here are: {}",
        suggestion(name, &known),
        known.join(", ")
    ))
}
