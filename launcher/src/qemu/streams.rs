//! The launcher's own stdin, stdout and stderr, which stand for the job's.

use std::io::{self, IsTerminal};
use std::os::fd::AsFd;

use nix::errno::Errno;
use nix::sys::stat::{fstat, stat};
use nix::sys::termios::{self, SetArg, Termios};
use nix::unistd;
use teesched_protocol::{CHUNK_BYTES, Stream, Streams, Window};

use crate::process::write_all;

pub fn kind() -> Streams {
    let identity = |file: nix::sys::stat::FileStat| (file.st_dev, file.st_ino);
    let input = fstat(io::stdin()).map(identity);
    let (output, errors) = (fstat(io::stdout()).map(identity), fstat(io::stderr()).map(identity));
    // Reading a terminal from the background would stop the launcher.
    let in_background =
        unistd::tcgetpgrp(io::stdin()).is_ok_and(|group| group != unistd::getpgrp());
    if io::stdin().is_terminal() && !in_background && input == output && output == errors {
        return Streams::Terminal(window());
    }
    let no_input = in_background || input.is_err() || input == stat("/dev/null").map(identity);
    Streams::Pipes { input: !no_input, merged: output == errors }
}

pub fn window() -> Window {
    let mut size = libc::winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the request writes one winsize, or nothing.
    unsafe { libc::ioctl(libc::STDIN_FILENO, libc::TIOCGWINSZ, &raw mut size) };
    Window { rows: size.ws_row, columns: size.ws_col }
}

/// What stdin holds now, which is empty at its end. `None` if it has nothing after all.
pub fn read() -> Option<Vec<u8>> {
    let mut chunk = vec![0; CHUNK_BYTES];
    match unistd::read(io::stdin(), &mut chunk) {
        Err(Errno::EAGAIN | Errno::EINTR) => return None,
        count => chunk.truncate(count.unwrap_or(0)),
    }
    Some(chunk)
}

pub fn write(stream: Stream, bytes: &[u8]) -> nix::Result<()> {
    let (stdout, stderr) = (io::stdout(), io::stderr());
    write_all(if stream == Stream::Stdout { stdout.as_fd() } else { stderr.as_fd() }, bytes)
}

/// While this lives, keys go to the guest's terminal untouched.
pub struct RawTerminal(Termios);

impl RawTerminal {
    pub fn enter() -> nix::Result<Self> {
        let saved = termios::tcgetattr(io::stdin())?;
        let mut raw = saved.clone();
        termios::cfmakeraw(&mut raw);
        termios::tcsetattr(io::stdin(), SetArg::TCSADRAIN, &raw)?;
        Ok(Self(saved))
    }
}

impl Drop for RawTerminal {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), SetArg::TCSADRAIN, &self.0);
    }
}
