//! Init's part in file locks.
//!
//! The kernel cannot be left to wait for the node's locks, since virtiofs carries no interrupts. A
//! thread that is sent a signal during such a wait only changes from sleep to disk sleep. Init sees
//! that, and ends the wait.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::thread;
use std::time::Duration;

use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use teesched_common::procfs;
use teesched_protocol::ioctl::{self, MAX_WAITERS, Waiters};

use super::ask_server;
use super::intercept::{Answer, Call};

const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);
/// The kernel turns this into `EINTR` or a second try, as the signal's handler asks.
const ERESTARTSYS: i32 = 512;
/// `PIDFD_THREAD`.
const OF_A_THREAD: PidfdFlags = PidfdFlags::from_bits_retain(libc::O_EXCL as u32);

pub fn flock(call: &Call) -> Answer {
    let [fd, operation, ..] = call.data.args.map(|argument| argument as i32);
    let file = match callers_file(call.thread, fd) {
        Ok(file) => file,
        Err(rustix::io::Errno::BADF) => return Answer::Error(libc::EBADF),
        Err(_) => return Answer::Error(libc::ENOLCK),
    };
    let mut pause = FIRST_PAUSE;
    loop {
        match ask_server(&file, ioctl::FLOCK, operation as u64) {
            Ok(0) => return Answer::Success,
            Ok(libc::EWOULDBLOCK) if operation & libc::LOCK_NB == 0 => thread::sleep(pause),
            Ok(code) => return Answer::Error(code),
            Err(nix::Error::ENOMEM) => return Answer::Error(libc::ENOLCK),
            // The file is not the node's.
            Err(_) => return Answer::GoOn,
        }
        if !call.is_awaited() || has_signal(call.thread.into()) {
            return Answer::Error(ERESTARTSYS);
        }
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

pub fn callers_file(thread: u32, fd: i32) -> rustix::io::Result<OwnedFd> {
    let pid = Pid::from_raw(thread as i32).ok_or(rustix::io::Errno::SRCH)?;
    pidfd_getfd(pidfd_open(pid, OF_A_THREAD)?, fd, PidfdGetfdFlags::empty())
}

/// Ends the waits for `fcntl` locks of the threads that have a signal.
pub fn interrupt_waiters(root: &File) {
    let mut waiters: Waiters = [[0; 2]; MAX_WAITERS];
    loop {
        // SAFETY: the request fills in one `Waiters`.
        let count =
            unsafe { libc::ioctl(root.as_raw_fd(), ioctl::WAITERS.into(), &raw mut waiters) };
        for [request, thread] in &waiters[..count.max(0) as usize] {
            if has_signal(*thread) {
                let _ = ask_server(root, ioctl::INTERRUPT, *request);
            }
        }
        thread::sleep(LONGEST_PAUSE);
    }
}

fn has_signal(waiting_thread: u64) -> bool {
    procfs::status(waiting_thread, "State").is_some_and(|state| state.starts_with('D'))
}
