//! QEMU and its file server: started deaf to signals, and ended with their keeper.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use teesched_common::site::HugePages;
use teesched_protocol::Limit;

use super::console::Console;
use super::machine::{Descriptors, Machine};
use crate::node::numa;
use crate::process::inherit;

/// Device files by their path, open.
pub type DeviceFiles = Vec<(PathBuf, OwnedFd)>;

const PRELOAD: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/preload.so"));

pub struct Qemu {
    child: Running,
    server: Option<Running>,
    pub console: Console,
}

struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        // Waiting matters: the guest's key slot is free only once QEMU has gone.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Qemu {
    /// Both processes die with the calling thread. `lost` is called from another, if the file
    /// server ends or the firmware gives up.
    pub fn start(
        machine: &Machine,
        file_server: Option<Command>,
        [guest, monitor]: [UnixStream; 2],
        devices: &DeviceFiles,
        lost: impl Fn() + Clone + Send + 'static,
    ) -> Result<Self> {
        let (console, console_end) = os_pipe::pipe()?;
        let mut server = None;
        if let Some(mut command) = file_server {
            let (mut alive, alive_end) = os_pipe::pipe()?;
            command.stdout(alive_end).stderr(console_end.try_clone()?);
            server = Some(spawn(command.env_clear(), machine)?);
            let lost = lost.clone();
            thread::spawn(move || {
                let _ = io::copy(&mut alive, &mut io::sink());
                lost();
            });
        }

        let [guest, monitor] = [&guest, &monitor].map(AsRawFd::as_raw_fd);
        let files = [machine.backing.file()?, machine.emulated_firmware()?];
        let [memory, firmware] = files.each_ref().map(|file| file.as_ref().map(AsRawFd::as_raw_fd));
        let fds = Descriptors { guest, monitor, memory, firmware };
        let mut command = Command::new(&machine.binary);
        command.args(machine.arguments(fds)).env_clear();
        command.stdin(Stdio::null()).stdout(console_end.try_clone()?).stderr(console_end);
        let named = [guest, monitor].into_iter().chain(memory).chain(firmware);
        inherit(&mut command, named.chain(machine.device_files()).collect());
        let _library = preload(&mut command, devices)?;
        let child = spawn(&mut command, machine)?;
        Ok(Self { child, server, console: Console::watch(console, lost) })
    }

    /// Starts to end both. Dropping this waits until they have gone.
    pub fn kill(&mut self) {
        for process in [&mut self.child].into_iter().chain(&mut self.server) {
            let _ = process.0.kill();
        }
    }

    /// Kills QEMU, and adds to `fault` what it, the file server or the guest's kernel said.
    pub fn explain(&mut self, fault: &str) -> anyhow::Error {
        // Its sockets close a moment before it can be waited for.
        thread::sleep(Duration::from_millis(200));
        let ended = |process: &mut Running| process.0.try_wait().ok().flatten();
        // The server ends by itself once QEMU has.
        let (culprit, status) = match (ended(&mut self.child), self.server.as_mut().and_then(ended))
        {
            (None, Some(status)) => ("the guest's file server", Some(status)),
            (status, _) => ("QEMU", status),
        };
        self.kill();
        self.console.drain();
        let why = match (status.and_then(|status| status.signal()), self.console.cause()) {
            (Some(libc::SIGKILL), _) => {
                format!("{fault}: {culprit} was killed, perhaps for want of memory; raise --mem")
            }
            (_, Some(cause)) => format!("{fault}: {cause}"),
            (_, None) => {
                let how = status.map_or("was still running".into(), |s| format!("ended with {s}"));
                format!("{fault}: {culprit} {how} and gave no reason; run `teesched doctor`")
            }
        };
        anyhow!([why].into_iter().chain(self.console.keep()).collect::<Vec<_>>().join("; "))
    }
}

fn spawn(command: &mut Command, machine: &Machine) -> Result<Running> {
    let (nodes, limits) = (machine.nodes.clone(), Limit::all()?);
    let small_pages = machine.backing.0 == HugePages::Off;
    // SAFETY: the closure only makes system calls.
    unsafe {
        command.pre_exec(move || {
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            // One process holds all of the job's open files, or all of its memory.
            for limit in &limits {
                if limit.resource != libc::RLIMIT_STACK {
                    let soft = if limit.resource == libc::RLIMIT_CORE { 0 } else { limit.hard };
                    Limit { soft, ..*limit }.set()?;
                }
            }
            if small_pages {
                prctl::set_thp_disable(true)?;
            }
            // The back end's own policy does not reach SNP's and TDX's private memory.
            if !nodes.is_empty() {
                numa::interleave(&nodes)?;
            }
            // A signal to the whole job reaches these too, and would end the job without its grace time.
            Ok(SigSet::all().thread_set_mask()?)
        });
    }
    let started = command.current_dir("/").spawn().map(Running);
    started.with_context(|| format!("cannot run {}", command.get_program().to_string_lossy()))
}

/// Hands preload.c the device files. Keep the result until QEMU has started.
fn preload(command: &mut Command, devices: &DeviceFiles) -> Result<File> {
    let (library, mut fds) = (crate::process::preload(command, PRELOAD)?, Vec::new());
    for (path, fd) in devices {
        command.env(format!("TEESCHED_FD_{}", fd.as_raw_fd()), path);
        fds.push(fd.as_raw_fd());
    }
    inherit(command, fds);
    Ok(library)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    /// No file has this name, so QEMU can open it only through the descriptor that it was lent.
    #[test]
    fn a_real_qemu_opens_a_lent_device_even_behind_a_script() {
        let opens = |lent: bool| {
            let mut command = Command::new("/bin/sh");
            command.args(["-c", r#"exec "$0" "$@""#, crate::qemu::runtime::BINARY]);
            command.args(["-machine", "none", "-display", "none", "-monitor", "stdio"]);
            command.args(["-object", "rng-random,id=r,filename=/nonexistent/device"]);
            command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
            let device = ("/nonexistent/device".into(), File::open("/dev/zero").unwrap().into());
            let devices = if lent { vec![device] } else { Vec::new() };
            let _library = preload(&mut command, &devices).unwrap();
            let mut qemu = command.spawn().unwrap();
            let _ = qemu.stdin.as_ref().unwrap().write_all(b"quit\n");
            qemu.wait().unwrap().success()
        };
        assert!(opens(true));
        assert!(!opens(false));
    }
}
