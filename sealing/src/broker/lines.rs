//! The files that a broker's owner edits, in which every line must mean something.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use teesched_common::files;
use teesched_verify::chip::VLEK;

use crate::printable;

pub const MAX_FILE_BYTES: u64 = 1 << 20;
/// The fewest digits of any id or measurement.
const MIN_DIGITS: usize = 16;

#[derive(Debug, thiserror::Error)]
#[error("{}: line {number}: {text:?}: {why}, or start the line with # to make it a comment", path.display())]
pub struct BadLine {
    path: PathBuf,
    number: usize,
    text: String,
    why: String,
}

impl BadLine {
    /// For a caller, who may not know what the file holds.
    pub fn place(&self) -> String {
        let name = self.path.file_name().unwrap_or_default().to_string_lossy();
        format!("line {} of its file `{name}` means nothing", self.number)
    }
}

/// What `parse` makes of each line, without its comment.
pub fn read<T>(path: &Path, mut parse: impl FnMut(&str) -> Result<T>) -> Result<Vec<T>> {
    let text = files::read_text(path, MAX_FILE_BYTES)?.replace("\r\n", "\n");
    let mut entries = Vec::new();
    for (line, number) in split(&text).zip(1..) {
        if !line.is_empty() {
            let line = line.as_str();
            entries.push(parse(line).map_err(|why| BadLine {
                path: path.into(),
                number,
                text: format!("{:.60}", printable(line)),
                why: format!("{why:#}"),
            })?);
        }
    }
    Ok(entries)
}

/// Every line, without its comment.
pub fn split(text: &str) -> impl Iterator<Item = String> {
    let content = |line: &str| line.split('#').next().unwrap_or_default().replace('\u{feff}', "");
    text.split(['\n', '\r']).map(move |line| content(line).trim().into())
}

/// A line's first word, and the rest.
pub fn first_word(line: &str) -> (&str, &str) {
    let divides = |c: char| c.is_whitespace() || c == ',';
    let (word, rest) = line.split_once(divides).unwrap_or((line, ""));
    (word, rest.trim_start_matches(divides))
}

pub fn starts_with_value(text: &str) -> bool {
    let word = first_word(text).0.to_lowercase();
    let digits = word.strip_prefix("0x").unwrap_or(&word);
    digits.chars().take_while(char::is_ascii_hexdigit).count() >= MIN_DIGITS
}

/// A second value would be taken for a note, and have no effect.
pub fn check_note(note: &str) -> Result<()> {
    let has_digits = note.split(|c: char| !c.is_ascii_hexdigit()).any(|d| d.len() >= MIN_DIGITS);
    ensure!(
        !has_digits && !note.to_lowercase().contains(VLEK),
        "it holds two values; give each a line of its own, or put # before a note"
    );
    Ok(())
}
