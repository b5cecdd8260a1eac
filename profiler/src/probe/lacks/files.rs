//! The files that an enclave cannot open: most devices, the list of processes, and shared memory.

use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use teesched_common::profile::Facility;

use super::Use;
use super::tracee::{Tracee, base_name};

const SHM: &str = "/dev/shm";

pub struct Files {
    /// The working directory and `TMPDIR`, whose files are ordinary wherever they are.
    own: Vec<PathBuf>,
}

impl Files {
    pub fn new() -> Self {
        let own = [Some(".".into()), std::env::var_os("TMPDIR")].into_iter().flatten();
        let own = own.flat_map(std::fs::canonicalize);
        Self { own: own.filter(|folder| folder.starts_with(SHM)).collect() }
    }

    /// What it took to open `fd` with these flags.
    pub fn opened(&self, tracee: Tracee, fd: u64, flags: i32) -> io::Result<Option<Use>> {
        if flags & libc::O_PATH != 0 {
            return Ok(None);
        }
        let file = tracee.file(fd)?;
        let kind = file.file_type();
        if kind.is_block_device() || (kind.is_char_device() && !enclave_has(file.rdev())) {
            return Ok(Some(Use::of(Facility::Device, base_name(&tracee.name_of_file(fd)?))));
        }
        if kind.is_dir() && tracee.name_of_file(fd)? == Path::new("/proc") {
            return Ok(Some(Facility::ProcessList.into()));
        }
        let writes = flags & (libc::O_ACCMODE | libc::O_CREAT) != libc::O_RDONLY;
        let is_shared = writes && self.is_shared_memory(&tracee.name_of_file(fd)?);
        Ok(is_shared.then(|| Use::of(Facility::SharedMemory, SHM)))
    }

    fn is_shared_memory(&self, path: &Path) -> bool {
        let Ok(name) = path.strip_prefix(SHM) else { return false };
        // The C library's semaphores are no ordinary files even where `TMPDIR` is /dev/shm itself.
        name.to_string_lossy().starts_with("sem.")
            || !self.own.iter().any(|folder| path.starts_with(folder))
    }
}

/// Null, zero, full, random, urandom and terminals, by the numbers in Linux's `devices.txt`.
fn enclave_has(device: u64) -> bool {
    matches!(
        (libc::major(device), libc::minor(device)),
        (1, 3 | 5 | 7 | 8 | 9) | (4 | 136..=143, _) | (5, 0..=2)
    )
}
