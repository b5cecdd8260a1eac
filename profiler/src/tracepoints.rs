//! Exact counts of system calls and forks from the kernel's tracepoints, for users who may read them.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use nix::errno::Errno;
use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;
use nix::unistd::{ForkResult, Pid, fork};
use perf_event_open_sys::bindings::{PERF_FLAG_FD_CLOEXEC, PERF_TYPE_TRACEPOINT, perf_event_attr};
use perf_event_open_sys::{ioctls, perf_event_open};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};

use crate::procfs;

/// Opens a counter that follows `pid` and its descendants from its next exec.
pub fn open_counter(kind: u32, config: u64, user_only: bool, pid: Pid) -> io::Result<File> {
    let mut attributes = perf_event_attr { type_: kind, config, ..perf_event_attr::default() };
    attributes.set_disabled(1);
    attributes.set_inherit(1);
    attributes.set_enable_on_exec(1);
    attributes.set_exclude_kernel(user_only.into());
    attributes.set_exclude_hv(user_only.into());
    let flags = PERF_FLAG_FD_CLOEXEC.into();
    // SAFETY: the structure is live, and nothing else owns the descriptor that is returned.
    unsafe {
        let fd = Errno::result(perf_event_open(&raw mut attributes, pid.as_raw(), -1, -1, flags))?;
        Ok(File::from_raw_fd(fd))
    }
}

/// The host's tracefs, or a mount of it that is attached nowhere and ends with its descriptor.
fn tracefs() -> Option<OwnedFd> {
    if std::fs::exists("/sys/kernel/tracing/events").unwrap_or(false) {
        return File::open("/sys/kernel/tracing").ok().map(OwnedFd::from);
    }
    let context = fsopen("tracefs", FsOpenFlags::FSOPEN_CLOEXEC).ok()?;
    fsconfig_create(&context).ok()?;
    fsmount(context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty()).ok()
}

/// As `strace -c` counts: the calls that end a thread or a process are left out.
#[derive(Debug, Clone, Copy, Default)]
#[allow(clippy::struct_field_names)] // They are the profile's keys.
pub struct Calls {
    pub syscalls: u64,
    pub futex_calls: u64,
    pub forks: u64,
}

pub struct Tracepoints {
    entries: File,
    futexes: File,
    tasks: File,
    processes: File,
}

impl Tracepoints {
    pub fn attach(pid: Pid) -> Option<Self> {
        let tracefs = tracefs()?;
        let open = |event: &str| {
            let path = format!("events/{event}/id");
            let id = openat(&tracefs, path.as_str(), OFlag::O_CLOEXEC, Mode::empty()).ok()?;
            let id = io::read_to_string(File::from(id)).ok()?.trim().parse().ok()?;
            open_counter(PERF_TYPE_TRACEPOINT, id, false, pid).ok()
        };
        let processes = open("task/task_newtask")?;
        // 0x10000 is CLONE_THREAD.
        let filter = c"!(clone_flags & 0x10000)".as_ptr().cast_mut();
        // SAFETY: the filter is a live C string, which the kernel only reads.
        Errno::result(unsafe { ioctls::SET_FILTER(processes.as_raw_fd(), filter) }).ok()?;
        Some(Self {
            entries: open("raw_syscalls/sys_enter")?,
            futexes: open("syscalls/sys_enter_futex")?,
            tasks: open("task/task_newtask")?,
            processes,
        })
    }

    /// The kernel takes a fifth of a second to unhook the tracepoints. A process that holds
    /// nothing else waits for that, so that the caller need not.
    pub fn close_in_background(self) {
        let Ok((mut ours_closed, closing)) = os_pipe::pipe() else { return };
        // SAFETY: the profiler has one thread.
        if let Ok(ForkResult::Child) = unsafe { fork() } {
            let counters =
                [&self.entries, &self.futexes, &self.tasks, &self.processes].map(File::as_raw_fd);
            let open: Vec<i32> = procfs::numbered_entries("/proc/self/fd").collect();
            for fd in open
                .into_iter()
                .filter(|fd| !counters.contains(fd) && *fd != ours_closed.as_raw_fd())
            {
                // SAFETY: this process never uses or drops another descriptor.
                unsafe { libc::close(fd) };
            }
            let _ = ours_closed.read(&mut [0]);
            // SAFETY: leaves without running the parent's destructors.
            unsafe { libc::_exit(0) }
        }
        drop(self);
        drop(closing);
    }

    pub fn read(&self) -> Option<Calls> {
        let count = |mut counter: &File| {
            let mut bytes = [0; 8];
            counter.read_exact(&mut bytes).ok().map(|()| u64::from_ne_bytes(bytes))
        };
        let futex_calls = count(&self.futexes)?;
        // Each new task makes one call to end. The first one's stands in for its uncounted exec.
        let syscalls = count(&self.entries)?.saturating_sub(count(&self.tasks)?).max(futex_calls);
        Some(Calls { syscalls, futex_calls, forks: count(&self.processes)? })
    }
}
