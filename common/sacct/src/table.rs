//! sacct's tables, read a line at a time: with any delimiter, or under a line of dashes.

use std::borrow::Cow;
use std::mem::take;

use anyhow::{Context, Result, bail, ensure};
use strum::EnumCount;

use crate::layout::{self, Spans};
use crate::{Column, number};

/// The longest that a row may be when a name breaks it over several lines.
const MAX_ROW_BYTES: usize = 256 << 10;

/// Text may hold several tables, each under its own headings, and other lines around them.
pub struct Table {
    /// A line is taken for headings only if it names one of these.
    wanted: &'static [Column],
    headings: Option<Headings>,
    number: usize,
    /// The last line that was no row.
    previous: String,
    /// The start of a row whose name holds a line break, and its number.
    unfinished: Option<(usize, String)>,
}

struct Headings {
    columns: Vec<Option<Column>>,
    places: [Option<usize>; Column::COUNT],
    form: Form,
}

enum Form {
    /// The reader is for a spreadsheet's quotes.
    Delimited(String, Box<csv_core::Reader>),
    Fixed(Spans),
}

pub enum Line<'a> {
    Row(Row<'a>),
    /// Headings, dashes, a blank line or the start of a row.
    Frame,
    /// Such as a title, or a shell's prompt.
    Other,
}

pub struct Row<'a> {
    /// Its line's number.
    pub number: usize,
    text: Cow<'a, str>,
    cells: Spans,
    headings: &'a Headings,
}

impl Row<'_> {
    /// `None` if the table has no such column.
    pub fn get(&self, column: Column) -> Option<&str> {
        Some(self.text[self.cells[self.headings.places[column as usize]?].clone()].trim())
    }

    /// `None` for an empty cell too. An error names the line and the column.
    pub fn read<T>(&self, column: Column, parse: impl Fn(&str) -> Result<T>) -> Result<Option<T>> {
        let cell = self.filled(column);
        cell.map(|cell| parse(cell).with_context(|| column.on_line(self.number))).transpose()
    }

    /// `None` for an empty cell too.
    pub fn filled(&self, column: Column) -> Option<&str> {
        self.get(column).filter(|cell| !cell.is_empty())
    }

    /// Whether sacct cut this cell short to fit its column.
    pub fn is_cut(&self, column: Column) -> bool {
        self.get(column).is_some_and(|cell| cell.ends_with('+'))
    }
}

impl Headings {
    fn new<'a>(names: impl Iterator<Item = &'a str>, form: Form) -> Self {
        let columns: Vec<_> = names.map(|n| Column::named(n.trim_matches([' ', '"']))).collect();
        let mut places = [None; Column::COUNT];
        for (at, column) in columns.iter().enumerate() {
            if let Some(column) = column {
                places[*column as usize].get_or_insert(at);
            }
        }
        Self { columns, places, form }
    }

    fn delimited(line: &str) -> Option<Self> {
        let delimiter = layout::delimiter_in(line)?;
        let headings = if delimiter == " " && line.trim().contains("  ") {
            // No row fits these until their dashes have come.
            Self::new(line.split_whitespace(), Form::Fixed(Vec::new()))
        } else {
            let reader = csv_core::ReaderBuilder::new().delimiter(delimiter.as_bytes()[0]).build();
            Self::new(line.split(delimiter), Form::Delimited(delimiter.into(), reader.into()))
        };
        // Prose has spaces and commas too.
        let least = if delimiter == "|" { 1 } else { headings.columns.len().clamp(2, 3) };
        (headings.columns.iter().flatten().count() >= least).then_some(headings)
    }

    /// The line without quotes if it had any, its cells, and whether they fit the headings.
    fn cut(&mut self, line: &str) -> (Option<String>, Spans, bool) {
        let width = self.columns.len();
        let mut cells = Vec::with_capacity(width + 1);
        match &mut self.form {
            Form::Fixed(rule) => match layout::under(line, rule, &self.columns) {
                Some(cells) => (None, cells, true),
                None => (None, cells, false),
            },
            Form::Delimited(delimiter, reader) => {
                let may_be_quoted = delimiter.len() == 1 && line.contains('"');
                let unquoted = may_be_quoted.then(|| layout::unquote(reader, line)).flatten();
                if let Some((text, cells)) = unquoted.filter(|(_, cells)| cells.len() == width) {
                    return (Some(text), cells, true);
                }
                layout::split(line, delimiter, &mut cells);
                if cells.len() > width {
                    cells = layout::rejoin(line, &cells, &self.columns, delimiter).unwrap_or(cells);
                }
                let fits = cells.len() == width;
                (None, cells, fits)
            }
        }
    }

    /// Whether a line is a title, a footer or a remark. A row that was damaged is not.
    fn is_remark(&self, text: &str, cells: &Spans, fits: bool) -> bool {
        let is_figure = |cell: &str| cell.trim_start().starts_with(|c: char| c.is_ascii_digit());
        let filled = || cells.iter().map(|at| &text[at.clone()]).filter(|c| !c.trim().is_empty());
        let lacks_id = self.places[Column::JobId as usize]
            .is_some_and(|at| cells.get(at).is_none_or(|id| !is_figure(&text[id.clone()])));
        if text.starts_with("sacct: ") || is_count(text) || (lacks_id && is_total(text)) {
            return true;
        }
        match &self.form {
            Form::Fixed(rule) if !fits => {
                let id = self.places[Column::JobId as usize].and_then(|at| rule.get(at));
                !is_figure(id.and_then(|at| text.get(at.start..)).unwrap_or(text))
            }
            Form::Delimited(..) if fits => filled().nth(1).is_none() && !filled().any(is_figure),
            _ => !filled().any(is_figure),
        }
    }
}

impl Table {
    pub fn new(wanted: &'static [Column]) -> Self {
        Self { wanted, headings: None, number: 0, previous: String::new(), unfinished: None }
    }

    pub fn has_headings(&self) -> bool {
        self.headings.is_some()
    }

    /// Takes what follows for other text, until there are headings again.
    pub fn close(&mut self) {
        self.headings = None;
    }

    /// Fails if the text has ended within a row.
    pub fn finish(&self) -> Result<()> {
        self.unfinished.as_ref().map_or(Ok(()), |(number, text)| misfit(*number, text))
    }

    /// Reads the next line, which has no line end.
    pub fn read<'a>(&'a mut self, line: &'a str) -> Result<Line<'a>> {
        self.number += 1;
        if let Some((number, mut text)) = self.unfinished.take() {
            text.extend(["\n", line]);
            return self.row(number, text.into());
        }
        // Files that were joined have a byte order mark at the start of each.
        let line = line.trim_start_matches('\u{feff}');
        if self.take_headings(line)? || !line.contains(char::is_alphanumeric) {
            return Ok(Line::Frame);
        }
        self.row(self.number, line.into())
    }

    fn take_headings(&mut self, line: &str) -> Result<bool> {
        if line.contains(|c: char| c.is_ascii_digit()) {
            return Ok(false);
        }
        let found = match layout::rule(line) {
            Some(rule) => Some(rule)
                .filter(|rule| rule.len() == self.previous.split_whitespace().count())
                .map(|rule| Headings::new(self.previous.split_whitespace(), Form::Fixed(rule))),
            None => Headings::delimited(line),
        };
        let is_wanted = |h: &Headings| self.wanted.iter().any(|c| h.places[*c as usize].is_some());
        let Some(mut headings) = found.filter(is_wanted) else { return Ok(false) };
        let before = take(&mut self.previous);
        let (text, cells, fits) = headings.cut(&before);
        let text = text.as_ref().unwrap_or(&before);
        let mut cells = headings.columns.iter().zip(cells);
        ensure!(
            !(fits && cells.all(|(column, at)| column.is_none_or(|c| c.admits(text[at].trim())))),
            "there are rows above the headings of line {}",
            self.number
        );
        (self.headings, self.previous) = (Some(headings), line.into());
        Ok(true)
    }

    fn row<'a>(&'a mut self, number: usize, line: Cow<'a, str>) -> Result<Line<'a>> {
        let Some(headings) = &mut self.headings else {
            self.previous = line.into();
            return Ok(Line::Other);
        };
        let (unquoted, cells, fits) = headings.cut(&line);
        let text = unquoted.map_or(line, Cow::Owned);
        let is_continued = number < self.number;
        if !is_continued && headings.is_remark(&text, &cells, fits) {
            self.previous = text.into();
            return Ok(Line::Other);
        }
        // A row that was cut off in its name must not swallow the next.
        let swallows = is_continued && {
            let last = text.rsplit('\n').next().unwrap_or_default();
            headings.cut(last).2
        };
        if fits && !swallows {
            return Ok(Line::Row(Row { number, text, cells, headings }));
        }
        let has_text =
            headings.columns.iter().take(cells.len()).flatten().any(|c| c.is_free_text());
        if swallows || !has_text || text.len() > MAX_ROW_BYTES {
            return misfit(number, &text);
        }
        self.unfinished = Some((number, text.into()));
        Ok(Line::Frame)
    }
}

fn words(line: &str) -> impl Iterator<Item = &str> {
    line.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty())
}

fn is_among(word: &str, known: &[&str]) -> bool {
    known.iter().any(|known| word.eq_ignore_ascii_case(known))
}

/// A spreadsheet's line of sums.
fn is_total(line: &str) -> bool {
    words(line).next().is_some_and(|word| is_among(word, &["total", "totals", "grand", "sum"]))
}

/// A footer such as `(1,200 rows)`.
fn is_count(line: &str) -> bool {
    let Some((count, rest)) = line.trim_start_matches([' ', '(']).split_once(' ') else {
        return false;
    };
    let nouns = ["row", "rows", "job", "jobs", "record", "records", "line", "lines"];
    words(rest).next().is_some_and(|word| is_among(word, &nouns))
        && number::is_whole(count)
        && !rest.contains(|c: char| c.is_ascii_digit())
}

fn misfit<T>(number: usize, text: &str) -> Result<T> {
    let start: String = text.trim().chars().take(60).collect();
    bail!("line {number} does not fit sacct's headings: {start:?}")
}
