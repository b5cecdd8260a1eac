//! Exact counts of system calls and forks from the kernel's tracepoints, for users who may read them.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;
use nix::unistd::{ForkResult, Pid, fork};

use crate::procfs;

// From linux/perf_event.h and linux/mount.h.
pub const TYPE_HARDWARE: u32 = 0;
const TYPE_TRACEPOINT: u32 = 2;
const DISABLED: u64 = 1;
const INHERIT: u64 = 1 << 1;
pub const USER_ONLY: u64 = 1 << 5 | 1 << 6;
const ENABLE_ON_EXEC: u64 = 1 << 12;
const FLAG_FD_CLOEXEC: libc::c_ulong = 8;
const FS_CLOEXEC: libc::c_uint = 1;
const FSCONFIG_CMD_CREATE: libc::c_uint = 6;
nix::ioctl_write_ptr_bad!(
    set_filter,
    nix::request_code_write!(b'$', 6, size_of::<usize>()),
    libc::c_char
);

/// `perf_event_attr` as first published, which every kernel accepts.
#[repr(C)]
#[derive(Default)]
struct Attributes {
    kind: u32,
    size: u32,
    config: u64,
    sampling: [u64; 3],
    flags: u64,
    rest: [u64; 2],
}

fn descriptor(result: libc::c_long) -> io::Result<OwnedFd> {
    if result < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the system call has just returned this descriptor, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(result as i32) })
}

/// Opens a counter that follows `pid` and its descendants from its next exec.
pub fn open_counter(kind: u32, config: u64, flags: u64, pid: Pid) -> io::Result<File> {
    let attributes = Attributes {
        kind,
        size: size_of::<Attributes>() as u32,
        config,
        flags: flags | DISABLED | INHERIT | ENABLE_ON_EXEC,
        ..Attributes::default()
    };
    // SAFETY: the structure is live and states its own size.
    let result = unsafe {
        libc::syscall(
            libc::SYS_perf_event_open,
            &raw const attributes,
            pid.as_raw(),
            -1,
            -1,
            FLAG_FD_CLOEXEC,
        )
    };
    descriptor(result).map(File::from)
}

/// The host's tracefs, or a mount of it that is attached nowhere and ends with its descriptor.
fn tracefs() -> Option<OwnedFd> {
    if std::fs::exists("/sys/kernel/tracing/events").unwrap_or(false) {
        return File::open("/sys/kernel/tracing").ok().map(OwnedFd::from);
    }
    // SAFETY: the name is a live C string, and this command takes no other pointers.
    unsafe {
        let context =
            descriptor(libc::syscall(libc::SYS_fsopen, c"tracefs".as_ptr(), FS_CLOEXEC)).ok()?;
        let (fd, none) = (context.as_raw_fd(), std::ptr::null::<u8>());
        libc::syscall(libc::SYS_fsconfig, fd, FSCONFIG_CMD_CREATE, none, none, 0);
        descriptor(libc::syscall(libc::SYS_fsmount, fd, FS_CLOEXEC, 0)).ok()
    }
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
            open_counter(TYPE_TRACEPOINT, id, 0, pid).ok()
        };
        let processes = open("task/task_newtask")?;
        // SAFETY: the filter is a live C string. 0x10000 is CLONE_THREAD.
        unsafe { set_filter(processes.as_raw_fd(), c"!(clone_flags & 0x10000)".as_ptr()) }.ok()?;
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
