//! A twin's connection to its shim. Gramine reaches the node only through TCP.
//!
//! Any user can connect to a loopback port. So a twin takes the first connection that starts with
//! its secret, and then stops listening.

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{RecvFlags, SendFlags, recv, send};
use rustix::rand::{GetRandomFlags, getrandom};
use subtle::ConstantTimeEq;

use crate::descriptors::Own;
use crate::usage::RECORD_PERIOD;
use crate::wire::{Answer, Invitation, Reply, Request};

/// Enough for most requests to arrive in one call.
const USUAL_BYTES: usize = 1 << 17;
/// Linux writes no more in one call, and a request has little else.
const MAX_BYTES: u64 = 1 << 31;

pub struct Listener {
    socket: TcpListener,
    pub invitation: Invitation,
}

impl Listener {
    pub fn new() -> io::Result<Self> {
        let socket = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        // A connection is then accepted with its first bytes, so a silent one holds nothing up.
        let seconds: libc::c_int = 600;
        // SAFETY: the option's value is a live integer.
        Errno::result(unsafe {
            let (value, size) = ((&raw const seconds).cast(), size_of_val(&seconds) as u32);
            libc::setsockopt(socket.as_raw_fd(), libc::SOL_TCP, libc::TCP_DEFER_ACCEPT, value, size)
        })?;
        let mut secret = [0; 32];
        getrandom(&mut secret, GetRandomFlags::empty())?;
        let invitation = Invitation { port: socket.local_addr()?.port().into(), secret };
        Ok(Self { socket, invitation })
    }

    /// Makes the shim's connection this twin's link. A shim connects before Gramine forks, so this
    /// fails if the parent's twin has ended and nobody has connected.
    pub fn accept(self) -> io::Result<()> {
        loop {
            let mut waits = [
                PollFd::new(self.socket.as_fd(), PollFlags::POLLIN),
                PollFd::new(Own::Birth.fd(), PollFlags::empty()),
            ];
            while poll(&mut waits, PollTimeout::NONE) == Err(Errno::EINTR) {}
            if waits[0].any() != Some(true) {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
            let (stream, _) = self.socket.accept()?;
            let mut secret = [0; 32];
            let is_whole = matches!(recv(&stream, &mut secret, RecvFlags::DONTWAIT), Ok((32, _)));
            if is_whole && secret.ct_eq(&self.invitation.secret).into() {
                set_socket_timeout(&stream, Timeout::Recv, Some(RECORD_PERIOD))?;
                stream.set_nodelay(true)?;
                // The shim closes first. A reset then frees its port, of which a job uses many.
                rustix::net::sockopt::set_socket_linger(&stream, Some(Duration::ZERO))?;
                return Ok(Own::Link.set(&stream)?);
            }
        }
    }
}

/// One request, with its inputs.
pub struct Message<'a> {
    pub request: Request,
    pub inputs: [&'a [u8]; 6],
}

/// The next request, or `None` once the process has ended. It calls `meanwhile` at least once in each
/// [`RECORD_PERIOD`].
pub fn receive(buffer: &mut Vec<u8>, mut meanwhile: impl FnMut()) -> Option<Message<'_>> {
    const HEAD: usize = size_of::<Request>();
    buffer.resize(USUAL_BYTES, 0);
    buffer.shrink_to(16 * USUAL_BYTES);
    let received = fill(buffer, 0, HEAD, &mut meanwhile)?;
    let request: Request = bytemuck::pod_read_unaligned(&buffer[..HEAD]);
    let lengths = request.lengths.map(|length| length.min(MAX_BYTES) as usize);
    let total = HEAD + lengths.iter().sum::<usize>();
    buffer.resize(total.max(USUAL_BYTES), 0);
    fill(buffer, received, total, meanwhile)?;
    let mut rest = &buffer[HEAD..];
    let inputs = lengths.map(|length| {
        let input;
        (input, rest) = rest.split_at(length);
        input
    });
    Some(Message { request, inputs })
}

fn fill(
    buffer: &mut [u8],
    mut have: usize,
    need: usize,
    mut meanwhile: impl FnMut(),
) -> Option<usize> {
    while have < need {
        meanwhile();
        match recv(Own::Link.fd(), &mut buffer[have..], RecvFlags::empty()) {
            Ok((count @ 1.., _)) => have += count,
            Err(rustix::io::Errno::INTR | rustix::io::Errno::AGAIN) => {}
            _ => return None,
        }
    }
    Some(have)
}

/// A reply in the making: room for its head, and then its output.
#[derive(Default)]
pub struct Response {
    bytes: Vec<u8>,
    reply: Reply,
}

impl Response {
    const HEAD: usize = size_of::<Reply>();

    pub fn answer(&mut self, answer: Answer, detail: i64) {
        (self.reply.answer, self.reply.detail) = (answer as i64, detail);
    }

    /// Room for output, of which [`Self::keep`] says how much was used.
    pub fn room(&mut self, size: usize) -> &mut [u8] {
        let start = Self::HEAD + self.reply.length as usize;
        if self.bytes.len() < start + size {
            self.bytes.resize(start + size, 0);
        }
        &mut self.bytes[start..start + size]
    }

    pub fn keep(&mut self, size: usize) {
        self.reply.length += size as u64;
    }

    pub fn push(&mut self, output: &[u8]) {
        self.room(output.len()).copy_from_slice(output);
        self.keep(output.len());
    }

    /// A process that has ended gets no reply, which the next [`receive`] finds out.
    pub fn send(&mut self, result: nix::Result<i64>) {
        if result == Err(Errno::EINTR) {
            self.answer(Answer::Again, 0);
        }
        self.reply.result = result.unwrap_or_else(|error| -(error as i64));
        self.room(0);
        self.bytes[..Self::HEAD].copy_from_slice(bytemuck::bytes_of(&self.reply));
        let mut rest = &self.bytes[..Self::HEAD + self.reply.length as usize];
        while !rest.is_empty() {
            match send(Own::Link.fd(), rest, SendFlags::NOSIGNAL) {
                Ok(count) => rest = &rest[count..],
                Err(rustix::io::Errno::INTR) => {}
                Err(_) => break,
            }
        }
        self.reply = Reply::default();
    }
}
