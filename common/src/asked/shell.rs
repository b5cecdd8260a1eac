//! The simple commands in a piece of shell, as far as they can be told without running it.

use std::iter::Peekable;
use std::str::Chars;

/// How many substitutions inside one another are followed.
const MAX_DEPTH: u32 = 16;
/// No path is longer, and `A=$A$A` doubles.
const MAX_WORD_BYTES: usize = 4096;

/// Each command's words, without quotes, comments and the files that it writes to. Those of a
/// substitution are commands too. Variables are not expanded.
pub fn commands(text: &str) -> Vec<Vec<String>> {
    let mut reader = Reader { chars: text.chars().peekable(), found: Vec::new(), depth: 0 };
    reader.list(None);
    reader.found.retain(|words| !words.is_empty());
    reader.found
}

/// Replaces `~`, `$NAME`, `${NAME}` and `${NAME:-default}`. What has no `value` stays as it is.
pub fn expand(word: &str, value: impl Fn(&str) -> Option<String>) -> String {
    let home = word.strip_prefix('~').filter(|rest| rest.is_empty() || rest.starts_with('/'));
    let word = home.map_or_else(|| word.into(), |rest| format!("$HOME{rest}"));
    let mut pieces = word.split('$');
    let mut expanded = String::from(pieces.next().unwrap_or_default());
    for piece in pieces {
        let braced = piece.strip_prefix('{').and_then(|inner| inner.split_once('}'));
        let bare = || piece.split_at(piece.find(|c| !is_in_name(c)).unwrap_or(piece.len()));
        let (inner, rest) = braced.unwrap_or_else(bare);
        let (name, default) = inner.split_once(":-").map_or((inner, None), |(n, d)| (n, Some(d)));
        match value(name).as_deref().or(default) {
            Some(text) if expanded.len() + text.len() <= MAX_WORD_BYTES => {
                expanded.extend([text, rest]);
            }
            _ => expanded.extend(["$", piece]),
        }
    }
    expanded
}

pub fn is_in_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

struct Reader<'a> {
    chars: Peekable<Chars<'a>>,
    found: Vec<Vec<String>>,
    depth: u32,
}

impl Reader<'_> {
    /// Reads commands up to `end`.
    fn list(&mut self, end: Option<char>) {
        let mut words = Vec::new();
        while let Some(&c) = self.chars.peek() {
            if Some(c) != end && !is_operator(c) && c != '#' {
                let word = self.word(end);
                let is_descriptor = word.len() == 1 && self.chars.peek() == Some(&'>');
                words.extend(Some(word).filter(|word| !word.is_empty() && !is_descriptor));
                continue;
            }
            self.chars.next();
            match c {
                _ if Some(c) == end => break,
                '#' => while self.chars.next_if(|c| *c != '\n').is_some() {},
                '>' => {
                    while self.chars.next_if(|c| ">&| \t".contains(*c)).is_some() {}
                    self.word(end);
                }
                '\n' | ';' | '&' | '|' | '(' | ')' => self.found.push(std::mem::take(&mut words)),
                _ => {}
            }
        }
        self.found.push(words);
    }

    fn word(&mut self, end: Option<char>) -> String {
        let (mut word, mut quote) = (String::new(), None);
        while let Some(c) =
            self.chars.next_if(|c| quote.is_some() || !(is_operator(*c) || Some(*c) == end))
        {
            match (c, quote) {
                (_, Some(open)) if c == open => quote = None,
                (_, Some('\'')) => word.push(c),
                ('"' | '\'', None) => quote = Some(c),
                ('\\', _) => word.extend(self.chars.next().filter(|next| *next != '\n')),
                ('`', _) => word.push_str(self.substitution('`')),
                ('$', _) if self.chars.next_if_eq(&'(').is_some() => {
                    word.push_str(self.substitution(')'));
                }
                _ => word.push(c),
            }
        }
        word
    }

    /// Returns what stands for its result.
    fn substitution(&mut self, end: char) -> &'static str {
        if end == ')' && self.chars.peek() == Some(&'(') {
            // Arithmetic.
            let mut open = 1;
            self.chars.find(|c| {
                open += i32::from(*c == '(') - i32::from(*c == ')');
                open == 0
            });
        } else if self.depth < MAX_DEPTH {
            self.depth += 1;
            self.list(Some(end));
            self.depth -= 1;
            if self.found.last().is_some_and(|words| words == &["pwd"]) {
                return "${PWD}";
            }
        }
        "$"
    }
}

fn is_operator(c: char) -> bool {
    c.is_ascii_whitespace() || ";&|()<>".contains(c)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commands_are_split_as_a_shell_splits_them() {
        for (text, expected) in [
            ("a 'b; c' \"d e\"f\\ g && h|i # j; k\nl", "a,b; c,d ef g / h / i / l"),
            ("a >out 2>&1 b <in; (c) & d \\\n e", "a,b,in / c / d,e"),
            ("a \"$(b 'c)')\" `d` $((1 + (2))) '$(e)'", "b,c) / d / a,$,$,$,$(e)"),
            ("a 'never closed", "a,never closed"),
        ] {
            let found: Vec<String> = commands(text).iter().map(|words| words.join(",")).collect();
            assert_eq!(found.join(" / "), expected);
        }
        assert!(!commands(&"$(".repeat(100_000)).is_empty());
    }
}
