//! A batch script's `#SBATCH` lines, and each `--tee` in it that Slurm honours or ignores.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::command::has;
use super::shell::{MAX_UNCLOSED, document_length};
use crate::decision::SCRIPT_GUARD;
use crate::site::is_tag;
use crate::slurm::options;

const MARK: &str = "#SBATCH";

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Directives {
    /// The levels before the first command.
    pub levels: Vec<String>,
    /// The line of the first `#SBATCH --tee` that Slurm ignores.
    pub ignored_line: Option<usize>,
    /// The level and first line of each `--tee` that is meant as a directive, but is hidden from Slurm
    /// by its place, a quote, a `#`, a continued line or a misspelling.
    pub unread: BTreeMap<String, usize>,
    /// The first line of the header that has a `--tee` in what is plainly a comment.
    pub commented_line: Option<usize>,
}

pub fn scan(script: &str) -> Directives {
    let mut found = Directives::default();
    if mentions(script).next().is_none() && !script.contains("--tee") {
        return found;
    }
    let mut shell = Shell { rest: script, unclosed: 0 };
    let (mut in_header, mut continued, mut number) = (true, false, 1);
    while !shell.rest.is_empty() {
        let rest = shell.rest;
        let line = rest.split_inclusive('\n').next().unwrap_or_default();
        let text = line.trim();
        let is_command = !text.is_empty() && !text.starts_with('#');
        let directive =
            text.split_at_checked(MARK.len()).filter(|(mark, _)| mark.eq_ignore_ascii_case(MARK));
        let levels = directive.map(|_| levels_among(&words(text))).unwrap_or_default();
        let is_meant = continued || looks_like_a_directive(text, in_header);
        if is_meant {
            let hidden = mentions(text).filter(|level| !levels.iter().any(|read| read == level));
            for level in hidden {
                found.unread.entry(level.into()).or_insert(number);
            }
        } else if in_header && !is_command && mentions(text).any(is_tag) {
            found.commented_line.get_or_insert(number);
        }
        continued = is_meant && text.ends_with('\\');
        // Slurm also ignores a directive that is indented, or not in capitals.
        if in_header && line.starts_with(MARK) {
            found.levels.extend(levels);
        } else if !levels.is_empty() {
            found.ignored_line.get_or_insert(number);
            for level in levels {
                found.unread.entry(level).or_insert(number);
            }
        }
        if is_command {
            in_header = false;
            shell.skip_command();
        } else {
            shell.rest = &rest[line.len()..];
        }
        number += rest[..rest.len() - shell.rest.len()].matches('\n').count();
    }
    found
}

/// Whether a line was meant for Slurm. `##SBATCH` and `# sbatch ...` are how people write comments.
fn looks_like_a_directive(line: &str, in_header: bool) -> bool {
    let start = line.trim_start_matches(|c: char| !c.is_ascii_graphic());
    let (is_comment, after) = start.strip_prefix('#').map_or((false, start), |rest| (true, rest));
    let words = after.trim_start_matches(|c: char| !c.is_ascii_graphic() || c == '!');
    let word = words.split(|c: char| !c.is_ascii_alphabetic()).next().unwrap_or_default();
    let is_spaced = after.starts_with(' ');
    let mark = if is_spaced || !is_comment { word.into() } else { word.to_ascii_uppercase() };
    let is_mark = mark.len() <= 8 && strsim::damerau_levenshtein(&mark, "SBATCH") <= 2;
    let is_near = ["SLURM", "PBS", "BSUB"].contains(&&*mark) && !is_spaced;
    let is_option = words.starts_with("--tee") || after.starts_with('!');
    // The rest of a directive that an editor wrapped.
    let is_wrapped = in_header && start.starts_with('-');
    is_wrapped
        || (is_mark && (is_comment || in_header))
        || (is_comment && in_header && (is_near || is_option))
}

/// Also a word processor's.
pub(super) fn is_dash(c: char) -> bool {
    c == '-' || ('\u{2010}'..='\u{2015}').contains(&c) || c == '\u{2212}'
}

/// The value of everything that reads like `--tee=LEVEL`.
fn mentions(text: &str) -> impl Iterator<Item = &str> {
    let is_name = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    text.match_indices(is_dash).filter_map(move |(at, dash)| {
        let (option, rest) = text[at + dash.len()..].split_at_checked(3)?;
        let is_inside_a_word = dash == "-" && text[..at].ends_with(char::is_alphanumeric);
        if !option.eq_ignore_ascii_case("tee") || is_inside_a_word || rest.starts_with(is_name) {
            return None;
        }
        let value =
            rest.trim_start_matches(|c: char| !c.is_ascii_graphic() || "=:\\\"'${".contains(c));
        let length = value.bytes().take(64).take_while(|byte| is_name(char::from(*byte))).count();
        Some(value[..length].trim_end_matches('.')).filter(|level| !level.is_empty())
    })
}

/// A script without the guard, which it has if it was saved by `scontrol write batch_script`.
pub fn unguarded(script: &[u8]) -> &[u8] {
    script.strip_prefix(SCRIPT_GUARD.as_bytes()).unwrap_or(script)
}

fn header(script: &[u8]) -> impl Iterator<Item = &[u8]> {
    let lines = unguarded(script).split(|byte| *byte == b'\n');
    lines.take_while(|line| matches!(line.trim_ascii(), [] | [b'#', ..]))
}

/// The comments before the first statement.
pub(super) fn header_of(script: &str) -> &str {
    let length: usize = header(script.as_bytes()).map(|line| line.len() + 1).sum();
    script.get(..length).unwrap_or(script)
}

/// The `#SBATCH` lines that Slurm reads, with their numbers. It still takes `#SLURM` for that mark.
pub fn directives(script: &[u8]) -> impl Iterator<Item = (usize, Cow<'_, str>)> {
    (1..).zip(header(script)).filter_map(|(number, line)| {
        let old = line.strip_prefix(b"#SLURM").filter(|rest| rest.trim_ascii().starts_with(b"-"));
        let renamed = old.map(|rest| format!("{MARK}{}", String::from_utf8_lossy(rest)).into());
        let own = line.starts_with(MARK.as_bytes()).then(|| String::from_utf8_lossy(line));
        Some((number, own.or(renamed)?))
    })
}

/// Whether the script's header describes a heterogeneous job.
pub fn has_components(script: &[u8]) -> bool {
    directives(script)
        .any(|(_, line)| has("hetjob packjob", &line[MARK.len()..].trim().to_lowercase()))
}

/// Whether it has a burst buffer's directive, which Slurm would not see behind the guard.
pub fn has_burst_buffer(script: &[u8]) -> bool {
    header(script).any(|line| line.starts_with(b"#BB") || line.starts_with(b"#DW"))
}

/// The words after a directive's mark, which may be quoted or escaped, and end in a comment.
pub fn words(directive: &str) -> Vec<String> {
    split(directive).0
}

/// sbatch refuses such a directive.
pub(super) fn has_open_quote(directive: &str) -> bool {
    split(directive).1.is_some()
}

/// A word as a directive must have it, for sbatch to read that word.
pub fn quoted(word: &str) -> String {
    let escape = |c| "\\\"'#".contains(c).then_some('\\').into_iter().chain([c]);
    let escaped: String = word.chars().flat_map(escape).collect();
    if word.contains(char::is_whitespace) { format!("\"{escaped}\"") } else { escaped }
}

fn split(directive: &str) -> (Vec<String>, Option<char>) {
    let (mut words, mut word, mut quote) = (Vec::new(), String::new(), None);
    let mut rest = directive.chars().skip(MARK.len()).peekable();
    while let Some(c) = rest.next() {
        match (c, quote) {
            ('\\', _) => word.extend(rest.next_if(|next| !next.is_whitespace())),
            ('"' | '\'', None) => quote = Some(c),
            (_, Some(open)) if c == open => quote = None,
            ('#', None) => break,
            (_, None) if c.is_whitespace() => words.push(std::mem::take(&mut word)),
            _ => word.push(c),
        }
    }
    (words.into_iter().chain([word]).filter(|word| !word.is_empty()).collect(), quote)
}

/// The values of `--tee=LEVEL` and `--tee LEVEL`.
pub fn levels_among(words: &[String]) -> Vec<String> {
    options::values(words, "--tee", None, |_| false).into_iter().map(String::from).collect()
}

/// Just enough of the shell's syntax to step over quoted text and here-documents. Whatever is not
/// closed is not stepped over, so that a misreading cannot hide the rest of the script.
struct Shell<'a> {
    rest: &'a str,
    unclosed: u32,
}

impl Shell<'_> {
    fn skip_command(&mut self) {
        let bytes = self.rest.as_bytes();
        let mut delimiters = Vec::new();
        let mut at = 0;
        while at < bytes.len() && bytes[at] != b'\n' {
            at += match bytes[at..] {
                [b'\\', b'\n', ..] => 1,
                [b'\\', _, ..] => 2,
                [b'#', ..] if at > 0 && bytes[at - 1].is_ascii_whitespace() => {
                    bytes[at..].iter().take_while(|&&byte| byte != b'\n').count()
                }
                [quote @ (b'"' | b'\''), ..] => {
                    1 + self.closed(|| quoted_length(&bytes[at + 1..], quote))
                }
                [b'<', b'<', b'<', ..] => 3,
                [b'<', b'<', ..] => {
                    let (delimiter, length) = delimiter(&self.rest[at + 2..]);
                    delimiters.push(delimiter);
                    2 + length
                }
                _ => 1,
            };
        }
        self.rest = self.rest.get(at + 1..).unwrap_or_default();
        for delimiter in delimiters.iter().filter(|word| !word.is_empty()) {
            let rest = self.rest;
            self.rest = &rest[self.closed(|| document_length(rest, delimiter))..];
        }
    }

    /// The length that `search` finds, or 0.
    fn closed(&mut self, search: impl FnOnce() -> Option<usize>) -> usize {
        let length = (self.unclosed < MAX_UNCLOSED).then(search).flatten();
        self.unclosed = self.unclosed.saturating_add(length.is_none().into());
        length.unwrap_or(0)
    }
}

fn quoted_length(text: &[u8], quote: u8) -> Option<usize> {
    let mut at = 0;
    while *text.get(at)? != quote {
        at += if quote == b'"' && text[at] == b'\\' { 2 } else { 1 };
    }
    Some(at + 1)
}

/// The word after `<<` without its quotes, and the length of the text up to its end.
fn delimiter(text: &str) -> (String, usize) {
    let start = text.trim_start_matches(['-', ' ', '\t']);
    let word = start
        .split(|c: char| c.is_whitespace() || ";|&<>()".contains(c))
        .next()
        .unwrap_or_default();
    (word.replace(['"', '\'', '\\'], ""), text.len() - start.len() + word.len())
}
