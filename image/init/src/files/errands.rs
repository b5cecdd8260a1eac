//! What init does at the file server's request.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use teesched_protocol::ioctl::{self, ERRAND_BYTES, Errand};

use super::transfer::{Mapping, Transfer, mappings, waiting_in};
use super::{ask_server, flush};

const PAUSE_AFTER_FAULT: Duration = Duration::from_secs(1);

pub fn serve(root: &'static File) {
    loop {
        let mut message = [0_u8; ERRAND_BYTES];
        // SAFETY: the request fills in at most that many bytes.
        if unsafe { libc::ioctl(root.as_raw_fd(), ioctl::ERRAND.into(), message.as_mut_ptr()) } < 0
        {
            thread::sleep(PAUSE_AFTER_FAULT);
            continue;
        }
        let run = move || {
            if let Ok((id, errand)) = teesched_protocol::receive::<(u32, Errand)>(&message[..]) {
                let _ = ask_server(root, ioctl::DONE, (u64::from(id) << 32) | carry_out(errand));
            }
        };
        if thread::Builder::new().spawn(run).is_err() {
            run();
        }
    }
}

fn carry_out(errand: Errand) -> u64 {
    match errand {
        Errand::Flush => flush(),
        Errand::Refresh { path, inode } => {
            if !reopen(path.as_ref(), inode) {
                // It has lost that name.
                mappings_of(inode).find(|mapping| reopen(mapping, inode));
            }
        }
        Errand::WriteLength(thread) => return Transfer::of(thread).map_or(0, |call| call.length()),
        Errand::Mode(thread) => return mode_asked_by(thread).unwrap_or(0) & 0o777,
        Errand::ReadIntoMapping { thread, offset, length } => {
            let done = Transfer::of(thread).and_then(|call| call.fill_mapping(offset, length));
            return done.is_some().into();
        }
    }
    0
}

fn mode_asked_by(thread: u32) -> Option<u64> {
    let (number, arguments) = waiting_in(thread)?;
    match number {
        libc::SYS_creat | libc::SYS_mkdir | libc::SYS_mknod => Some(arguments[1]),
        libc::SYS_open | libc::SYS_mkdirat | libc::SYS_mknodat => Some(arguments[2]),
        libc::SYS_openat => Some(arguments[3]),
        _ => None,
    }
}

/// FUSE drops a file's pages at each open.
fn reopen(path: &Path, inode: u64) -> bool {
    fs::metadata(path).is_ok_and(|file| file.ino() == inode && file.is_file())
        && File::open(path).is_ok()
}

/// Links to the files with this inode number that any process has mapped.
fn mappings_of(inode: u64) -> impl Iterator<Item = PathBuf> {
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    processes.flat_map(move |process| {
        let own = mappings(&process.path()).into_iter().filter(move |one| one.inode == inode);
        own.map(move |Mapping { range, .. }| {
            process.path().join(format!("map_files/{:x}-{:x}", range.start, range.end))
        })
    })
}
