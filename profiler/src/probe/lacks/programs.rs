//! The programs that cannot run in an enclave.

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;

use teesched_common::profile::Facility;
use teesched_common::slurm;

use crate::repeat::Tracee;
use crate::traffic;

/// What the program that `tracee` has just become needs. `asked` is the file that it asked to run.
pub fn needs(tracee: Tracee, asked: Option<&Metadata>) -> io::Result<Option<Facility>> {
    if let Some(facility) = tracee.program().as_deref().and_then(by_name) {
        return Ok(Some(facility));
    }
    match tracee.binary() {
        Ok((name, file)) => Ok(by_name(&name).or(sets_ids(&file).then_some(Facility::Setuid))),
        // A program that its user may not read, as is usual for sudo, is closed to its tracer.
        Err(_) if asked.is_some_and(sets_ids) => Ok(Some(Facility::Setuid)),
        Err(error) => Err(error),
    }
}

fn by_name(name: &str) -> Option<Facility> {
    if slurm::COMMANDS.split_whitespace().any(|command| command == name) {
        return Some(Facility::Slurm);
    }
    traffic::starts_ranks(name).then_some(Facility::Mpi)
}

fn sets_ids(file: &Metadata) -> bool {
    let setgid = libc::S_ISGID | libc::S_IXGRP;
    file.mode() & libc::S_ISUID != 0 || file.mode() & setgid == setgid
}
