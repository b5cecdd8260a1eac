//! `--keep`: making `/output` a data set, whose key only the broker learns.

use std::sync::Mutex;

use teesched_bundle::data::Part;
use teesched_bundle::disk::Disk;
use teesched_bundle::job::Status;
use teesched_bundle::manifest::Manifest;
use teesched_protocol::sealed::FromGuest;

use crate::broker::{self, Signer};
use crate::host::{GONE, Host};
use crate::outputs::{self, Inputs};
use crate::scratch;

const UNANSWERED: &str = "the broker did not answer when the output was committed; start it, and \
    submit the task again";
const UNSEALABLE: &str = "the output could not be kept";

pub fn tell_standing(host: &Host, disk: &Disk) -> Result<(), &'static str> {
    host.tell(&FromGuest::Kept { blocks: disk.blocks, hash: disk.hash.0 }).or(Err(GONE))
}

/// Unless this run's output then stands, `status` is that of a failure.
pub fn output(
    host: &Host,
    manifest: &Manifest,
    signer: &Signer,
    inputs: &Inputs,
    status: &mut Status,
) -> Result<(), &'static str> {
    let items = outputs::list_kept(inputs, status);
    scratch::check()?;
    let items = items.or(Err(UNSEALABLE))?;
    // The host chooses when the signal comes, and so how much of the work a trap leaves undone.
    if status.signal.is_some() {
        status.losses.push("nothing was kept, since the script got a signal; raise --time".into());
    }
    if status.final_code() != 0 {
        return Ok(());
    }
    let shared = Mutex::new(host);
    let part = Part::make(&items, true, |at, bytes| {
        let host = shared.lock().or(Err(std::io::ErrorKind::Other))?;
        host.tell(&FromGuest::Keep { at, bytes: bytes.to_vec().into() })
    });
    scratch::check()?;
    let part = part.or(Err(UNSEALABLE))?;
    // A commit is for ever, so the disk must be safe first.
    host.end_notices().or(Err(GONE))?;
    let Disk { blocks, hash } = part.disk;
    host.ask(&FromGuest::Store { blocks, hash: hash.0 }).or(Err(GONE))?;
    // The host may be holding the call back. With a result, it could read this run and then choose.
    match broker::commit(host, manifest, signer, part).or(Err(UNANSWERED))? {
        Ok(disk) => {
            tell_standing(host, &disk)?;
            let loss = "another run of this task ended first, and its output stands";
            status.losses.extend((disk != part.disk).then(|| loss.into()));
        }
        Err(why) => status.losses.push(format!("the output was not kept: {why}")),
    }
    Ok(())
}
