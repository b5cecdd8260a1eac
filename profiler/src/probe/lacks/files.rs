//! The files that an enclave lacks: most devices, the list of processes, and shared memory.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use teesched_common::enclave;
use teesched_common::profile::Facility;

use super::Use;
use super::tracee::{Tracee, base_name};

/// What it took to open `fd` with these flags.
pub fn opened(tracee: Tracee, fd: u64, flags: i32) -> io::Result<Option<Use>> {
    if flags & libc::O_PATH != 0 {
        return Ok(None);
    }
    let file = tracee.file(fd)?;
    if enclave::lacks_device(file.mode(), file.rdev()) {
        return Ok(Some(Use::of(Facility::Device, base_name(&tracee.name_of_file(fd)?))));
    }
    let lists_processes = file.is_dir() && tracee.name_of_file(fd)? == Path::new("/proc");
    Ok(lists_processes.then(|| Facility::ProcessList.into()))
}

/// What it takes to map `fd` shared, for writing.
pub fn mapped(tracee: Tracee, fd: u64) -> io::Result<Option<Use>> {
    let is_memory = enclave::is_shared_memory(&tracee.name_of_file(fd)?);
    Ok(is_memory.then(|| Use::of(Facility::SharedMemory, "/dev/shm")))
}
