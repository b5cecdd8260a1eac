//! What init does at the file server's request.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::thread;
use std::time::Duration;

use teesched_protocol::ioctl::{self, ERRAND_BYTES, Errand};

use super::{ask_server, flush};

/// The kernel's `MAX_RW_COUNT`.
const LONGEST_WRITE: u64 = 0x7fff_f000;

pub fn serve(root: &'static File) {
    loop {
        let mut message = [0_u8; ERRAND_BYTES];
        // SAFETY: the request fills in at most that many bytes.
        unsafe { libc::ioctl(root.as_raw_fd(), ioctl::ERRAND.into(), message.as_mut_ptr()) };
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
        // FUSE drops a file's pages at each open.
        Errand::Refresh(path) => {
            let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
            let _ = File::options().read(true).custom_flags(flags).open(path);
        }
        Errand::WriteLength(thread) => return write_length(thread).unwrap_or(0).min(LONGEST_WRITE),
    }
    0
}

fn write_length(thread: u32) -> Option<u64> {
    // The thread is about to sleep, if it does not yet.
    let call = (0..100).find_map(|_| {
        let call = fs::read_to_string(format!("/proc/{thread}/syscall")).unwrap_or_default();
        Some(call).filter(|call| !call.starts_with("running")).or_else(|| {
            thread::sleep(Duration::from_millis(1));
            None
        })
    })?;
    let words: Vec<_> = call.split_whitespace().collect();
    let argument = |at: usize| u64::from_str_radix(words.get(at + 1)?.strip_prefix("0x")?, 16).ok();
    match words.first()?.parse().ok()? {
        libc::SYS_write | libc::SYS_pwrite64 => argument(2),
        libc::SYS_writev | libc::SYS_pwritev | libc::SYS_pwritev2 => {
            let count = argument(2)?.min(libc::UIO_MAXIOV as u64) as usize;
            let mut vectors = vec![0; count * size_of::<libc::iovec>()];
            let memory = File::open(format!("/proc/{thread}/mem")).ok()?;
            memory.read_exact_at(&mut vectors, argument(1)?).ok()?;
            let length = |vector: &[u8]| Some(u64::from_ne_bytes(*vector.last_chunk()?));
            vectors.chunks(size_of::<libc::iovec>()).map(length).sum()
        }
        _ => None,
    }
}
