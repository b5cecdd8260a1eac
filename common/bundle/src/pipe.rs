//! A stream between two threads, so that one can run the cipher while the other hashes and does I/O.

use std::io::{self, BufRead, Read, Write};
use std::sync::mpsc::{self, Receiver, SyncSender};

/// How many writes may wait to be read.
const DEPTH: usize = 16;

pub struct Writer(SyncSender<Vec<u8>>);

/// It ends when the writer is dropped.
pub struct Reader {
    parts: Receiver<Vec<u8>>,
    part: Vec<u8>,
    taken: usize,
}

pub fn new() -> (Writer, Reader) {
    let (sender, parts) = mpsc::sync_channel(DEPTH);
    (Writer(sender), Reader { parts, part: Vec::new(), taken: 0 })
}

/// As `io::copy`, but in the reader's own parts.
pub fn copy(mut from: impl BufRead, mut to: impl Write) -> io::Result<()> {
    while let part @ [_, ..] = from.fill_buf()? {
        let count = part.len();
        to.write_all(part)?;
        from.consume(count);
    }
    to.flush()
}

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if !bytes.is_empty() {
            self.0.send(bytes.into()).or(Err(io::ErrorKind::BrokenPipe))?;
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl BufRead for Reader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.taken == self.part.len() {
            (self.part, self.taken) = (self.parts.recv().unwrap_or_default(), 0);
        }
        Ok(&self.part[self.taken..])
    }

    fn consume(&mut self, count: usize) {
        self.taken += count;
    }
}

impl Read for Reader {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?.read(bytes).inspect(|&count| self.consume(count))
    }
}
