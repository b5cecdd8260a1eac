//! What could not be read: how much, and the first of each kind.

use anyhow::{Error, Result};
use serde::Serialize;

const LINE_CHARS: usize = 60;
const ERROR_CHARS: usize = 200;

#[derive(Debug, Default, Serialize)]
pub struct Flaws {
    other_lines: u64,
    first_other_line: Option<String>,
    sacct_errors: u64,
    first_sacct_error: Option<String>,
    /// Each counts as not recorded.
    unreadable_cells: u64,
    first_unreadable_cell: Option<String>,
    /// Each leaves a run out.
    pub unreadable_rows: u64,
    pub first_unreadable_row: Option<String>,
}

fn start(text: &str, chars: usize) -> String {
    text.trim().chars().take(chars).collect()
}

impl Flaws {
    /// A line that is no row.
    pub fn line(&mut self, line: &str) {
        if line.contains("sacct: error") || line.contains("sacct: fatal") {
            self.sacct_errors += 1;
            self.first_sacct_error.get_or_insert_with(|| start(line, ERROR_CHARS));
        } else {
            self.other_lines += 1;
            self.first_other_line.get_or_insert_with(|| start(line, LINE_CHARS));
        }
    }

    pub fn row(&mut self, error: &Error) {
        self.unreadable_rows += 1;
        self.first_unreadable_row.get_or_insert_with(|| start(&format!("{error:#}"), ERROR_CHARS));
    }

    /// `None` if the cell was unreadable.
    pub fn cell<T>(&mut self, read: Result<T>) -> Option<T> {
        let count = |error: Error| {
            self.unreadable_cells += 1;
            let first = &mut self.first_unreadable_cell;
            first.get_or_insert_with(|| start(&format!("{error:#}"), ERROR_CHARS));
        };
        read.map_err(count).ok()
    }
}
