//! The QEMU process: started deaf to signals, and ended with the launcher.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use teesched_protocol::Limit;

use super::machine::{Machine, Sockets};
use crate::node::numa;
use crate::process::read_only_copy;

/// Device files by their path, open.
pub type Devices = Vec<(PathBuf, OwnedFd)>;

const PRELOAD: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/preload.so"));
const CONSOLE_LINES: usize = 80;

pub struct Qemu {
    child: Child,
    /// Yields the last lines of QEMU's messages and the guest's console.
    console: Option<JoinHandle<VecDeque<String>>>,
}

impl Qemu {
    pub fn start(
        machine: &Machine,
        guest: UnixStream,
        monitor: UnixStream,
        devices: &Devices,
    ) -> Result<Self> {
        let sockets = Sockets { guest: guest.as_raw_fd(), monitor: monitor.as_raw_fd() };
        let (console, console_end) = os_pipe::pipe()?;
        let mut command = Command::new(&machine.runtime.binary);
        command.args(machine.arguments(sockets)?).env_clear().current_dir("/");
        command.stdin(Stdio::null()).stdout(console_end.try_clone()?).stderr(console_end);
        inherit(&mut command, vec![sockets.guest, sockets.monitor]);
        let _library = preload(&mut command, devices)?;

        let (nodes, limits) = (machine.nodes.clone(), Limit::all()?);
        // SAFETY: the closure only makes system calls.
        unsafe {
            command.pre_exec(move || {
                prctl::set_pdeathsig(Signal::SIGKILL)?;
                // QEMU holds all of the job's open files and memory in one process.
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
                // A signal to the whole job reaches QEMU too, and would end the job without its grace time.
                Ok(SigSet::all().thread_set_mask()?)
            });
        }
        let child = command
            .spawn()
            .with_context(|| format!("cannot run {}", machine.runtime.binary.display()))?;
        drop((guest, monitor));
        Ok(Self { child, console: Some(thread::spawn(|| last_lines(console))) })
    }

    /// Ends QEMU, and adds to `fault` what QEMU or the guest's kernel last said.
    pub fn explain(mut self, fault: &anyhow::Error) -> anyhow::Error {
        // Its sockets close a moment before it can be waited for.
        thread::sleep(Duration::from_millis(200));
        let status = self.child.try_wait().ok().flatten();
        self.end();
        let said = self.console.take().and_then(|reader| reader.join().ok()).unwrap_or_default();
        let telling = |mark: &str| said.iter().find(|line| line.contains(mark));
        let cause = telling("teesched-init: ").or(telling("Kernel panic")).or(said.back());
        match (status.and_then(|status| status.signal()), cause) {
            (Some(libc::SIGKILL), _) => {
                anyhow!("{fault}: QEMU was killed, perhaps for want of memory; raise --mem")
            }
            (_, Some(cause)) => anyhow!("{fault}: {cause}"),
            (_, None) => anyhow!("{fault}, and QEMU gave no reason; run `teesched doctor`"),
        }
    }

    fn end(&mut self) {
        // Waiting matters: the guest's key slot is free only once QEMU has gone.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for Qemu {
    fn drop(&mut self) {
        self.end();
    }
}

fn inherit(command: &mut Command, fds: Vec<RawFd>) {
    // SAFETY: the closure only makes system calls.
    unsafe {
        command.pre_exec(move || {
            for fd in &fds {
                nix::Error::result(libc::fcntl(*fd, libc::F_SETFD, 0))?;
            }
            Ok(())
        });
    }
}

/// Adds preload.c, and hands it these devices. Keep the result until the command has started.
fn preload(command: &mut Command, devices: &Devices) -> Result<File> {
    let library = read_only_copy("preload.so", PRELOAD)?;
    command.env("LD_PRELOAD", format!("/proc/self/fd/{}", library.as_raw_fd()));
    let mut fds = vec![library.as_raw_fd()];
    for (path, fd) in devices {
        command.env(format!("TEESCHED_FD_{}", path.display()), fd.as_raw_fd().to_string());
        fds.push(fd.as_raw_fd());
    }
    inherit(command, fds);
    Ok(library)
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
            let _library = preload(&mut command, &devices).unwrap();
            let mut qemu = command.spawn().unwrap();
            let _ = qemu.stdin.as_ref().unwrap().write_all(b"quit\n");
            qemu.wait().unwrap().success()
        };
        assert!(opens(true));
        assert!(!opens(false));
    }
}
