//! The serial port: the guest's only way to its launcher.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;

use nix::poll::{PollFd, PollFlags, poll};
use teesched_protocol::sealed::{ByteBuf, FromGuest, Notice};
use teesched_protocol::{receive, send};

pub const GONE: &str = "the launcher has gone";

pub struct Host(pub File);

impl Host {
    pub fn tell(&self, message: &FromGuest) -> io::Result<()> {
        send(&self.0, message)
    }

    pub fn ask(&self, message: &FromGuest) -> io::Result<Vec<u8>> {
        self.tell(message)?;
        receive(&self.0).map(ByteBuf::into_vec)
    }

    /// Waits so long for a notice.
    pub fn notice(&self, milliseconds: u8) -> io::Result<Option<Notice>> {
        if poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], milliseconds)? == 0 {
            return Ok(None);
        }
        let mut byte = [0];
        (&self.0).read_exact(&mut byte).map(|()| Some(byte[0].into()))
    }

    /// After this the guest can ask again, and take no notice for an answer.
    pub fn end_notices(&self) -> io::Result<()> {
        self.tell(&FromGuest::EndNotices)?;
        while self.notice(u8::MAX)? != Some(Notice::Last) {}
        Ok(())
    }

    /// A connection to whatever the launcher says is the broker.
    pub fn broker(&self) -> impl Read + Write {
        Stream { host: self, message: FromGuest::ToBroker, unread: VecDeque::new() }
    }

    pub fn result(&self) -> impl Write + Send {
        Stream { host: self, message: FromGuest::Result, unread: VecDeque::new() }
    }
}

struct Stream<'a> {
    host: &'a Host,
    message: fn(ByteBuf) -> FromGuest,
    unread: VecDeque<u8>,
}

impl Write for Stream<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.host.tell(&(self.message)(bytes.to_vec().into())).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Read for Stream<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        if self.unread.is_empty() {
            self.unread = self.host.ask(&FromGuest::Listen)?.into();
        }
        self.unread.read(bytes)
    }
}
