//! Sealing the result. A job that is stopped has only seconds, so drafts of growing size go first,
//! each a signed result by itself, and the launcher keeps the last that came.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::path::Path;

use anyhow::Result;
use teesched_bundle::archive::Item;
use teesched_bundle::envelope;
use teesched_bundle::job::{SignedResult, Status};
use teesched_bundle::manifest::Manifest;
use teesched_protocol::sealed::FromGuest;

use crate::broker::Signer;
use crate::host::{GONE, Host};
use crate::{SCRATCH, scratch};

const FIRST_DRAFT_BYTES: u64 = 1 << 20;
const GROWTH: u64 = 4;
/// What a draft has of a stream that is too large for it: its end.
const TAIL_BYTES: u64 = 256 << 10;
/// Opening a file takes about as long as sealing so many bytes.
const ITEM_BYTES: u64 = 4096;
/// A job that hides its status does not show by its result's size that it printed an error.
const HIDING_UNIT: u64 = 1 << 20;
pub const UNSEALABLE: &str = "the result could not be sealed";

pub struct Sealer<'a> {
    pub host: &'a Host,
    pub manifest: &'a Manifest,
    pub signer: &'a Signer,
}

fn weight(item: &Item) -> u64 {
    ITEM_BYTES + if item.metadata.is_file() { item.metadata.len() } else { 0 }
}

impl Sealer<'_> {
    /// For a job that was stopped, before its files are even listed: they may be very many.
    pub fn send_streams(&self, status: &Status) -> Result<(), &'static str> {
        let (mut status, ends, _) = draft(status, &streams()?, &[], 0).or(Err(UNSEALABLE))?;
        status.losses.push("time ran out before any file could come back; raise --time".into());
        self.send_draft(&status, ends.iter())
    }

    fn send_draft<'a>(
        &self,
        status: &Status,
        items: impl Iterator<Item = &'a Item>,
    ) -> Result<(), &'static str> {
        self.host.tell(&FromGuest::Draft(self.seal(status, items)?.into())).or(Err(GONE))
    }

    /// Returns the whole result's signature. Parents come first in `files`.
    pub fn send(&self, status: &Status, mut files: Vec<Item>) -> Result<Vec<u8>, &'static str> {
        let streams = streams()?;
        // The sort is stable, and no file is lighter than its directory.
        files.sort_by_key(weight);
        let total: u64 = streams.iter().chain(&files).map(weight).sum();
        // A job that ended by itself may yet meet its time limit, so it too sends one draft.
        let drafts =
            std::iter::successors(Some(FIRST_DRAFT_BYTES), |bytes| bytes.checked_mul(GROWTH));
        let mut has_sent = None;
        for bytes in drafts.take_while(|bytes| *bytes < total / 2) {
            let (status, ends, count) =
                draft(status, &streams, &files, bytes).or(Err(UNSEALABLE))?;
            let content = Some((count, ends.iter().map(weight).sum::<u64>()));
            if std::mem::replace(&mut has_sent, content) != content {
                self.send_draft(&status, ends.iter().chain(&files[..count]))?;
            }
            if !status.cut_short {
                break;
            }
        }
        let signature = self.seal(status, streams.iter().chain(&files))?;
        if status.final_code() != 0 && !self.manifest.hide_status {
            self.host.tell(&FromGuest::Unsuccessful).or(Err(GONE))?;
        }
        Ok(signature)
    }

    /// Sends one result, and returns its signature.
    pub fn seal<'a>(
        &self,
        status: &Status,
        items: impl Iterator<Item = &'a Item>,
    ) -> Result<Vec<u8>, &'static str> {
        let seal = || {
            let to = self.manifest.recipients()?;
            let unit = if self.manifest.hide_status { HIDING_UNIT } else { 1 };
            let items = items.cloned().map(Ok);
            let result = envelope::seal_padded(self.host.result(), &to, status, items, unit)?;
            let Signer { key, certificate, id } = self.signer;
            SignedResult::write(key, *certificate, *id, result)
        };
        let signature = seal();
        // Files are written back, and read again, while they are sealed.
        scratch::check()?;
        signature.or(Err(UNSEALABLE))
    }
}

/// Their paths are relative, and so in init's own root.
fn streams() -> Result<Vec<Item>, &'static str> {
    let stream = |name: &str| {
        let source = Path::new(SCRATCH.trim_start_matches('/')).join(name);
        Ok(Item { name: name.into(), metadata: source.metadata().or(Err(UNSEALABLE))?, source })
    };
    ["stderr", "stdout"].into_iter().map(stream).collect()
}

/// What fits in about `bytes`: the status that says so, the streams, and how many of the files.
fn draft(
    status: &Status,
    streams: &[Item],
    files: &[Item],
    mut bytes: u64,
) -> Result<(Status, Vec<Item>, usize)> {
    let (mut status, mut ends) = (status.clone(), Vec::new());
    let mut fits = |item: &Item| bytes.checked_sub(weight(item)).map(|left| bytes = left).is_some();
    for stream in streams {
        if stream.metadata.len() <= TAIL_BYTES || fits(stream) {
            ends.push(stream.clone());
            continue;
        }
        let (mut whole, source) = (File::open(&stream.source)?, stream.name.with_extension("end"));
        whole.seek(SeekFrom::End(-(TAIL_BYTES as i64)))?;
        io::copy(&mut whole, &mut File::create(&source)?)?;
        ends.push(Item { name: stream.name.clone(), metadata: source.metadata()?, source });
        let name = stream.name.display();
        status
            .losses
            .push(format!("time ran out, so only the end of {name} came back; raise --time"));
    }
    let count = files.iter().take_while(|file| fits(file)).count();
    if let Some(last) = files[count..].last() {
        let (left, name) = (files.len() - count, last.name.display());
        let loss = format!("time ran out before {left} files could come back, such as {name}");
        status.losses.push(format!("{loss}; raise --time"));
    }
    Ok((status, ends, count))
}
