//! QEMU and its file server: started deaf to signals, and ended with their keeper.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use teesched_common::site::FileSharing;
use teesched_protocol::{Boot, Limit};

use super::files::{ninep, virtiofs};
use super::machine::{Machine, Sockets};
use crate::node::numa;
use crate::process::{inherit, read_only_copy};

/// Device files by their path, open.
pub type Devices = Vec<(PathBuf, OwnedFd)>;

const PRELOAD: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/preload.so"));
const CONSOLE_LINES: usize = 80;

pub struct Qemu {
    child: Running,
    server: Option<Running>,
    /// Yields the last lines of their messages and the guest's console.
    console: JoinHandle<VecDeque<String>>,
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
    /// Both processes die with the calling thread. `server_ended` is called from another.
    pub fn start(
        machine: &Machine,
        boot: &Boot,
        [guest, monitor]: [UnixStream; 2],
        devices: &Devices,
        server_ended: impl FnOnce() + Send + 'static,
    ) -> Result<Self> {
        let (console, console_end) = os_pipe::pipe()?;
        let mut libraries = vec![PRELOAD];
        let (mut server, mut files) = (None, None);
        if machine.file_sharing == FileSharing::NineP {
            libraries.push(ninep::PRELOAD);
        } else {
            let (mut command, connection) = virtiofs::server(boot, machine.mem_mib)?;
            let (mut alive, alive_end) = os_pipe::pipe()?;
            command.stdout(alive_end).stderr(console_end.try_clone()?);
            (server, files) = (Some(spawn(command.env_clear(), machine)?), Some(connection));
            thread::spawn(move || {
                let _ = io::copy(&mut alive, &mut io::sink());
                server_ended();
            });
        }

        let [guest, monitor] = [&guest, &monitor].map(AsRawFd::as_raw_fd);
        let sockets = Sockets { guest, monitor, files: files.as_ref().map(AsRawFd::as_raw_fd) };
        let mut command = Command::new(&machine.runtime.binary);
        command.args(machine.arguments(sockets)?).env_clear();
        command.stdin(Stdio::null()).stdout(console_end.try_clone()?).stderr(console_end);
        inherit(&mut command, [guest, monitor].into_iter().chain(sockets.files).collect());
        let _libraries = preload(&mut command, &libraries, devices)?;
        let child = spawn(&mut command, machine)?;
        Ok(Self { child, server, console: thread::spawn(|| last_lines(console)) })
    }

    /// Ends QEMU, and adds to `fault` what it, the file server or the guest's kernel last said.
    pub fn explain(self, fault: &anyhow::Error) -> anyhow::Error {
        let Self { mut child, mut server, console } = self;
        // Its sockets close a moment before it can be waited for.
        thread::sleep(Duration::from_millis(200));
        let ended = |process: &mut Running| process.0.try_wait().ok().flatten();
        // The server ends by itself once QEMU has.
        let (culprit, status) = match (ended(&mut child), server.as_mut().and_then(ended)) {
            (None, Some(status)) => ("the guest's file server", Some(status)),
            (status, _) => ("QEMU", status),
        };
        drop((child, server));
        let said = console.join().unwrap_or_default();
        let telling = |mark: &str| said.iter().find(|line| line.contains(mark));
        let cause = telling("teesched-init: ").or(telling("Kernel panic")).or(said.back());
        match (status.and_then(|status| status.signal()), cause) {
            (Some(libc::SIGKILL), _) => {
                anyhow!("{fault}: {culprit} was killed, perhaps for want of memory; raise --mem")
            }
            (_, Some(cause)) => anyhow!("{fault}: {cause}"),
            (_, None) => anyhow!("{fault}, and {culprit} gave no reason; run `teesched doctor`"),
        }
    }
}

fn spawn(command: &mut Command, machine: &Machine) -> Result<Running> {
    let (nodes, limits) = (machine.nodes.clone(), Limit::all()?);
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

/// Adds these libraries, and hands preload.c the devices. Keep the result until QEMU has started.
fn preload(command: &mut Command, libraries: &[&[u8]], devices: &Devices) -> Result<Vec<File>> {
    let copy = |library: &&[u8]| read_only_copy("preload.so", library);
    let libraries = libraries.iter().map(copy).collect::<io::Result<Vec<_>>>()?;
    let mut fds: Vec<_> = libraries.iter().map(AsRawFd::as_raw_fd).collect();
    let paths: Vec<_> = fds.iter().map(|fd| format!("/proc/self/fd/{fd}")).collect();
    command.env("LD_PRELOAD", paths.join(":"));
    for (path, fd) in devices {
        command.env(format!("TEESCHED_FD_{}", path.display()), fd.as_raw_fd().to_string());
        fds.push(fd.as_raw_fd());
    }
    inherit(command, fds);
    Ok(libraries)
}

fn last_lines(console: impl Read) -> VecDeque<String> {
    let (mut console, mut lines) = (BufReader::new(console), VecDeque::new());
    let mut bytes = Vec::new();
    while let Ok(1..) = console.by_ref().take(400).read_until(b'\n', &mut bytes) {
        let line = String::from_utf8_lossy(&bytes).replace(char::is_control, "");
        bytes.clear();
        if lines.len() == CONSOLE_LINES {
            lines.pop_front();
        }
        lines.extend(Some(line).filter(|line| !line.trim().is_empty()));
    }
    lines
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    /// No file has this name, so QEMU can open it only through the descriptor that it was lent.
    #[test]
    fn a_real_qemu_opens_a_lent_device() {
        let opens = |lent: bool| {
            let mut command = Command::new(crate::qemu::runtime::BINARY);
            command.args(["-machine", "none", "-display", "none", "-monitor", "stdio"]);
            command.args(["-object", "rng-random,id=r,filename=/nonexistent/device"]);
            command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
            let device = ("/nonexistent/device".into(), File::open("/dev/zero").unwrap().into());
            let devices = if lent { vec![device] } else { Vec::new() };
            let _library = preload(&mut command, &[PRELOAD], &devices).unwrap();
            let mut qemu = command.spawn().unwrap();
            let _ = qemu.stdin.as_ref().unwrap().write_all(b"quit\n");
            qemu.wait().unwrap().success()
        };
        assert!(opens(true));
        assert!(!opens(false));
    }
}
