//! Cutting a line into the cells that its table's headings call for.

use std::ops::Range;

use crate::Column;

/// How many ways to cut one row are tried.
const PATIENCE: usize = 20_000;
/// How far a name that is not ASCII may move the cells after it, in bytes.
const MAX_SHIFT: isize = 12;

/// Where in a line each cell is.
pub(crate) type Spans = Vec<Range<usize>>;
/// A table's columns in order. `None` is one that teesched does not know.
pub(crate) type Columns = [Option<Column>];

/// What stands between the first two headings. Quotes and padding are no part of it.
pub(crate) fn delimiter_in(headings: &str) -> Option<&str> {
    let words = headings.trim_start_matches(|c: char| !c.is_alphabetic());
    let is_in_word = |c: char| c.is_alphabetic() || c == '_' || c == ' ';
    let Some(start) = words.find(|c| !is_in_word(c)) else {
        return words.contains(' ').then_some(" ");
    };
    // A shell passes `--delimiter='\t'` on as a backslash and a letter.
    if words[start..].starts_with(r"\t") {
        return Some(r"\t");
    }
    let between = words[start..].split(char::is_alphabetic).next()?;
    Some(between.trim_matches([' ', '"'])).filter(|delimiter| !delimiter.is_empty())
}

pub(crate) fn split(line: &str, delimiter: &str, spans: &mut Spans) {
    spans.clear();
    let mut start = 0;
    let mut cut = |at: usize| {
        spans.push(start..at);
        start = at + delimiter.len();
    };
    match delimiter.as_bytes() {
        [one] => line.bytes().enumerate().filter(|(_, b)| b == one).for_each(|(at, _)| cut(at)),
        _ => line.match_indices(delimiter).for_each(|(at, _)| cut(at)),
    }
    cut(line.len());
}

/// The cells of a spreadsheet's line without their quotes, and where each is among them.
pub(crate) fn unquote(reader: &mut csv_core::Reader, line: &str) -> Option<(String, Spans)> {
    let (mut text, mut ends) = (vec![0; line.len() + 1], vec![0; line.len() + 1]);
    reader.reset();
    let (_, _, length, cells) = reader.read_record(line.as_bytes(), &mut text, &mut ends);
    // The last cell ends with the input.
    text.truncate(length);
    ends.truncate(cells);
    ends.push(length);
    let starts = [0].into_iter().chain(ends.iter().copied());
    let spans = starts.zip(&ends).map(|(start, &end)| start..end).collect();
    Some((String::from_utf8(text).ok()?, spans))
}

/// Joins the pieces of a row that has too many, because a name or a list holds the delimiter.
/// `None` unless every way that makes sense gives the same figures.
pub(crate) fn rejoin(
    line: &str,
    pieces: &[Range<usize>],
    columns: &Columns,
    delimiter: &str,
) -> Option<Spans> {
    let mut search = Search { line, columns, delimiter, patience: PATIENCE, found: Vec::new() };
    search.extend(&mut Vec::new(), pieces);
    let Search { patience, found, .. } = search;
    let read = |at: &usize| columns[*at].is_some_and(|column| !column.is_free_text());
    let agrees = |way: &Spans| {
        (0..way.len()).filter(read).all(|at| line[way[at].clone()] == line[found[0][at].clone()])
    };
    if patience == 0 || !found.iter().all(agrees) {
        return None;
    }
    let name = columns.iter().position(|column| *column == Some(Column::JobName));
    found.into_iter().max_by_key(|way| name.map(|at| way[at].len()))
}

struct Search<'a> {
    line: &'a str,
    columns: &'a Columns,
    delimiter: &'a str,
    patience: usize,
    found: Vec<Spans>,
}

impl Search<'_> {
    fn extend(&mut self, cells: &mut Spans, pieces: &[Range<usize>]) {
        let Some(&column) = self.columns.get(cells.len()) else {
            self.found.extend(pieces.is_empty().then(|| cells.clone()));
            return;
        };
        let spare = pieces.len() - (self.columns.len() - cells.len());
        let most = if column.is_some_and(|c| c.may_hold(self.delimiter)) { spare } else { 0 };
        for last in 0..=most {
            let Some(left) = self.patience.checked_sub(1) else { return };
            self.patience = left;
            let cell = pieces[0].start..pieces[last].end;
            if column.is_none_or(|column| column.admits(self.line[cell.clone()].trim())) {
                cells.push(cell);
                self.extend(cells, &pieces[last + 1..]);
                cells.pop();
            }
        }
    }
}

/// Where the runs of dashes are, if the line has nothing else.
pub(crate) fn rule(line: &str) -> Option<Spans> {
    let start = |dashes: &str| dashes.as_ptr().addr() - line.as_ptr().addr();
    let is_rule = line.bytes().all(|byte| byte == b'-' || byte == b' ') && line.contains("---");
    is_rule.then(|| line.split_whitespace().map(|run| start(run)..start(run) + run.len()).collect())
}

/// The cells under a rule's dashes. sacct pads a name by its bytes, which saving may change.
pub(crate) fn under(line: &str, rule: &[Range<usize>], columns: &Columns) -> Option<Spans> {
    let foreign = line.find(|c: char| !c.is_ascii());
    let shifted = |shift: isize| {
        let place = |at: usize| {
            let is_moved = foreign.is_some_and(|first| at > first);
            at.saturating_add_signed(if is_moved { shift } else { 0 }).min(line.len())
        };
        let cell = |(dashes, column): (&Range<usize>, &Option<Column>)| {
            let span = place(dashes.start)..place(dashes.end);
            let text = line.get(span.clone())?.trim();
            let ends = line.as_bytes().get(span.end).is_none_or(|byte| *byte == b' ');
            let is_admitted = |column: Column| text.ends_with('+') || column.admits(text);
            (ends && (foreign.is_none() || column.is_none_or(is_admitted))).then_some(span)
        };
        rule.iter().zip(columns).map(cell).collect::<Option<Spans>>()
    };
    let most = if foreign.is_some() { MAX_SHIFT } else { 0 };
    (0..=most).flat_map(|shift| [shift, -shift]).find_map(shifted).filter(|cells| !cells.is_empty())
}
