//! The serial port: the guest's only way to its launcher.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Write};

use teesched_protocol::sealed::{ByteBuf, FromGuest};
use teesched_protocol::{receive, send};

pub struct Host(pub File);

impl Host {
    pub fn tell(&self, message: &FromGuest) -> io::Result<()> {
        send(&self.0, message)
    }

    pub fn ask(&self, message: &FromGuest) -> io::Result<Vec<u8>> {
        self.tell(message)?;
        receive(&self.0).map(ByteBuf::into_vec)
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
