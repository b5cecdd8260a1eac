//! Keeping `>>` atomic in shared directories.
//!
//! On a 9p mount that allows shared mappings, Linux 6.12 hides `O_APPEND` from the host for a
//! write-only file, and writes where it last saw the end. Two writers then overwrite each other.
//! A read-write file keeps the flag. So a seccomp filter stops each such open, and init makes it
//! read-write on the caller's behalf. Whatever init cannot open so is left to the kernel.

use std::ffi::CStr;
use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use nix::errno::Errno;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, open, openat2};
use nix::sched::{CloneFlags, unshare};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{chroot, setfsgid, setfsuid};
use teesched_common::procfs;
use teesched_protocol::Share;

use crate::files::intercept::{self, Answer, Call, argument, equal, step};

pub fn serve(shares: &[Share]) -> std::io::Result<()> {
    let mounts = shares.iter().filter_map(|share| fs::metadata(&share.path).ok());
    let devices: &[u64] = Vec::leak(mounts.map(|mount| mount.dev()).collect());
    let mask = libc::O_ACCMODE | libc::O_APPEND | libc::O_PATH;
    let mut steps = [
        intercept::ARCHITECTURE,
        equal(intercept::X86_64, 0, 9),
        intercept::NUMBER,
        equal(libc::SYS_open as u32, 0, 2),
        argument(1),
        step(libc::BPF_JMP | libc::BPF_JA, 2),
        equal(libc::SYS_openat as u32, 0, 4),
        argument(2),
        step(libc::BPF_ALU | libc::BPF_AND, mask as u32),
        equal((libc::O_WRONLY | libc::O_APPEND) as u32, 0, 1),
        intercept::STOP,
        intercept::ALLOW,
    ];
    Ok(intercept::serve(&mut steps, move |call| {
        let open = Open::of(call);
        // Init's copy is closed before the caller goes on: a file open for writing cannot be run.
        let give = |file| call.give(&file, (open.flags & OFlag::O_CLOEXEC).bits()).ok();
        open.read_write(devices).and_then(give).map_or(Answer::GoOn, Answer::Value)
    })?)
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
    fn of(call: &Call) -> Self {
        let (folder, rest) = match &call.data.args {
            [folder, rest @ ..] if i64::from(call.data.nr) == libc::SYS_openat => {
                (*folder as i32, &rest[..])
            }
            all => (libc::AT_FDCWD, &all[..]),
        };
        let flags = OFlag::from_bits_retain(rest[1] as i32);
        let mode = if flags.contains(OFlag::O_CREAT) { rest[2] as u32 } else { 0 };
        Self {
            caller: format!("/proc/{}", call.thread).into(),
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
