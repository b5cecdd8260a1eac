//! The simple commands in a piece of shell, as far as they can be told without running it.

use std::ops::Range;

/// The words that come before a command.
pub const KEYWORDS: &str = "if then elif else fi while until do done esac { } !";
/// Each unclosed quote or here-document costs a scan to the end, so only so many are followed.
pub(super) const MAX_UNCLOSED: u32 = 16;
/// How many substitutions inside one another are followed.
const MAX_DEPTH: u32 = 16;
/// No path is longer, and `A=$A$A` doubles.
const MAX_WORD_BYTES: usize = 4096;
/// Enough to show which program reads a here-document.
const MAX_OPENING_WORDS: usize = 16;

/// Places are offsets in the text.
#[derive(Debug, Default)]
pub struct Outline {
    /// Those of a substitution are commands too.
    pub commands: Vec<Command>,
    /// The names of the functions that it defines.
    pub functions: Vec<String>,
    /// Each `$` that the shell would act on.
    pub expansions: Vec<usize>,
    /// Each here-document's text, with the words that came before its `<<`.
    pub documents: Vec<(Vec<String>, Range<usize>)>,
}

#[derive(Debug, Default)]
pub struct Command {
    pub start: usize,
    /// Without quotes, comments and the files that it writes to. Variables are not expanded.
    pub words: Vec<String>,
}

pub fn outline(text: &str) -> Outline {
    Reader::read(text, true)
}

/// Each command's words. A here-document may be given to a shell, so its lines count as commands.
pub(super) fn commands(text: &str) -> Vec<Vec<String>> {
    Reader::read(text, false).commands.into_iter().map(|command| command.words).collect()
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
    text: &'a str,
    at: usize,
    found: Outline,
    depth: u32,
    /// Otherwise whatever could be a command is taken for one.
    is_exact: bool,
    /// The here-documents that start on the next line.
    pending: Vec<Opening>,
    unclosed: u32,
}

/// Places where no operator starts a command.
#[derive(Clone, Copy)]
enum Data {
    /// `NAME=(...)`.
    Array,
    /// Of `case`.
    Pattern,
    /// `[[ ... ]]`.
    Test,
}

struct Opening {
    words: Vec<String>,
    delimiter: String,
    is_quoted: bool,
}

impl<'a> Reader<'a> {
    fn read(text: &'a str, is_exact: bool) -> Outline {
        let (found, pending) = Default::default();
        let mut reader = Self { text, at: 0, found, depth: 0, is_exact, pending, unclosed: 0 };
        reader.list(None);
        reader.found
    }

    fn rest(&self) -> &'a str {
        &self.text[self.at..]
    }

    fn next_if(&mut self, test: impl FnOnce(char) -> bool) -> Option<char> {
        let next = self.rest().chars().next().filter(|c| test(*c))?;
        self.at += next.len_utf8();
        Some(next)
    }

    fn next(&mut self) -> Option<char> {
        self.next_if(|_| true)
    }

    fn skip(&mut self, test: impl Fn(char) -> bool) {
        while self.next_if(&test).is_some() {}
    }

    /// Reads commands up to `end`.
    fn list(&mut self, end: Option<char>) {
        let (mut command, mut data) = (Command::default(), None);
        while let Some(c) = self.rest().chars().next() {
            if Some(c) != end && !is_operator(c) && c != '#' {
                if command.words.is_empty() {
                    command.start = self.at;
                }
                let word = self.word(end);
                let last_but_one = command.words.iter().rev().nth(1);
                match (data, word.as_str()) {
                    _ if !self.is_exact => {}
                    (Some(Data::Test), "]]") | (Some(Data::Pattern), "esac") => data = None,
                    (Some(Data::Pattern | Data::Array), _) => continue,
                    (None, "[[")
                        if command
                            .words
                            .last()
                            .is_none_or(|last| KEYWORDS.split(' ').any(|word| word == last)) =>
                    {
                        data = Some(Data::Test);
                    }
                    (None, "in") if last_but_one.is_some_and(|word| word == "case") => {
                        self.finish(&mut command);
                        data = Some(Data::Pattern);
                        continue;
                    }
                    (None, _) if word.ends_with('=') && self.rest().starts_with('(') => {
                        data = Some(Data::Array);
                    }
                    _ => {}
                }
                let is_descriptor = word.len() == 1 && self.rest().starts_with('>');
                command.words.extend(Some(word).filter(|word| !word.is_empty() && !is_descriptor));
                continue;
            }
            self.next();
            match c {
                '#' => self.skip(|c| c != '\n'),
                ')' if matches!(data, Some(Data::Pattern | Data::Array)) => data = None,
                _ if data.is_some() && c != '`' && (c != '\n' || self.pending.is_empty()) => {}
                _ if Some(c) == end => break,
                ';' if self.is_exact && self.next_if(|c| ";&".contains(c)).is_some() => {
                    self.finish(&mut command);
                    data = Some(Data::Pattern);
                }
                '(' if self.is_exact && self.rest().starts_with('(') => self.arithmetic(),
                '>' => {
                    self.skip(|c| ">&| \t".contains(c));
                    self.word(end);
                }
                '<' if self.rest().starts_with("<<") => self.at += 2,
                '<' if self.is_exact && self.rest().starts_with('<') => {
                    self.skip(|c| "<- \t".contains(c));
                    let (start, delimiter) = (self.at, self.word(end));
                    let is_quoted = delimiter != self.text[start..self.at];
                    let words = command.words.iter().take(MAX_OPENING_WORDS).cloned().collect();
                    self.pending.push(Opening { words, delimiter, is_quoted });
                }
                '(' if self.is_exact && self.rest().starts_with(')') => {
                    self.next();
                    self.found.functions.extend(command.words.pop());
                    self.finish(&mut command);
                }
                '\n' | ';' | '&' | '|' | '(' | ')' => {
                    self.finish(&mut command);
                    if c == '\n' {
                        for opening in std::mem::take(&mut self.pending) {
                            self.document(opening);
                        }
                    }
                }
                _ => {}
            }
        }
        self.finish(&mut command);
    }

    fn finish(&mut self, command: &mut Command) {
        if command.words.first().is_some_and(|word| word == "function") {
            self.found.functions.extend(command.words.drain(..command.words.len().min(2)).nth(1));
        }
        self.found.commands.extend(Some(std::mem::take(command)).filter(|c| !c.words.is_empty()));
    }

    /// One that is not closed may be a shift in arithmetic, so it is not stepped over.
    fn document(&mut self, opening: Opening) {
        let search = || document_length(self.rest(), &opening.delimiter);
        let Some(length) = (self.unclosed < MAX_UNCLOSED).then(search).flatten() else {
            self.unclosed += 1;
            return;
        };
        let (whole, range) = (self.text, self.at..self.at + length);
        self.text = &whole[..range.end];
        while let Some(c) = self.next_if(|_| !opening.is_quoted) {
            self.special(c, &mut String::new());
        }
        (self.text, self.at) = (whole, range.end);
        self.found.documents.push((opening.words, range));
    }

    fn word(&mut self, end: Option<char>) -> String {
        let (mut word, mut quote) = (String::new(), None);
        while let Some(c) = self.next_if(|c| quote.is_some() || !(is_operator(c) || Some(c) == end))
        {
            match (c, quote) {
                (_, Some(open)) if c == open => quote = None,
                (_, Some('\'')) => word.push(c),
                ('"' | '\'', None) => quote = Some(c),
                // In $'...', a backslash can hide a quote.
                ('$', None) if self.next_if(|c| c == '\'').is_some() => {
                    while let Some(c) = self.next().filter(|c| *c != '\'') {
                        word.extend(if c == '\\' { self.next() } else { Some(c) });
                    }
                }
                _ => self.special(c, &mut word),
            }
        }
        word
    }

    /// Reads on from `c` as between double quotes.
    fn special(&mut self, c: char, word: &mut String) {
        match c {
            '\\' => word.extend(self.next().filter(|next| *next != '\n')),
            '`' => word.push_str(self.substitution('`')),
            '$' if self.next_if(|c| c == '(').is_some() => word.push_str(self.substitution(')')),
            _ => {
                self.found.expansions.extend((c == '$').then(|| self.at - 1));
                word.push(c);
            }
        }
    }

    /// Reads on from the first of two opening brackets.
    fn arithmetic(&mut self) {
        let mut open = 1;
        while let Some(c) = self.next_if(|_| open > 0) {
            open += i32::from(c == '(') - i32::from(c == ')');
            self.found.expansions.extend((c == '$').then(|| self.at - 1));
        }
    }

    /// Returns what stands for its result.
    fn substitution(&mut self, end: char) -> &'static str {
        if end == ')' && self.rest().starts_with('(') {
            self.arithmetic();
        } else if self.depth < MAX_DEPTH {
            self.depth += 1;
            self.list(Some(end));
            self.depth -= 1;
            if self.found.commands.last().is_some_and(|command| command.words == ["pwd"]) {
                return "${PWD}";
            }
        }
        "$"
    }
}

pub(super) fn document_length(text: &str, delimiter: &str) -> Option<usize> {
    let mut length = 0;
    text.split_inclusive('\n').find_map(|line| {
        length += line.len();
        (line.trim() == delimiter).then_some(length)
    })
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
