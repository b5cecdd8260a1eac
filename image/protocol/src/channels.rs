//! Many byte streams over the guest's one port. Each joins a socket on one side to a socket on the
//! other, and a slow reader holds up only its own.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use nix::sys::socket::{Shutdown, shutdown};
use serde::{Deserialize, Serialize};

use crate::{CHUNK_BYTES, Link, receive};

/// How many chunks of a channel may be on their way.
const WINDOW: usize = 8;

/// What a channel leads to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Service {
    /// In the guest: [`crate::ToGuest`] and [`crate::ToHost`].
    Task,
    /// In the guest: whatever listens on this TCP port.
    Port(u16),
    /// On the node: a [`crate::slurm::Call`] and its replies.
    Commands,
    /// In the guest: ends the job's steps, and answers with [`crate::StepsEnded`].
    EndSteps,
    /// On the node, for one task: the scheduler's end of its [`crate::Pmi`].
    Pmi,
}

#[derive(Clone, Copy)]
pub enum Side {
    Host,
    Guest,
}

#[derive(Serialize, Deserialize)]
enum Frame {
    Open(Service),
    /// Empty at the end.
    Data(#[serde(with = "serde_bytes")] Vec<u8>),
    /// A chunk has been passed on, so another may be sent.
    Taken,
    /// Nobody reads this channel any more.
    Unread,
}

struct Channel {
    socket: Arc<File>,
    chunks: Sender<Vec<u8>>,
    taken: Sender<()>,
}

pub struct Channels {
    port: Link<(u64, Frame)>,
    open: Mutex<HashMap<u64, Channel>>,
    /// One side takes the even numbers, and the other the odd.
    next: AtomicU64,
}

/// Forgets its channel once both directions have ended.
struct Carrier {
    channels: Arc<Channels>,
    id: u64,
    socket: Arc<File>,
}

impl Channels {
    pub fn new(port: impl Into<OwnedFd>, side: Side) -> Arc<Self> {
        Arc::new(Self {
            port: Link::new(port),
            open: Mutex::default(),
            next: AtomicU64::new(side as u64),
        })
    }

    /// Channels whose port is a stream inside other messages. `carry` is given each chunk that is
    /// for the other side, and the other side's are to be written to the returned socket.
    pub fn nested(
        side: Side,
        carry: impl Fn(Vec<u8>) + Send + 'static,
        accept: impl Fn(Service) -> io::Result<OwnedFd> + Send + 'static,
    ) -> io::Result<(Arc<Self>, UnixStream)> {
        let (port, outer) = UnixStream::pair()?;
        let (channels, mut outgoing) = (Self::new(port, side), outer.try_clone()?);
        let running = Arc::clone(&channels);
        thread::spawn(move || running.run(accept));
        thread::spawn(move || {
            let mut chunk = vec![0; CHUNK_BYTES];
            while let Ok(count @ 1..) = outgoing.read(&mut chunk) {
                carry(chunk[..count].into());
            }
        });
        Ok((channels, outer))
    }

    /// Joins `socket` to a service of the other side.
    pub fn connect(self: &Arc<Self>, service: Service, socket: impl Into<OwnedFd>) {
        let id = self.next.fetch_add(2, Ordering::Relaxed);
        self.attach(id, socket.into(), Some(service));
    }

    /// Carries the channels until the port fails. `accept` gives the socket for each channel that
    /// the other side opens, and must not wait.
    pub fn run(self: &Arc<Self>, accept: impl Fn(Service) -> io::Result<OwnedFd>) {
        let mut port = BufReader::new(&self.port.socket);
        while let Ok((id, frame)) = receive::<(u64, Frame)>(&mut port) {
            if let Frame::Open(service) = frame {
                let closed = |_| UnixStream::pair().map(|(socket, _)| socket.into());
                if let Ok(socket) = accept(service).or_else(closed) {
                    self.attach(id, socket, None);
                }
            } else if let Some(channel) = self.table().get(&id) {
                match frame {
                    Frame::Data(bytes) => drop(channel.chunks.send(bytes)),
                    Frame::Taken => drop(channel.taken.send(())),
                    _ => drop(shutdown(channel.socket.as_raw_fd(), Shutdown::Read)),
                }
            }
        }
        self.table().clear();
    }

    fn table(&self) -> MutexGuard<'_, HashMap<u64, Channel>> {
        self.open.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn attach(self: &Arc<Self>, id: u64, socket: OwnedFd, opening: Option<Service>) {
        let socket = Arc::new(File::from(socket));
        let ((chunks, arrived), (taken, receipts)) = (mpsc::channel(), mpsc::channel());
        self.table().insert(id, Channel { socket: Arc::clone(&socket), chunks, taken });
        if let Some(service) = opening {
            self.port.send(&(id, Frame::Open(service)));
        }
        let outwards = Arc::new(Carrier { channels: Arc::clone(self), id, socket });
        let inwards = Arc::clone(&outwards);
        thread::spawn(move || outwards.send_all(&receipts));
        thread::spawn(move || inwards.deliver_all(&arrived));
    }
}

impl Carrier {
    fn send_all(&self, receipts: &Receiver<()>) {
        let mut chunk = vec![0; CHUNK_BYTES];
        for sent in 0.. {
            let count = (&*self.socket).read(&mut chunk).unwrap_or(0);
            if sent >= WINDOW && receipts.recv().is_err() {
                break;
            }
            self.channels.port.send(&(self.id, Frame::Data(chunk[..count].into())));
            if count == 0 {
                break;
            }
        }
    }

    fn deliver_all(&self, arrived: &Receiver<Vec<u8>>) {
        for chunk in arrived.iter().take_while(|chunk| !chunk.is_empty()) {
            if (&*self.socket).write_all(&chunk).is_err() {
                self.channels.port.send(&(self.id, Frame::Unread));
            }
            self.channels.port.send(&(self.id, Frame::Taken));
        }
        let _ = shutdown(self.socket.as_raw_fd(), Shutdown::Write);
    }
}

impl Drop for Carrier {
    fn drop(&mut self) {
        self.channels.table().remove(&self.id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A host whose guest echoes on port 1, never reads port 2, and has nothing else.
    fn host() -> Arc<Channels> {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let (host, guest) = (Channels::new(ours, Side::Host), Channels::new(theirs, Side::Guest));
        thread::spawn(move || {
            guest.run(|service| {
                let (near, far) = UnixStream::pair()?;
                match service {
                    Service::Port(1) => drop(thread::spawn(move || io::copy(&mut &far, &mut &far))),
                    Service::Port(2) => std::mem::forget(far),
                    _ => return Err(io::ErrorKind::NotFound.into()),
                }
                Ok(near.into())
            });
        });
        let running = Arc::clone(&host);
        thread::spawn(move || running.run(|_| Err(io::ErrorKind::NotFound.into())));
        host
    }

    fn connect(host: &Arc<Channels>, port: u16) -> UnixStream {
        let (ours, theirs) = UnixStream::pair().unwrap();
        host.connect(Service::Port(port), theirs);
        ours
    }

    #[test]
    fn a_stalled_channel_holds_up_no_other() {
        let host = host();
        let mut stalled = connect(&host, 2);
        stalled.set_write_timeout(Some(std::time::Duration::from_millis(100))).unwrap();
        assert!(stalled.write_all(&vec![0; 16 << 20]).is_err());

        let sent: Vec<u8> = (0..3_000_000_u32).map(|n| (n % 251) as u8).collect();
        let (echo, mut heard) = (connect(&host, 1), Vec::new());
        thread::scope(|scope| {
            scope.spawn(|| {
                (&echo).write_all(&sent).unwrap();
                echo.shutdown(std::net::Shutdown::Write).unwrap();
            });
            (&echo).read_to_end(&mut heard).unwrap();
        });
        assert!(heard == sent);
    }

    #[test]
    fn a_channel_to_nothing_is_closed_both_ways() {
        let mut refused = connect(&host(), 3);
        assert_eq!(refused.read(&mut [0]).unwrap(), 0);
        assert!(refused.write_all(&vec![0; 64 << 20]).is_err());
    }
}
