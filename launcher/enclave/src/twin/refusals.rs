//! What a process may not do in an enclave.
//!
//! Many programs try something and go on without it. So where a program might, it only gets an
//! error, and the job is stopped if the program then fails.

use std::fmt::Display;
use std::os::fd::RawFd;
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent};
use nix::sys::stat::FileStat;
use teesched_common::enclave;

use super::Twin;
use crate::descriptors::borrow;
use crate::report;
use crate::wire::CALL_NUMBERS;

/// The name of a call that the shim refuses whatever its arguments. The probe looks at those of the
/// last two.
fn lacking(number: libc::c_long) -> Option<&'static str> {
    let others = [(libc::SYS_ptrace, "ptrace"), (libc::SYS_unshare, "unshare")];
    let other = || others.iter().find(|other| other.0 == number).map(|other| other.1);
    enclave::lacking_call(number).map(|(_, name)| name).or_else(other)
}

pub fn lacking_calls() -> [u8; CALL_NUMBERS] {
    std::array::from_fn(|number| lacking(number as libc::c_long).is_some().into())
}

impl Twin {
    pub(super) fn refuse_call(&mut self, number: libc::c_long) -> Errno {
        let what = match number {
            libc::SYS_clone => "new namespaces".into(),
            libc::SYS_sendmsg => "passing a descriptor".into(),
            libc::SYS_socket | libc::SYS_socketpair => "a kind of socket".into(),
            _ => format!("the system call {}", lacking(number).unwrap_or_default()),
        };
        self.refusal = Some(format!("{what}, which an enclave lacks; use a VM"));
        Errno::ENOSYS
    }

    pub(super) fn check_open(
        &mut self,
        canonical: &Path,
        flags: OFlag,
        found: Option<&FileStat>,
        is_trusted: bool,
    ) -> nix::Result<()> {
        let writes = flags.intersects(OFlag::O_ACCMODE | OFlag::O_TRUNC);
        if flags.contains(OFlag::O_PATH) {
            return Ok(());
        } else if writes && canonical == self.program {
            return Err(Errno::ETXTBSY);
        } else if found.is_some_and(|file| enclave::lacks_device(file.st_mode, file.st_rdev)) {
            self.refusal = Some(format!("the device {}; use a VM", canonical.display()));
        } else if canonical == Path::new("/proc") {
            self.refusal = Some("the list of processes; use `jobs` and `wait`, or a VM".into());
        } else if is_trusted && writes {
            let (program, file) = (self.program.display(), canonical.display());
            report::note(format!("{program} may not write to the trusted file {file}"));
        } else {
            return Ok(());
        }
        Err(Errno::EACCES)
    }

    /// Before a file is mapped for writing, shared.
    pub(super) fn check_mapping(&mut self, canonical: &Path) -> nix::Result<()> {
        if !enclave::is_shared_memory(canonical) {
            return Ok(());
        }
        self.refusal = Some("memory in /dev/shm, outside the enclave; use threads, or a VM".into());
        Err(Errno::EACCES)
    }

    pub(super) fn take_turn(&self, id: usize, turn: u16) -> i64 {
        if !self.turns.take(id, turn) {
            self.stop(
                "uses a pipe's end that another process has used, which SGX's encrypted pipes do \
                 not allow; use a temporary file or a FIFO, or a VM",
            );
        }
        0
    }

    /// When a signal has ended the process.
    pub(super) fn tell_refusal(&self) {
        if let Some(refusal) = &self.refusal {
            report::note(format!(
                "{} was killed after it was refused {refusal}",
                self.program.display()
            ));
        }
    }

    pub(super) fn check_exit(&mut self, code: i64) {
        if let Some(refusal) = self.refusal.take().filter(|_| code as u8 != 0) {
            self.stop(format!("failed after it was refused {refusal}"));
        }
    }

    /// Gramine's epoll cannot watch a file on the node, which matters only if Linux's could.
    pub(super) fn watch(&self, file: RawFd) -> Errno {
        let epoll = Epoll::new(EpollCreateFlags::empty());
        if let Err(error) = epoll.and_then(|epoll| epoll.add(borrow(file), EpollEvent::empty())) {
            return error;
        }
        self.stop(
            "uses epoll on a stream or FIFO of the node; pipe that through `cat`, or use a VM",
        )
    }

    /// Ends the job. `what` follows the program's name.
    pub(super) fn stop(&self, what: impl Display) -> ! {
        report::stop(format!("{} {what}", self.program.display()))
    }
}
