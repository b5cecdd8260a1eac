//! The job's stdin, stdout and stderr, carried to and from the launcher.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::fchown;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::pty::{Winsize, openpty};
use teesched_protocol::{CHUNK_BYTES, Stream, Streams, Task, ToHost, Window};

use super::Link;

/// By stream: the launcher can no longer write it.
static CLOSED: [AtomicBool; 2] = [const { AtomicBool::new(false) }; 2];

/// The supervisor's ends of the streams.
#[derive(Default)]
pub struct Ends {
    input: Option<Sender<Vec<u8>>>,
    terminal: Option<File>,
}

pub struct Connected {
    /// The job's descriptors 0, 1 and 2.
    pub job: [OwnedFd; 3],
    pub ends: Ends,
    /// Each ends when all of its stream has been sent.
    pub pumps: Vec<JoinHandle<()>>,
}

pub fn connect(task: &Task, link: &'static Link) -> io::Result<Connected> {
    let mut ends = Ends::default();
    let mut pumps = Vec::new();
    // The job may reopen its streams as /dev/stdout and the like, so they must be its own.
    let own = |fd: OwnedFd| fchown(&fd, Some(task.uid), Some(task.gid)).map(|()| fd);
    let job = match task.streams {
        Streams::Terminal(window) => {
            let pty = openpty(&size(window), None)?;
            for fd in [&pty.master, &pty.slave] {
                fcntl(fd, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
            }
            let (master, slave) = (File::from(pty.master), own(pty.slave)?);
            pumps.push(pump(master.try_clone()?, Stream::Stdout, link));
            ends.input = Some(feed(master.try_clone()?, link));
            ends.terminal = Some(master);
            [slave.try_clone()?, slave.try_clone()?, slave]
        }
        Streams::Pipes { input, merged } => {
            let mut output = |stream| {
                let (reader, writer) = os_pipe::pipe()?;
                pumps.push(pump(reader, stream, link));
                own(writer.into())
            };
            let stdout = output(Stream::Stdout)?;
            let stderr = if merged { stdout.try_clone()? } else { output(Stream::Stderr)? };
            let stdin = if input {
                let (reader, writer) = os_pipe::pipe()?;
                ends.input = Some(feed(writer, link));
                own(reader.into())?
            } else {
                File::open("/dev/null")?.into()
            };
            [stdin, stdout, stderr]
        }
    };
    Ok(Connected { job, ends, pumps })
}

impl Ends {
    pub fn input(&self, bytes: Vec<u8>) {
        // The job is free to close its stdin.
        let _ = self.input.as_ref().map(|feeder| feeder.send(bytes));
    }

    pub fn resize(&self, window: Window) {
        if let Some(terminal) = &self.terminal {
            // SAFETY: the request reads one winsize.
            unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCSWINSZ, &size(window)) };
        }
    }
}

/// Makes the job's writes to this stream fail, as they do when a pipe's reader has gone.
pub fn close(stream: Stream) {
    CLOSED[stream as usize].store(true, Ordering::Relaxed);
}

fn size(window: Window) -> Winsize {
    Winsize { ws_row: window.rows, ws_col: window.columns, ws_xpixel: 0, ws_ypixel: 0 }
}

fn pump(mut from: impl Read + Send + 'static, to: Stream, link: &'static Link) -> JoinHandle<()> {
    thread::spawn(move || {
        let mut chunk = vec![0; CHUNK_BYTES];
        while let Ok(count @ 1..) = from.read(&mut chunk) {
            if CLOSED[to as usize].load(Ordering::Relaxed) {
                break;
            }
            link.send(&ToHost::Output(to, chunk[..count].into()));
        }
    })
}

fn feed(mut to: impl Write + Send + 'static, link: &'static Link) -> Sender<Vec<u8>> {
    let (sender, chunks) = mpsc::channel::<Vec<u8>>();
    thread::spawn(move || {
        link.send(&ToHost::WantInput);
        for chunk in chunks {
            if chunk.is_empty() || to.write_all(&chunk).is_err() {
                break;
            }
            link.send(&ToHost::WantInput);
        }
    });
    sender
}
