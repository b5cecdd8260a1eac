//! Carrying frames between a guest and the other nodes, and noticing when one of those is lost.
//!
//! A connection has QEMU's own framing: a 32-bit big-endian length, and that many bytes. The
//! length's top bit marks a message between the keepers.

use std::collections::BTreeSet;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{array, thread};

use serde::{Deserialize, Serialize};
use teesched_common::receipt::{Member, PublicKey, Roster};
use teesched_protocol::{Nodes, receive, send};

const HEADER: usize = 4;
const MESSAGE: u32 = 1 << 31;
/// QEMU's `NET_BUFSIZE`.
const MAX_BYTES: usize = 68 << 10;
/// A keeper says something this often.
const BEAT: Duration = Duration::from_secs(1);
/// A node is lost after this many beats of silence. None is counted while the job is suspended.
const SILENCE: u32 = 20;

#[derive(Debug, Clone, Serialize, Deserialize, thiserror::Error)]
#[error("the guest on node {node} was lost: {why}")]
pub struct Lost {
    pub node: String,
    pub why: String,
}

#[derive(Clone, Serialize, Deserialize)]
enum Message {
    Beat,
    Key(PublicKey),
    Ready,
    Done { out_of_memory: bool },
    Lost(Lost),
}

/// What a keeper must act on.
pub enum News {
    /// The tasks at this place have ended, so that guest may go without being missed.
    Done {
        place: usize,
        out_of_memory: bool,
    },
    Lost(Lost),
}

struct Heard {
    /// By place.
    keys: Vec<Option<PublicKey>>,
    /// Their places, this guest's too.
    ready: BTreeSet<usize>,
}

pub struct Link {
    pub nodes: Nodes,
    /// Each of the others has a queue, so that a node which is stuck holds up no message to the rest.
    queues: Vec<Sender<(Message, Sender<()>)>>,
    heard: Arc<(Mutex<Heard>, Condvar)>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Link {
    /// `guest` is QEMU's socket, and `connections` are by place.
    pub fn start(
        nodes: Nodes,
        connections: Vec<Option<TcpStream>>,
        guest: UnixStream,
        report: impl Fn(News) + Clone + Send + 'static,
    ) -> io::Result<Self> {
        let keys = vec![None; nodes.list.len()];
        let heard = Arc::new((Mutex::new(Heard { keys, ready: BTreeSet::new() }), Condvar::new()));
        let to_guest = Arc::new(Mutex::new(guest.try_clone()?));
        let (mut queues, mut writers) = (Vec::new(), Vec::new());
        for (place, connection) in connections.into_iter().enumerate() {
            let Some(connection) = connection else {
                writers.push(None);
                continue;
            };
            connection.set_nodelay(true).and(connection.set_read_timeout(Some(BEAT)))?;
            let (writer, (queue, waiting)) =
                (Arc::new(Mutex::new(connection.try_clone()?)), mpsc::channel());
            writers.push(Some(Arc::clone(&writer)));
            queues.push(queue);
            thread::spawn(move || speak(&waiting, &writer));
            let peer = Peer { place, to_guest: Arc::clone(&to_guest), heard: Arc::clone(&heard) };
            let (node, report) = (nodes.list[place].name.clone(), report.clone());
            thread::spawn(move || {
                let why = peer.listen(&connection, &report);
                // That frees any thread that is writing to it.
                let _ = connection.shutdown(Shutdown::Both);
                why.map(|why| report(News::Lost(Lost { node, why: why.into() })))
            });
        }
        thread::spawn(move || forward(guest, &writers));
        Ok(Self { nodes, queues, heard })
    }

    /// Tells the others this guest's key, and returns every guest's.
    pub fn exchange_keys(&self, own: PublicKey) -> Vec<PublicKey> {
        self.tell(&Message::Key(own));
        lock(&self.heard.0).keys[self.nodes.own] = Some(own);
        self.wait(|heard| heard.keys.iter().all(Option::is_some))
            .keys
            .iter()
            .flatten()
            .copied()
            .collect()
    }

    pub fn tell_ready(&self) {
        lock(&self.heard.0).ready.insert(self.nodes.own);
        self.tell(&Message::Ready);
    }

    /// Returns once the other guests are ready.
    pub fn await_others(&self) {
        drop(self.wait(|heard| heard.ready.len() == self.nodes.list.len()));
    }

    /// A node whose guest is not ready, if this one is.
    pub fn awaited(&self) -> Option<String> {
        let ready = &lock(&self.heard.0).ready;
        let late = self.nodes.others().find(|place| !ready.contains(place))?;
        ready.contains(&self.nodes.own).then(|| self.nodes.list[late].name.clone())
    }

    /// Call it once the keys have been exchanged.
    pub fn roster(&self) -> Roster {
        let heard = lock(&self.heard.0);
        let keys = self.nodes.list.iter().zip(heard.keys.iter().flatten());
        let guests = keys.map(|(node, key)| Member { node: node.name.clone(), key: *key });
        Roster { own: self.nodes.own as u32, guests: guests.collect() }
    }

    pub fn tell_done(&self, out_of_memory: bool) {
        self.tell(&Message::Done { out_of_memory });
    }

    pub fn tell_lost(&self, lost: &Lost) {
        let why = lost.why.chars().take(MAX_BYTES / 8).collect();
        self.tell(&Message::Lost(Lost { node: lost.node.clone(), why }));
    }

    /// Waits a moment for it to leave, since this process may be about to end.
    fn tell(&self, message: &Message) {
        let (pending, sent) = mpsc::channel();
        for queue in &self.queues {
            let _ = queue.send((message.clone(), pending.clone()));
        }
        drop(pending);
        let _ = sent.recv_timeout(2 * BEAT);
    }

    fn wait(&self, is_enough: impl Fn(&Heard) -> bool) -> MutexGuard<'_, Heard> {
        let (heard, changed) = &*self.heard;
        changed
            .wait_while(lock(heard), |heard| !is_enough(heard))
            .unwrap_or_else(PoisonError::into_inner)
    }
}

/// Sends each message, and then drops what came with it.
fn speak(queued: &Receiver<(Message, Sender<()>)>, writer: &Mutex<TcpStream>) -> io::Result<()> {
    loop {
        let (message, _pending) = match queued.recv_timeout(BEAT) {
            Ok((message, pending)) => (message, Some(pending)),
            Err(RecvTimeoutError::Timeout) => (Message::Beat, None),
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        };
        write(&lock(writer), &message)?;
    }
}

fn write(mut to: &TcpStream, message: &Message) -> io::Result<()> {
    let mut body = Vec::new();
    send(&mut body, message)?;
    let header = (MESSAGE | body.len() as u32).to_be_bytes();
    to.write_all(&[&header[..], &body].concat())
}

/// For a keeper that will get no link: tells one that has started its own why.
pub(super) fn give_up(other: &TcpStream, lost: Lost) {
    let _ = write(other, &Message::Lost(lost));
}

/// Cuts a stream into frames and messages. Most cost one read and no copy, unlike with a `BufReader`.
struct Frames<R> {
    from: R,
    buffer: Vec<u8>,
    unread: Range<usize>,
}

impl<R: Read> Frames<R> {
    fn new(from: R) -> Self {
        Self { from, buffer: vec![0; HEADER + MAX_BYTES], unread: 0..0 }
    }

    /// The next one with its header, and whether it is a message.
    fn next(&mut self) -> io::Result<(&[u8], bool)> {
        self.fill(HEADER)?;
        let number = u32::from_be_bytes(array::from_fn(|at| self.buffer[self.unread.start + at]));
        let bytes = HEADER + (number & !MESSAGE) as usize;
        self.fill(bytes)?;
        self.unread.start += bytes;
        Ok((&self.buffer[self.unread.start - bytes..self.unread.start], number & MESSAGE != 0))
    }

    /// Fails for more than the buffer holds.
    fn fill(&mut self, bytes: usize) -> io::Result<()> {
        while self.unread.len() < bytes {
            self.buffer.copy_within(self.unread.clone(), 0);
            self.unread = 0..self.unread.len();
            match self.from.read(&mut self.buffer[self.unread.end..]) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(more) => self.unread.end += more,
                // A suspension ends a read that has a timeout.
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

/// Passes the guest's frames on until it ends.
fn forward(guest: UnixStream, writers: &[Option<Arc<Mutex<TcpStream>>>]) {
    let mut frames = Frames::new(guest);
    while let Ok((frame, false)) = frames.next() {
        let place = Nodes::destination(&frame[HEADER..]);
        if let Some(writer) = place.and_then(|place| writers.get(place)?.as_ref()) {
            // Its reader tells of a failure.
            let _ = lock(writer).write_all(frame);
        }
    }
}

struct Peer {
    place: usize,
    to_guest: Arc<Mutex<UnixStream>>,
    heard: Arc<(Mutex<Heard>, Condvar)>,
}

impl Peer {
    /// Returns why the node is lost, unless it had said that it was done.
    fn listen(&self, connection: &TcpStream, report: &impl Fn(News)) -> Option<&'static str> {
        let (mut frames, mut is_done) = (Frames::new(Patient(connection)), false);
        let error = loop {
            let message = match frames.next() {
                Ok((frame, false)) => {
                    // The keeper learns by itself that its own guest has gone.
                    let _ = lock(&self.to_guest).write_all(frame);
                    continue;
                }
                Ok((message, true)) => receive(&message[HEADER..]),
                Err(error) => Err(error),
            };
            match message {
                Ok(Message::Beat) => continue,
                Ok(Message::Key(key)) => {
                    lock(&self.heard.0).keys[self.place].get_or_insert(key);
                }
                Ok(Message::Ready) => {
                    lock(&self.heard.0).ready.insert(self.place);
                }
                Ok(Message::Done { out_of_memory }) => {
                    is_done = true;
                    report(News::Done { place: self.place, out_of_memory });
                }
                Ok(Message::Lost(lost)) => report(News::Lost(lost)),
                Err(error) => break error,
            }
            self.heard.1.notify_all();
        };
        (!is_done).then_some(match error.kind() {
            io::ErrorKind::TimedOut => "the node no longer answers; submit the job again",
            _ => "its launcher was ended; submit the job again",
        })
    }
}

/// A connection that fails once it has been silent for too long.
struct Patient<'a>(&'a TcpStream);

impl Read for Patient<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let is_silence = |error: &io::Error| error.kind() == io::ErrorKind::WouldBlock;
        let mut attempts = (0..SILENCE).map(|_| self.0.read(buffer));
        let heard = attempts.find(|attempt| !attempt.as_ref().is_err_and(is_silence));
        heard.unwrap_or_else(|| Err(io::ErrorKind::TimedOut.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(bytes: usize) -> Vec<u8> {
        (bytes as u32).to_be_bytes().into_iter().chain((0..bytes).map(|at| at as u8)).collect()
    }

    #[test]
    fn frames_come_whole_wherever_a_read_ends_and_one_too_long_is_an_error() {
        let sent = [frame(3), frame(MAX_BYTES), frame(0), frame(65_000), frame(MAX_BYTES + 1)];
        let stream = sent.concat();
        for cut in [0, 2, 7, 9, 4000, MAX_BYTES + 13, MAX_BYTES + 20] {
            let mut frames = Frames::new(stream[..cut].chain(&stream[cut..]));
            for frame in &sent[..4] {
                assert_eq!(frames.next().unwrap(), (&frame[..], false));
            }
            assert!(frames.next().is_err());
        }
    }
}
