//! The read or write in which a thread of the job is waiting for the file server.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use teesched_common::procfs;

use super::locks::callers_file;

/// The kernel's `MAX_RW_COUNT`.
const LONGEST: u64 = 0x7fff_f000;
/// Shared mappings of these are the guest's own memory.
const IN_MEMORY: [&str; 3] = ["/dev/", "/memfd:", "/SYSV"];

pub struct Transfer {
    thread: u32,
    fd: i32,
    /// None if it starts at the file's position.
    offset: Option<u64>,
    buffers: Vec<Range<u64>>,
}

impl Transfer {
    pub fn of(thread: u32) -> Option<Self> {
        let folder = folder(thread);
        let (number, [fd, address, count, offset]) = waiting_in(thread)?;
        let (has_vectors, has_offset) = match number {
            libc::SYS_read | libc::SYS_write => (false, false),
            libc::SYS_pread64 | libc::SYS_pwrite64 => (false, true),
            libc::SYS_readv | libc::SYS_writev => (true, false),
            libc::SYS_preadv | libc::SYS_pwritev | libc::SYS_preadv2 | libc::SYS_pwritev2 => {
                (true, true)
            }
            _ => return None,
        };
        let buffer = |start: u64, length| Some(start..start.checked_add(length)?);
        let buffers = if has_vectors {
            let mut vectors = vec![0; count.min(libc::UIO_MAXIOV as u64) as usize * 16];
            File::open(folder.join("mem")).ok()?.read_exact_at(&mut vectors, address).ok()?;
            let read = |vector: &[u8]| {
                let [start, length] = [vector.first_chunk()?, vector.last_chunk()?];
                buffer(u64::from_ne_bytes(*start), u64::from_ne_bytes(*length))
            };
            vectors.chunks(16).map(read).collect::<Option<_>>()?
        } else {
            vec![buffer(address, count)?]
        };
        let offset = Some(offset).filter(|offset| has_offset && *offset != u64::MAX);
        Some(Self { thread, fd: fd as i32, offset, buffers })
    }

    pub fn length(&self) -> u64 {
        self.buffers.iter().map(|buffer| buffer.end - buffer.start).sum::<u64>().min(LONGEST)
    }

    /// Carries out a part of a read. Gives None if no buffer is in a shared mapping of a file.
    pub fn fill_mapping(&self, offset: u64, length: u32) -> Option<()> {
        let folder = folder(self.thread);
        let mut shared = mappings(&folder);
        shared.retain(|mapping| mapping.is_shared_file);
        let is_shared = |buffer: &Range<u64>| {
            shared
                .iter()
                .any(|Mapping { range, .. }| range.start < buffer.end && buffer.start < range.end)
        };
        self.buffers.iter().find(|buffer| is_shared(buffer))?;
        // Asking the file for its position would wait for this very read.
        let position = || {
            let info = procfs::read(folder.join(format!("fdinfo/{}", self.fd)))?;
            procfs::field(&info, "pos")?.parse().ok()
        };
        let mut start = self.offset.or_else(position)?;
        let (file, mut bytes) =
            (File::from(callers_file(self.thread, self.fd).ok()?), vec![0; length as usize]);
        let wanted = offset..offset + file.read_at(&mut bytes, offset).ok()? as u64;
        let memory = File::options().read(true).write(true).open(folder.join("mem")).ok()?;
        for buffer in &self.buffers {
            let end = start + (buffer.end - buffer.start);
            let (from, to) = (start.max(wanted.start), end.min(wanted.end));
            if from < to && is_shared(buffer) {
                let part = &bytes[(from - offset) as usize..(to - offset) as usize];
                put(&memory, buffer.start + (from - start), part);
            }
            start = end;
        }
        Some(())
    }
}

/// The number and the first arguments of a thread's system call.
pub fn waiting_in(thread: u32) -> Option<(i64, [u64; 4])> {
    // The thread is about to sleep, if it does not yet.
    let call = (0..1000).find_map(|_| {
        let call = procfs::read(folder(thread).join("syscall")).unwrap_or_default();
        Some(call).filter(|call| !call.starts_with("running")).or_else(|| {
            thread::sleep(Duration::from_millis(1));
            None
        })
    })?;
    let mut words = call.split_whitespace();
    let number = words.next()?.parse().ok()?;
    let mut argument = || hex(words.next()?.strip_prefix("0x")?);
    Some((number, [argument()?, argument()?, argument()?, argument()?]))
}

/// A page can be dropped under this write too, so it is read back.
fn put(memory: &File, address: u64, bytes: &[u8]) {
    let mut found = vec![0; bytes.len()];
    for _ in 0..3 {
        let _ = memory.write_all_at(bytes, address);
        if memory.read_exact_at(&mut found, address).is_ok() && found == bytes {
            return;
        }
    }
}

pub struct Mapping {
    pub range: Range<u64>,
    pub inode: u64,
    is_shared_file: bool,
}

/// Those of the process or thread with this directory in /proc.
pub fn mappings(folder: &Path) -> Vec<Mapping> {
    let parse = |line: &str| {
        let words: Vec<_> = line.split_whitespace().collect();
        let [range, access, _, _, inode, path, ..] = words[..] else { return None };
        let (start, end) = range.split_once('-')?;
        let is_file = !IN_MEMORY.iter().any(|start| path.starts_with(start));
        Some(Mapping {
            range: hex(start)?..hex(end)?,
            inode: inode.parse().ok()?,
            is_shared_file: access.ends_with('s') && is_file,
        })
    };
    procfs::read(folder.join("maps")).unwrap_or_default().lines().filter_map(parse).collect()
}

fn folder(thread: u32) -> PathBuf {
    format!("/proc/{thread}").into()
}

fn hex(digits: &str) -> Option<u64> {
    u64::from_str_radix(digits, 16).ok()
}
