//! Init's part: starting the server of the job's steps when it is first called, and ending it.

use std::fs;
use std::io::{self, Read};
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::chown;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::sync::{Arc, Mutex};
use std::thread;

use anyhow::Result;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use teesched_protocol::{Boot, StepsEnded, Task, send};

use super::state::{FOLDER, LISTENER, PID, PORT};
use crate::account::as_user;
use crate::{environment, files, originals};

pub struct OnDemand(Arc<Mutex<Option<Child>>>);

impl OnDemand {
    pub fn listen(boot: &'static Boot) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, PORT))?;
        let server = Arc::new(Mutex::new(None));
        let slot = Arc::clone(&server);
        thread::spawn(move || {
            let mut called = [PollFd::new(listener.as_fd(), PollFlags::POLLIN)];
            while poll(&mut called, PollTimeout::NONE) == Err(Errno::EINTR) {}
            let Ok(mut slot) = slot.lock() else { return };
            match start(&boot.steps, &listener) {
                Ok(child) => *slot = Some(child),
                Err(error) => {
                    drop(slot);
                    for caller in listener.incoming().flatten() {
                        super::server::refuse(&caller, &error);
                    }
                }
            }
        });
        Ok(Self(server))
    }

    /// Returns a socket that says when every step has gone, and its files are written.
    pub fn end(&self) -> io::Result<OwnedFd> {
        let ((ours, theirs), server) = (UnixStream::pair()?, Arc::clone(&self.0));
        thread::spawn(move || {
            let server = server.lock().ok().and_then(|mut slot| slot.take());
            let ended = server.map(stop).inspect(|_| files::flush());
            send(ours, &ended.unwrap_or_default())
        });
        Ok(theirs.into())
    }
}

fn start(task: &Task, listener: &TcpListener) -> Result<Child> {
    originals::uncover()?;
    fs::create_dir(FOLDER)?;
    chown(FOLDER, Some(task.uid), Some(task.gid))?;
    let mut command = as_user(task, &task.program, false)?;
    command.args(&task.argv[1..]).stdin(Stdio::piped()).stdout(Stdio::null());
    environment::give(&mut command, task.env.clone());
    let listener = listener.as_raw_fd();
    // SAFETY: the closure makes one system call. The port has a lower number than the listener.
    unsafe {
        command.pre_exec(move || Ok(Errno::result(libc::dup2(listener, LISTENER)).map(drop)?))
    };
    let child = command.stderr(Stdio::piped()).spawn()?;
    // The daemons start later, and inherit this. Slurm takes it from the tasks again.
    fs::write(format!("/proc/{}/oom_score_adj", child.id()), "-1000")?;
    fs::write(PID, child.id().to_string())?;
    Ok(child)
}

fn stop(mut server: Child) -> StepsEnded {
    drop(server.stdin.take());
    let mut said = String::new();
    let _ = server.stderr.take().map(|mut stderr| stderr.read_to_string(&mut said));
    // SAFETY: all zeroes is a valid rusage, and the pointer is to a live one.
    let used = unsafe {
        let mut used: libc::rusage = std::mem::zeroed();
        libc::wait4(server.id() as i32, std::ptr::null_mut(), 0, &raw mut used);
        used
    };
    let milliseconds = |time: libc::timeval| (time.tv_sec * 1000 + time.tv_usec / 1000) as u64;
    StepsEnded { cpu_ms: milliseconds(used.ru_utime) + milliseconds(used.ru_stime), said }
}
