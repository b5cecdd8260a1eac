//! A supervisor's line to its task's launcher.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::sync::Mutex;

use teesched_protocol::{ToGuest, ToHost};

pub struct Link {
    socket: File,
    sending: Mutex<()>,
}

impl Link {
    pub fn on_stdin() -> io::Result<&'static Self> {
        let socket = io::stdin().as_fd().try_clone_to_owned()?.into();
        Ok(Box::leak(Box::new(Self { socket, sending: Mutex::new(()) })))
    }

    /// If the launcher has gone, receiving says so.
    pub fn send(&self, message: &ToHost) {
        let _whole_message = self.sending.lock();
        let _ = teesched_protocol::send(&self.socket, message);
    }

    /// One thread at a time may receive.
    pub fn receive(&self) -> io::Result<ToGuest> {
        teesched_protocol::receive(&self.socket)
    }
}
