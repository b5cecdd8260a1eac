//! Deciding on each system call with which a repeat could change or use up something outside it.

mod files;
mod peers;

use std::path::{Path, PathBuf};

use libc::c_long;
use nix::errno::Errno;
use nix::sys::signal::kill;
use nix::unistd::{Pid, getpgid};
use rustc_hash::FxHashSet;
use teesched_common::enclave;
use teesched_common::profile::Facility;

use self::files::Listing;
use self::peers::Sockets;
use super::leftovers::Leftovers;
use super::paths;
use super::shadow::Shadow;
use super::streams::Streams;
use super::tracee::{Call, Tracee};
use super::verdict::{Change, Refusal, Verdict, seen};

/// The calls that need a decision, other than those that name files.
#[derive(Clone, Copy)]
enum Kind {
    List,
    WorkingDirectory,
    Describe,
    Control,
    Socket,
    Signal,
    SharedQueue,
    Privileged,
}

fn kind(number: c_long) -> Option<Kind> {
    Some(match number {
        libc::SYS_getdents | libc::SYS_getdents64 => Kind::List,
        libc::SYS_fchmod | libc::SYS_fchown | libc::SYS_fsetxattr | libc::SYS_fremovexattr => {
            Kind::Describe
        }
        libc::SYS_getcwd => Kind::WorkingDirectory,
        libc::SYS_ioctl => Kind::Control,
        libc::SYS_bind
        | libc::SYS_listen
        | libc::SYS_connect
        | libc::SYS_sendto
        | libc::SYS_sendmsg
        | libc::SYS_sendmmsg => Kind::Socket,
        libc::SYS_kill | libc::SYS_rt_sigqueueinfo | libc::SYS_pidfd_send_signal => Kind::Signal,
        libc::SYS_shmget
        | libc::SYS_semget
        | libc::SYS_msgget
        | libc::SYS_mq_open
        | libc::SYS_mq_unlink => Kind::SharedQueue,
        libc::SYS_setns | libc::SYS_open_by_handle_at => Kind::Privileged,
        _ if matches!(enclave::lacking_call(number), Some((Facility::Mounts, _))) => {
            Kind::Privileged
        }
        _ => return None,
    })
}

/// Whether the guard has to see every call of this number.
pub fn decides(number: c_long) -> bool {
    kind(number).is_some() || !paths::names(number, &[0; 6]).is_empty()
}

pub struct Guard {
    pub shadow: Shadow,
    pub streams: Streams,
    pub leftovers: Leftovers,
    pub sockets: Sockets,
    pub listings: Vec<Listing>,
    /// Every process and thread that the repeat has had.
    pub processes: FxHashSet<i32>,
    /// The signals that its processes have sent to each other.
    pub signals: FxHashSet<i32>,
    /// The profiler's own FIFO, which the repeat may write to.
    pub channel: Option<PathBuf>,
}

impl Guard {
    pub fn new(
        shadow: Shadow,
        streams: Streams,
        leftovers: Leftovers,
        channel: Option<&Path>,
    ) -> Self {
        Self {
            shadow,
            streams,
            leftovers,
            sockets: Sockets::default(),
            listings: Vec::new(),
            processes: FxHashSet::default(),
            signals: FxHashSet::default(),
            channel: channel.map(Path::to_owned),
        }
    }

    pub fn decide(&mut self, tracee: Tracee, call: &Call) -> Verdict {
        if !call.is_64_bit() {
            let stop = Refusal::stop(tracee, "is a 32-bit program", "");
            return Err(stop.lacking(tracee, Facility::ThirtyTwoBit, None));
        }
        self.sockets.check_sending(tracee, call)?;
        let [first, second, ..] = call.arguments;
        let is_outside = match kind(call.number) {
            None => {
                self.streams.check_reading(tracee, call)?;
                return self.steer(tracee, call, &paths::names(call.number, &call.arguments));
            }
            Some(Kind::List) => return self.list(tracee, call),
            Some(Kind::WorkingDirectory) => return self.name_working_directory(tracee, call),
            Some(Kind::Describe) => return self.describe_open_file(tracee, first),
            Some(Kind::Socket) => return self.socket_call(tracee, call),
            // Those that only hand data to the kernel, as `chattr` does on a file open for reading.
            Some(Kind::Control) if second as u32 >> 30 == 1 => {
                let is_stored = |file: std::fs::Metadata| file.is_file() || file.is_dir();
                if seen(tracee, tracee.file(first)).is_ok_and(|file| !is_stored(file)) {
                    return Ok(Change::default());
                }
                return self.spare_open_file(tracee, first, Errno::ENOTTY.into());
            }
            Some(Kind::Control) => None,
            Some(Kind::Signal) => {
                let target = match call.number {
                    libc::SYS_pidfd_send_signal => seen(tracee, tracee.about_file(first, "Pid"))?,
                    _ => first,
                };
                if tracee.process() != Some(target as i32) {
                    self.signals.insert(second as i32);
                }
                (second as i32 != 0 && self.is_foreign(tracee, target as i32))
                    .then_some("signals a process that it did not start")
            }
            Some(Kind::SharedQueue) => (first as i32 != libc::IPC_PRIVATE)
                .then_some("uses a queue, semaphore or shared memory that outlives it"),
            // Without capabilities these fail.
            Some(Kind::Privileged) => {
                tracee.has_capabilities().then_some("changes which files its paths lead to")
            }
        };
        let Some(does) = is_outside else { return Ok(Change::default()) };
        let stop = Refusal::stop(tracee, does, "");
        Err(match enclave::lacking_call(call.number) {
            Some((what, name)) => {
                stop.lacking(tracee, what, (what == Facility::SystemCall).then_some(name))
            }
            None => stop,
        })
    }

    /// Whether `kill` would reach a process outside the repeat.
    fn is_foreign(&self, tracee: Tracee, target: i32) -> bool {
        let leader = match target {
            0 => getpgid(Some(Pid::from_raw(tracee.0))).map_or(0, Pid::as_raw),
            _ => target.saturating_abs(),
        };
        !self.processes.contains(&leader) && kill(Pid::from_raw(target), None).is_ok()
    }
}
