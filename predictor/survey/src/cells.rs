//! What several parts of a survey read from a row.

use anyhow::Result;
use jiff::civil::DateTime;
use teesched_sacct::{Column as C, Row, value};

/// The first of `columns` that has a figure.
pub fn first(row: &Row, columns: &[C], parse: fn(&str) -> Result<f64>) -> Result<Option<f64>> {
    columns.iter().find_map(|column| row.read(*column, parse).transpose()).transpose()
}

/// A cluster that gathers no usage prints zeros, so a zero is taken as not recorded.
pub fn recorded(figure: Option<f64>) -> Option<f32> {
    figure.filter(|figure| *figure > 0.0).map(|figure| figure as f32)
}

/// By the local clock, which is `offset_s` ahead of UTC.
pub fn moment(row: &Row, column: C, offset_s: i64) -> Result<Option<DateTime>> {
    Ok(row.read(column, |text| value::moment(text, offset_s))?.flatten())
}

/// A state may be cut short, or go on with `by 0`.
pub fn has_state(row: &Row, states: &[&str]) -> bool {
    let word = row.get(C::State).and_then(|state| state.split([' ', '+']).next());
    let begins = |state: &str, word: &str| {
        state.get(..word.len()).is_some_and(|start| start.eq_ignore_ascii_case(word))
    };
    word.is_some_and(|word| word.len() > 2 && states.iter().any(|state| begins(state, word)))
}
