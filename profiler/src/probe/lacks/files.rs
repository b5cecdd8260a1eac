//! The files that an enclave lacks: the list of processes, and shared memory.

use std::io;
use std::path::Path;

use teesched_common::enclave;
use teesched_common::profile::Facility;

use super::Use;
use crate::repeat::{Shadow, Tracee};

/// What it took to open `fd` with these flags.
pub fn opened(tracee: Tracee, fd: u64, flags: i32) -> io::Result<Option<Use>> {
    if flags & libc::O_PATH != 0 {
        return Ok(None);
    }
    let lists_processes = tracee.name_of_file(fd)? == Path::new("/proc");
    Ok(lists_processes.then_some((Facility::ProcessList, None)))
}

/// What it takes to map `fd` shared, for writing.
pub fn mapped(tracee: Tracee, fd: u64, shadow: &Shadow) -> io::Result<Option<Use>> {
    let is_memory = enclave::is_shared_memory(&shadow.known_as(&tracee.name_of_file(fd)?));
    Ok(is_memory.then_some((Facility::SharedMemory, Some("/dev/shm"))))
}
