//! From the bytes that sacct wrote to a survey. They come in pieces, and are not kept.

use anyhow::{Result, ensure};
use encoding_rs::{Decoder, UTF_8};
use teesched_common::site::Site;
use teesched_predictor::model::Model;
use teesched_sacct::{Column, Line, Table};

use crate::history::{History, Selection};
use crate::totals::Survey;

const MAX_LINE_BYTES: usize = 4 << 20;
/// A line with any of these is a table's headings.
const HEADINGS: [Column; 5] =
    [Column::JobId, Column::JobIdRaw, Column::Elapsed, Column::ElapsedRaw, Column::AllocCpus];

pub struct Reader {
    site: Site,
    decoder: Decoder,
    /// The start of a line whose end has not come.
    rest: String,
    table: Table,
    history: History,
}

impl Reader {
    /// `site` has only the platforms that the cluster really has, if any.
    pub fn new(site: Site, selection: Selection) -> Self {
        Self {
            history: History::new(&site, selection),
            site,
            decoder: UTF_8.new_decoder(),
            rest: String::new(),
            table: Table::new(&HEADINGS),
        }
    }

    pub fn read(&mut self, bytes: &[u8]) -> Result<()> {
        let mut text = std::mem::take(&mut self.rest);
        text.reserve(self.decoder.max_utf8_buffer_length(bytes.len()).unwrap_or_default());
        let _ = self.decoder.decode_to_string(bytes, &mut text, false);
        ensure!(!text.contains('\0'), "it is not text, and may be compressed or a workbook");
        // A carriage return at the very end may be half of a line's end.
        let whole = text.trim_end_matches('\r').rfind(['\n', '\r']).map_or(0, |end| end + 1);
        self.read_lines(&text[..whole])?;
        self.rest = text.split_off(whole);
        ensure!(self.rest.len() < MAX_LINE_BYTES, "it has no lines");
        Ok(())
    }

    fn read_lines(&mut self, text: &str) -> Result<()> {
        for line in text.lines().flat_map(|line| line.trim_end_matches('\r').split('\r')) {
            match self.table.read(line)? {
                Line::Row(row) => self.history.add(&row)?,
                Line::Other => self.history.seen.flaws.line(line),
                Line::Frame => {}
            }
        }
        Ok(())
    }

    pub fn finish(mut self, model: &Model) -> Result<Survey> {
        let rest = std::mem::take(&mut self.rest);
        self.read_lines(&rest)?;
        self.table.finish()?;
        ensure!(self.table.has_headings(), "it has no line of headings, such as JobID|Elapsed");
        Survey::of(self.history.close()?, &self.site, model)
    }
}
