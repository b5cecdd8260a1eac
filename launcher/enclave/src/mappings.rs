//! A process's writable shared mappings, which Gramine can neither flush nor, without a file, share.

use std::ops::Range;
use std::os::fd::RawFd;

use memmap2::{MmapOptions, MmapRaw};
use nix::errno::Errno;

/// By their addresses in the enclave. The twin maps a file too, in order to flush it.
#[derive(Default)]
pub struct Mappings(Vec<(Range<u64>, Option<MmapRaw>)>);

impl Mappings {
    pub fn add(&mut self, addresses: Range<u64>, file: Option<(RawFd, u64)>) -> nix::Result<()> {
        let length = (addresses.end - addresses.start) as usize;
        let map = |(file, offset)| MmapOptions::new().offset(offset).len(length).map_raw(file);
        let own = file.map(map).transpose().map_err(|_| Errno::ENOMEM)?;
        self.0.push((addresses, own));
        Ok(())
    }

    /// Returns how many are left.
    pub fn remove(&mut self, gone: &Range<u64>) -> usize {
        self.0.retain(|(addresses, _)| addresses.start < gone.start || addresses.end > gone.end);
        self.0.len()
    }

    pub fn flush(&self, wanted: &Range<u64>) -> nix::Result<()> {
        let touched = self.0.iter().filter(|(a, _)| a.start < wanted.end && wanted.start < a.end);
        let flushed = touched.filter_map(|(_, own)| own.as_ref()).try_for_each(MmapRaw::flush);
        flushed.map_err(|error| Errno::try_from(error).unwrap_or(Errno::EIO))
    }

    pub fn shares_memory(&self) -> bool {
        self.0.iter().any(|(_, own)| own.is_none())
    }
}
