//! Running the job as its user, and passing on what the launcher says meanwhile.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::mpsc::Sender;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sys::stat::{Mode, umask};
use nix::unistd::{self, Gid, Uid};
use teesched_protocol::{Audience, Spec, Streams, ToGuest, ToHost};

use crate::port::Port;
use crate::slurm::steps;
use crate::streams::{self, Connected, Ends};

/// How long the likes of `exec > >(tee log)` get to finish once the job's first process has ended.
const DRAIN: Duration = Duration::from_secs(2);

/// Returns the wait status of the job's first process, once all of its output has been sent.
pub fn run(spec: &Spec, port: &'static Port) -> Result<i32> {
    let steps = steps::listen(spec, port).context("cannot prepare for srun")?;
    let Connected { job, ends, pumps } = streams::connect(spec, port)?;
    let leader = start(spec, job).with_context(|| {
        format!(
            "cannot start {} in {} in the guest; check its #! line, and that both can be reached",
            spec.program.to_string_lossy(),
            spec.cwd.to_string_lossy()
        )
    })?;
    port.send(&ToHost::Started);
    thread::spawn(move || handle_messages(port, leader, &ends, &steps));

    let status = loop {
        match reap()? {
            (pid, status) if pid == leader => break status,
            _ => {}
        }
    };
    let ended = Instant::now();
    while ended.elapsed() < DRAIN && !pumps.iter().all(thread::JoinHandle::is_finished) {
        thread::sleep(Duration::from_millis(1));
    }
    signal(libc::SIGKILL, Audience::All, leader);
    while reap().is_ok() {}
    for pump in pumps {
        let _ = pump.join();
    }
    Ok(status)
}

fn start(spec: &Spec, [stdin, stdout, stderr]: [OwnedFd; 3]) -> io::Result<i32> {
    let mut command = Command::new(&spec.program);
    command.arg0(&spec.argv[0]).args(&spec.argv[1..]).env_clear().envs(spec.env.iter().cloned());
    command.stdin(stdin).stdout(stdout).stderr(stderr);
    let (uid, gid, mask) = (spec.uid, spec.gid, spec.umask);
    let groups: Vec<Gid> = spec.groups.iter().copied().map(Gid::from_raw).collect();
    let (limits, cwd) = (spec.limits.clone(), std::ffi::CString::new(spec.cwd.as_encoded_bytes())?);
    let on_terminal = matches!(spec.streams, Streams::Terminal(_));
    // SAFETY: the closure only makes system calls.
    unsafe {
        command.pre_exec(move || {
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
    Ok(command.spawn()?.id() as i32)
}

/// Waits for any process to end. nix's `wait` cannot report a death by real-time signal.
fn reap() -> nix::Result<(i32, i32)> {
    let mut status = 0;
    // SAFETY: the pointer is to a live integer.
    Errno::result(unsafe { libc::wait(&raw mut status) }).map(|pid| (pid, status))
}

fn handle_messages(port: &Port, leader: i32, ends: &Ends, steps: &Sender<()>) {
    while let Ok(message) = port.receive() {
        match message {
            ToGuest::Input(bytes) => ends.input(bytes),
            ToGuest::Signal(number, audience) => signal(number, audience, leader),
            ToGuest::Closed(stream) => streams::close(stream),
            ToGuest::Resize(window) => ends.resize(window),
            ToGuest::StepMayStart => drop(steps.send(())),
            ToGuest::Job(_) => {}
        }
    }
}

/// Only a signal for everybody is sent by `kill`: that is how `srun` knows not to pass it on.
fn signal(number: i32, audience: Audience, leader: i32) {
    let chosen = match audience {
        Audience::Leader => vec![leader],
        Audience::Steps => steps::running_sruns(),
        Audience::All => {
            // SAFETY: it takes plain integers.
            unsafe { libc::kill(-1, number) };
            return;
        }
    };
    for pid in chosen {
        // SAFETY: it takes plain values.
        unsafe { libc::sigqueue(pid, number, libc::sigval { sival_ptr: std::ptr::null_mut() }) };
    }
}
