//! Starting a program as the job's owner.

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{fs, io};

use nix::errno::Errno;
use nix::sys::stat::{Mode, umask};
use nix::unistd::{self, Gid, Uid};
use teesched_protocol::Task;

pub const OOM_SCORE: &str = "/proc/self/oom_score_adj";

/// With the task's ids, limits and directory, in a session of its own.
pub fn as_user(task: &Task, program: &OsStr, on_terminal: bool) -> io::Result<Command> {
    let mut command = Command::new(program);
    let (uid, gid, mask) = (task.uid, task.gid, task.umask);
    let groups: Vec<Gid> = task.groups.iter().copied().map(Gid::from_raw).collect();
    let (limits, cwd) = (task.limits.clone(), std::ffi::CString::new(task.cwd.as_encoded_bytes())?);
    // SAFETY: the closure only makes system calls.
    unsafe {
        command.pre_exec(move || {
            fs::write(OOM_SCORE, "0")?;
            unistd::setsid()?;
            if on_terminal {
                Errno::result(libc::ioctl(0, libc::TIOCSCTTY, 0))?;
            }
            umask(Mode::from_bits_truncate(mask));
            limits.iter().try_for_each(|limit| limit.set())?;
            unistd::setgroups(&groups)?;
            unistd::setgid(Gid::from_raw(gid))?;
            unistd::setuid(Uid::from_raw(uid))?;
            Ok(unistd::chdir(cwd.as_c_str())?)
        });
    }
    Ok(command)
}
