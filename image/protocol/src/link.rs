//! A socket or port on which several threads send messages.

use std::fs::File;
use std::marker::PhantomData;
use std::os::fd::OwnedFd;
use std::sync::Mutex;

pub struct Link<Message> {
    /// One thread at a time may receive from it.
    pub socket: File,
    sending: Mutex<PhantomData<Message>>,
}

impl<Message: serde::Serialize> Link<Message> {
    pub fn new(socket: impl Into<OwnedFd>) -> Self {
        Self { socket: socket.into().into(), sending: Mutex::default() }
    }

    /// If the other side has gone, receiving says so.
    pub fn send(&self, message: &Message) {
        let _whole_message = self.sending.lock();
        let _ = crate::send(&self.socket, message);
    }
}
