//! Stopping some of the job's system calls with seccomp, so that init can answer them.

use std::mem::offset_of;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::thread;

use libc::{seccomp_data, seccomp_notif, sock_filter};
use nix::errno::Errno;

pub const I386: u32 = 0x4000_0003;
pub const ARCHITECTURE: sock_filter = load(offset_of!(seccomp_data, arch));
pub const NUMBER: sock_filter = load(offset_of!(seccomp_data, nr));
pub const STOP: sock_filter = step(libc::BPF_RET, libc::SECCOMP_RET_USER_NOTIF);
pub const ALLOW: sock_filter = step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW);
/// `SECCOMP_IOCTL_NOTIF_SET_FLAGS`, and its one flag.
const SET_FLAGS: libc::c_ulong = nix::request_code_write!(b'!', 4, 8);
const SYNC_WAKE_UP: u64 = 1;

nix::ioctl_readwrite!(receive, b'!', 0, seccomp_notif);
nix::ioctl_readwrite!(reply, b'!', 1, libc::seccomp_notif_resp);
nix::ioctl_write_ptr!(is_valid, b'!', 2, u64);

pub const fn step(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}

const fn load(at: usize) -> sock_filter {
    step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, at as u32)
}

pub const fn argument(index: usize) -> sock_filter {
    load(offset_of!(seccomp_data, args) + 8 * index)
}

/// `then` and `otherwise` are the steps to skip.
pub const fn equal(k: u32, then: u8, otherwise: u8) -> sock_filter {
    sock_filter { jt: then, jf: otherwise, ..step(libc::BPF_JMP | libc::BPF_JEQ, k) }
}

/// A stopped call.
pub struct Call {
    pub thread: u32,
    pub data: seccomp_data,
    id: u64,
    listener: i32,
}

pub enum Answer {
    Success,
    Error(i32),
    /// The kernel carries the call out.
    GoOn,
}

/// Filters every process that the calling thread starts from now on. Each call is answered on a
/// thread of its own.
pub fn serve(steps: &mut [sock_filter], answer: fn(&Call) -> Answer) -> nix::Result<()> {
    let listener = listen(steps)?;
    // Wake the receiver on the caller's own CPU, which is sooner.
    // SAFETY: the request takes a plain integer.
    unsafe { libc::ioctl(listener.as_raw_fd(), SET_FLAGS, SYNC_WAKE_UP) };
    thread::spawn(move || {
        // A signal can interrupt a call until it is received, so this thread never waits its turn.
        let (policy, priority) =
            (libc::SCHED_FIFO | libc::SCHED_RESET_ON_FORK, libc::sched_param { sched_priority: 1 });
        // SAFETY: the pointer is to a live structure.
        unsafe { libc::sched_setscheduler(0, policy, &raw const priority) };
        let listener = listener.as_raw_fd();
        loop {
            // SAFETY: it is plain data, which the kernel wants zeroed.
            let mut heard: seccomp_notif = unsafe { std::mem::zeroed() };
            // SAFETY: the pointer is to a live structure of the request's type.
            if unsafe { receive(listener, &raw mut heard) }.is_err() {
                continue;
            }
            let call = move || Call { thread: heard.pid, data: heard.data, id: heard.id, listener };
            if thread::Builder::new().spawn(move || call().end(&answer(&call()))).is_err() {
                call().end(&Answer::Error(libc::ENOMEM));
            }
        }
    });
    Ok(())
}

fn listen(steps: &mut [sock_filter]) -> nix::Result<OwnedFd> {
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // This is no sandbox, so it should not turn on a sandbox's costly mitigations.
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER
        | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV
        | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    // SAFETY: the program outlives the call, which returns a new descriptor.
    unsafe {
        let mode = libc::SECCOMP_SET_MODE_FILTER;
        let fd = Errno::result(libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program))?;
        Ok(OwnedFd::from_raw_fd(fd as i32))
    }
}

impl Call {
    /// Whether its thread is still alive.
    pub fn is_awaited(&self) -> bool {
        // SAFETY: the pointer is to a live integer.
        unsafe { is_valid(self.listener, &raw const self.id) }.is_ok()
    }

    fn end(&self, answer: &Answer) {
        let (error, flags) = match *answer {
            Answer::Success => (0, 0),
            Answer::Error(code) => (-code, 0),
            Answer::GoOn => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
        };
        let mut response = libc::seccomp_notif_resp { id: self.id, val: 0, error, flags };
        // SAFETY: as above. It fails only if the caller has been killed.
        let _ = unsafe { reply(self.listener, &raw mut response) };
    }
}
