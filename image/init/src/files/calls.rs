//! The system calls that init looks at first, mostly because FUSE would get them wrong.

use std::ffi::{CStr, CString, OsStr};
use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;

use libc::sock_filter;
use nix::fcntl::{FcntlArg, OFlag, OpenHow, ResolveFlag, fcntl, open, openat2};
use nix::sched::{CloneFlags, unshare};
use nix::sys::stat::Mode;
use nix::sys::statfs::{FUSE_SUPER_MAGIC, fstatfs};
use nix::unistd::{chroot, fchdir};
use teesched_protocol::ioctl::WRITE_ERROR;

use super::intercept::{self, ALLOW, Answer, Call, I386, NUMBER, STOP, argument, equal, step};
use super::locks;
use crate::mpi;

struct Rule {
    /// On x86-64, and on i386.
    numbers: [i64; 2],
    /// The call is stopped only if this argument has this bit.
    only_if: Option<(usize, i32)>,
    answer: fn(&Call) -> Answer,
}

const RULES: [Rule; 5] = [
    // FUSE would keep `flock` on a directory within the guest.
    Rule { numbers: [libc::SYS_flock, 143], only_if: None, answer: locks::flock },
    // The guest's kernel goes by a file's mode, and does not know which directories are read-only.
    Rule {
        numbers: [libc::SYS_access, 33],
        only_if: Some((1, libc::W_OK)),
        answer: |call| may_write(call, libc::AT_FDCWD, call.data.args[0], 0),
    },
    Rule {
        numbers: [libc::SYS_faccessat, 307],
        only_if: Some((2, libc::W_OK)),
        answer: |call| may_write(call, call.data.args[0] as i32, call.data.args[1], 0),
    },
    Rule {
        numbers: [libc::SYS_faccessat2, 439],
        only_if: Some((2, libc::W_OK)),
        answer: |call| {
            let [folder, path, _, flags, ..] = call.data.args;
            may_write(call, folder as i32, path, flags as i32)
        },
    },
    Rule {
        numbers: [libc::SYS_pwritev2, 379],
        only_if: Some((5, libc::RWF_APPEND)),
        answer: append_once,
    },
];

/// A script may load its MPI at any time, so a linked guest looks at each program that starts.
const EXECUTE: Rule = Rule { numbers: [libc::SYS_execve, 11], only_if: None, answer: execute };

pub fn serve(is_linked: bool) -> nix::Result<()> {
    let rules: Vec<Rule> = RULES.into_iter().chain(is_linked.then_some(EXECUTE)).collect();
    let (native, narrow) = (steps(&rules, 0), steps(&rules, 1));
    let start = [intercept::ARCHITECTURE, equal(I386, native.len() as u8, 0)];
    intercept::serve(&mut [&start[..], &native, &narrow].concat(), |call| {
        let is_it = |rule: &&Rule| {
            rule.numbers[usize::from(call.data.arch == I386)] == i64::from(call.data.nr)
        };
        RULES.iter().chain([&EXECUTE]).find(is_it).map_or(Answer::GoOn, |rule| (rule.answer)(call))
    })
}

fn steps(rules: &[Rule], architecture: usize) -> Vec<sock_filter> {
    let mut steps = vec![NUMBER];
    for rule in rules {
        let verdict = rule.only_if.map_or(vec![STOP], |(at, bit)| {
            let masked = step(libc::BPF_ALU | libc::BPF_AND, bit as u32);
            vec![argument(at), masked, equal(0, 1, 0), STOP, ALLOW]
        });
        steps.push(equal(rule.numbers[architecture] as u32, 0, verdict.len() as u8));
        steps.extend(verdict);
    }
    steps.push(ALLOW);
    steps
}

fn callers_path(call: &Call, address: u64) -> Option<CString> {
    let mut bytes = [0; libc::PATH_MAX as usize];
    let memory = File::open(format!("/proc/{}/mem", call.thread)).ok()?;
    let length = memory.read_at(&mut bytes, address).ok()?;
    Some(CStr::from_bytes_until_nul(&bytes[..length]).ok()?.into())
}

fn execute(call: &Call) -> Answer {
    if let Some(program) = callers_path(call, call.data.args[0]) {
        let cwd = format!("/proc/{}/cwd", call.thread);
        mpi::stand_in_for(&Path::new(&cwd).join(OsStr::from_bytes(program.as_bytes())));
    }
    Answer::GoOn
}

/// Says no where the node would. Everything else is left to the kernel.
fn may_write(call: &Call, folder: i32, path: u64, flags: i32) -> Answer {
    let error = write_error(call, folder, path, flags).filter(|code| *code != 0);
    error.map_or(Answer::GoOn, Answer::Error)
}

/// The calling thread is left with the caller's root directory.
fn write_error(call: &Call, folder: i32, path: u64, flags: i32) -> Option<i32> {
    let of_caller = |name: &str| format!("/proc/{}/{name}", call.thread);
    let reach = |path: &str| open(path, OFlag::O_PATH, Mode::empty()).ok();
    let path = &*callers_path(call, path)?;
    let is_from_cwd = folder == libc::AT_FDCWD || path.to_bytes().starts_with(b"/");
    let start =
        reach(&of_caller(&if is_from_cwd { "cwd".into() } else { format!("fd/{folder}") }))?;
    let own_files = reach("/proc/self/fd")?;
    unshare(CloneFlags::CLONE_FS).and_then(|()| chroot(of_caller("root").as_str())).ok()?;
    let file: OwnedFd = if path.is_empty() && flags & libc::AT_EMPTY_PATH != 0 {
        start
    } else {
        let follows = flags & libc::AT_SYMLINK_NOFOLLOW == 0;
        let flags = if follows { OFlag::O_PATH } else { OFlag::O_PATH | OFlag::O_NOFOLLOW };
        // A link such as /dev/stdout would lead to init's own files.
        let how = OpenHow::new().flags(flags).resolve(ResolveFlag::RESOLVE_NO_MAGICLINKS);
        openat2(&start, path, how).ok()?
    };
    fchdir(own_files).ok()?;
    let mut code = [0; 4];
    rustix::fs::getxattr(file.as_raw_fd().to_string(), WRITE_ERROR, &mut code[..]).ok()?;
    Some(i32::from_ne_bytes(code))
}

/// FUSE would hide `RWF_APPEND` from the node, and write where it last saw the file's end.
fn append_once(call: &Call) -> Answer {
    let Ok(file) = locks::callers_file(call.thread, call.data.args[0] as i32) else {
        return Answer::GoOn;
    };
    let is_shared = fstatfs(&file).is_ok_and(|on| on.filesystem_type() == FUSE_SUPER_MAGIC);
    let appends = fcntl(&file, FcntlArg::F_GETFL).is_ok_and(|flags| flags & libc::O_APPEND != 0);
    if is_shared && !appends { Answer::Error(libc::EOPNOTSUPP) } else { Answer::GoOn }
}
