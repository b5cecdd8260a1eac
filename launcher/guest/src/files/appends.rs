//! Keeping `>>` atomic in shared directories.
//!
//! On a 9p mount that allows shared mappings, Linux 6.12 hides `O_APPEND` from the host for a
//! write-only file, and writes where it last saw the end. Two writers then overwrite each other.
//! A read-write file keeps the flag. So a seccomp filter stops each such open, and init makes it
//! read-write on the caller's behalf. Whatever init cannot open so is left to the kernel.

use std::ffi::CStr;
use std::fs::{self, File};
use std::mem::offset_of;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::thread;

use libc::{seccomp_data, seccomp_notif, sock_filter};
use nix::errno::Errno;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, open, openat2};
use nix::sched::{CloneFlags, unshare};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{chroot, setfsgid, setfsuid};
use teesched_common::procfs;
use teesched_protocol::Share;

const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;

nix::ioctl_readwrite!(receive, b'!', 0, seccomp_notif);
nix::ioctl_readwrite!(reply, b'!', 1, libc::seccomp_notif_resp);
nix::ioctl_write_ptr!(add_descriptor, b'!', 3, libc::seccomp_notif_addfd);

/// Serves every process that the calling thread starts from now on.
pub fn serve(shares: &[Share]) -> nix::Result<()> {
    let mounts = shares.iter().filter_map(|share| fs::metadata(&share.path).ok());
    let devices: &[u64] = Vec::leak(mounts.map(|mount| mount.dev()).collect());
    let listener: &OwnedFd = Box::leak(Box::new(listen()?));
    thread::spawn(move || {
        // A signal can interrupt a call until it is received, so this thread never waits its turn.
        let (policy, priority) =
            (libc::SCHED_FIFO | libc::SCHED_RESET_ON_FORK, libc::sched_param { sched_priority: 1 });
        // SAFETY: the pointer is to a live structure.
        unsafe { libc::sched_setscheduler(0, policy, &raw const priority) };
        loop {
            // SAFETY: it is plain data, which the kernel wants zeroed.
            let mut call: seccomp_notif = unsafe { std::mem::zeroed() };
            // SAFETY: the pointer is to a live structure of the request's type.
            if unsafe { receive(listener.as_raw_fd(), &raw mut call) }.is_err() {
                continue;
            }
            let work = move || answer(listener, &call, Open::of(&call).read_write(devices));
            if thread::Builder::new().spawn(work).is_err() {
                answer(listener, &call, None);
            }
        }
    });
    Ok(())
}

fn listen() -> nix::Result<OwnedFd> {
    let step = |code: u32, k: u32, jt, jf| sock_filter { code: code as u16, jt, jf, k };
    let load = |at: usize| step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, at as u32, 0, 0);
    let equal = |k, then, otherwise| step(libc::BPF_JMP | libc::BPF_JEQ, k, then, otherwise);
    let argument = |index: usize| load(offset_of!(seccomp_data, args) + 8 * index);
    let mask = libc::O_ACCMODE | libc::O_APPEND | libc::O_PATH;
    // A jump's numbers are the steps that it skips.
    let mut steps = [
        load(offset_of!(seccomp_data, arch)),
        equal(AUDIT_ARCH_X86_64, 0, 9),
        load(offset_of!(seccomp_data, nr)),
        equal(libc::SYS_open as u32, 0, 2),
        argument(1),
        step(libc::BPF_JMP | libc::BPF_JA, 2, 0, 0),
        equal(libc::SYS_openat as u32, 0, 4),
        argument(2),
        step(libc::BPF_ALU | libc::BPF_AND, mask as u32, 0, 0),
        equal((libc::O_WRONLY | libc::O_APPEND) as u32, 0, 1),
        step(libc::BPF_RET, libc::SECCOMP_RET_USER_NOTIF, 0, 0),
        step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0, 0),
    ];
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

/// Ends a call with `file` as its result, or else lets the kernel carry it out.
fn answer(listener: &OwnedFd, call: &seccomp_notif, file: Option<OwnedFd>) {
    // Init's copy is closed before the caller goes on, since a file open for writing cannot be run.
    let given = file.and_then(|file| {
        let addition = libc::seccomp_notif_addfd {
            id: call.id,
            flags: 0,
            srcfd: file.as_raw_fd() as u32,
            newfd: 0,
            newfd_flags: (Open::of(call).flags & OFlag::O_CLOEXEC).bits() as u32,
        };
        // SAFETY: the pointer is to a live structure of the request's type.
        unsafe { add_descriptor(listener.as_raw_fd(), &raw const addition) }.ok()
    });
    let mut response = libc::seccomp_notif_resp {
        id: call.id,
        val: given.unwrap_or(0).into(),
        error: 0,
        flags: if given.is_some() { 0 } else { libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32 },
    };
    // SAFETY: as above. It fails only if the caller has been killed.
    let _ = unsafe { reply(listener.as_raw_fd(), &raw mut response) };
}

/// A stopped `open` or `openat`.
struct Open {
    /// Its thread's directory in /proc.
    caller: PathBuf,
    folder: i32,
    path_address: u64,
    flags: OFlag,
    mode: Mode,
}

impl Open {
    fn of(call: &seccomp_notif) -> Self {
        let (folder, rest) = match &call.data.args {
            [folder, rest @ ..] if i64::from(call.data.nr) == libc::SYS_openat => {
                (*folder as i32, &rest[..])
            }
            all => (libc::AT_FDCWD, &all[..]),
        };
        let flags = OFlag::from_bits_retain(rest[1] as i32);
        let mode = if flags.contains(OFlag::O_CREAT) { rest[2] as u32 } else { 0 };
        Self {
            caller: format!("/proc/{}", call.pid).into(),
            folder,
            path_address: rest[0],
            flags,
            mode: Mode::from_bits_truncate(mode),
        }
    }

    /// Opens the file as the caller would, if it is new or is a regular file on one of `devices`.
    /// The calling thread is left with the caller's identity and root directory.
    fn read_write(&self, devices: &[u64]) -> Option<OwnedFd> {
        unshare(CloneFlags::CLONE_FS).ok()?;
        self.take_on_identity()?;
        let mut bytes = [0; libc::PATH_MAX as usize];
        let memory = File::open(self.caller.join("mem")).ok()?;
        let length = memory.read_at(&mut bytes, self.path_address).ok()?;
        let path = CStr::from_bytes_until_nul(&bytes[..length]).ok()?;
        let link = match self.folder {
            fd if fd == libc::AT_FDCWD || path.to_bytes().starts_with(b"/") => "cwd".into(),
            fd => format!("fd/{fd}"),
        };
        let start = open(&self.caller.join(link), OFlag::O_PATH, Mode::empty()).ok()?;
        let mappable = self.mappable()?;
        chroot(&self.caller.join("root")).ok()?;
        // A link such as /dev/stdout would lead to init's own files.
        let how = OpenHow::new().resolve(ResolveFlag::RESOLVE_NO_MAGICLINKS);

        let look = OFlag::O_PATH | (self.flags & OFlag::O_NOFOLLOW);
        match openat2(&start, path, how.flags(look)).map(File::from) {
            Ok(found) => {
                let file = found.metadata().ok()?;
                let shared = file.is_file() && devices.contains(&file.dev());
                if !shared || mappable.contains(&file.ino()) {
                    return None;
                }
            }
            Err(Errno::ENOENT) => {}
            Err(_) => return None,
        }
        let flags = (self.flags - OFlag::O_WRONLY) | OFlag::O_RDWR | OFlag::O_CLOEXEC;
        openat2(&start, path, how.flags(flags).mode(self.mode)).ok()
    }

    /// The inodes that the caller has a shared mapping of, or could map for writing. The kernel
    /// writes changed pages through a file's newest descriptor, so they would be appended.
    fn mappable(&self) -> Option<Vec<u64>> {
        let mapped = |line: &str| {
            let mut fields = line.split(' ');
            fields.nth(1).filter(|access| access.ends_with('s'))?;
            fields.nth(2)?.parse().ok()
        };
        let read_write = |entry: fs::DirEntry| {
            let info = procfs::read(entry.path())?;
            let flags = numbers(&info, "flags", 8)?.pop()? as i32;
            let wanted = flags & (libc::O_ACCMODE | libc::O_APPEND) == libc::O_RDWR;
            numbers(&info, "ino", 10)?.pop().filter(|_| wanted)
        };
        let held = fs::read_dir(self.caller.join("fdinfo")).ok()?.flatten().filter_map(read_write);
        Some(
            procfs::read(self.caller.join("maps"))?
                .lines()
                .filter_map(mapped)
                .chain(held)
                .collect(),
        )
    }

    /// Gives this thread the caller's user, groups and umask.
    fn take_on_identity(&self) -> Option<()> {
        let status = procfs::read(self.caller.join("status"))?;
        // The last of four ids is the one for files.
        let last = |key, radix| Some(numbers(&status, key, radix)?.pop()? as u32);
        let groups: Vec<_> = numbers(&status, "Groups", 10)?.iter().map(|id| *id as u32).collect();
        // SAFETY: the list is live. The C library's function would change every thread.
        Errno::result(unsafe { libc::syscall(libc::SYS_setgroups, groups.len(), groups.as_ptr()) })
            .ok()?;
        setfsgid(last("Gid", 10)?.into());
        setfsuid(last("Uid", 10)?.into());
        umask(Mode::from_bits_truncate(last("Umask", 8)?));
        Some(())
    }
}

/// The numbers on the line that starts with `key`.
fn numbers(text: &str, key: &str, radix: u32) -> Option<Vec<u64>> {
    let words = procfs::field(text, key)?.split_whitespace();
    words.map(|word| u64::from_str_radix(word, radix).ok()).collect()
}
