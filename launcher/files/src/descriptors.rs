//! Descriptors that the server keeps.
//!
//! Each process of the job may open as many files as its limit allows, and the server holds them
//! all under that same limit. But the limit counts one table of descriptors, and a thread can have
//! a table of its own. So what does not fit is handed to such a thread, a *shelf*, and is fetched
//! for each use.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::path::PathBuf;
use std::sync::atomic::{AtomicI32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, mpsc};

use nix::sched::{CloneFlags, unshare};
use nix::unistd::close;
use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use rustix::process::{Resource, getrlimit};
use vm_memory::ByteValued;

use crate::{end_job, fail};

/// Room in each table for what the server had open at its start.
const OWN: u64 = 16;
// What a shelf is asked to do. A number, from 0, asks for a copy of that descriptor.
const KEEP: i64 = -1;
const START_SHELF: i64 = -2;
/// Added to a descriptor's number.
const CLOSE: i64 = 1 << 32;

/// How many are kept in the main table.
static AT_HAND: AtomicU64 = AtomicU64::new(0);
static SHELVES: Mutex<Vec<Arc<Shelf>>> = Mutex::new(Vec::new());
/// Stays empty, and starts the others. A new table begins as a copy, and closing the copy of a
/// job's file could use up the error that its last write has left.
static FIRST_SHELF: OnceLock<Shelf> = OnceLock::new();

/// Call it before any file is open.
pub fn prepare() -> io::Result<()> {
    let (ours, theirs) = socket_pair()?;
    start_shelf(&theirs)?;
    let _ = FIRST_SHELF.set(Shelf(ours.into()));
    Ok(())
}

pub fn limit() -> u64 {
    static LIMIT: OnceLock<u64> = OnceLock::new();
    *LIMIT.get_or_init(|| getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX))
}

/// Passes on the result of a call that makes a descriptor. If the server had no room for one, the
/// job would take a file that exists to be missing.
pub fn made<T>(result: Result<T, impl Into<io::Error>>) -> io::Result<T> {
    result.map_err(Into::into).inspect_err(|error| {
        if error.raw_os_error() == Some(libc::EMFILE) {
            no_room(error);
        }
    })
}

fn no_room(error: &io::Error) -> ! {
    end_job(format!("{error}; raise the job's hard limit of {} open files", limit()))
}

pub fn open_at(folder: impl AsFd, name: impl rustix::path::Arg, flags: OFlags) -> io::Result<File> {
    made(rustix::fs::openat(folder, name, flags | OFlags::CLOEXEC, Mode::empty())).map(File::from)
}

/// A path by which calls that take no `O_PATH` descriptor reach this very file.
pub fn path(fd: &impl AsFd) -> String {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd())
}

pub fn reopen(fd: impl AsFd, flags: OFlags) -> io::Result<File> {
    open_at(rustix::fs::CWD, path(&fd), flags)
}

/// The name that a file has now.
pub fn name(fd: impl AsFd) -> io::Result<PathBuf> {
    std::fs::read_link(path(&fd))
}

/// Clones share one descriptor.
#[derive(Clone)]
pub struct Kept(Arc<Whereabouts>);

enum Whereabouts {
    AtHand(File),
    /// With the error, if any, that closing a copy has given since the last flush.
    Shelved(Arc<Shelf>, i64, AtomicI32),
}

impl Kept {
    pub fn new(file: File) -> Self {
        // The other half is for the requests in progress.
        let room = (limit() / 2).saturating_sub(OWN);
        let one_more = |count| (count < room).then_some(count + 1);
        Self(Arc::new(if AT_HAND.fetch_update(Relaxed, Relaxed, one_more).is_ok() {
            Whereabouts::AtHand(file)
        } else {
            let shelf = shelf_with_room().unwrap_or_else(|error| no_room(&error));
            let (number, _) = shelf.ask(KEEP, Some(file.as_fd()));
            Whereabouts::Shelved(shelf, number, 0.into())
        }))
    }

    pub fn lend(&self) -> Lent {
        let copy = match &*self.0 {
            Whereabouts::AtHand(_) => None,
            Whereabouts::Shelved(on, number, _) => on.ask(*number, None).1.map(File::from),
        };
        Lent { kept: self.clone(), copy }
    }

    /// Does what a `close` would, but for closing. A network file system writes at each close, and
    /// reports a full disk then.
    pub fn flush(&self) -> io::Result<()> {
        match &*self.0 {
            Whereabouts::AtHand(file) => Ok(close(made(file.try_clone())?)?),
            Whereabouts::Shelved(.., error) => {
                drop(self.lend());
                Some(error.swap(0, Relaxed)).filter(|code| *code != 0).map_or(Ok(()), fail)
            }
        }
    }
}

impl Drop for Whereabouts {
    fn drop(&mut self) {
        match self {
            Self::AtHand(_) => drop(AT_HAND.fetch_sub(1, Relaxed)),
            Self::Shelved(on, number, _) => drop(on.ask(CLOSE + *number, None)),
        }
    }
}

/// A kept file, for one use.
pub struct Lent {
    kept: Kept,
    copy: Option<File>,
}

impl Deref for Lent {
    type Target = File;

    fn deref(&self) -> &File {
        match (&*self.kept.0, &self.copy) {
            (Whereabouts::AtHand(file), _) | (_, Some(file)) => file,
            _ => unreachable!("a shelf has lost a descriptor"),
        }
    }
}

impl AsFd for Lent {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.deref().as_fd()
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        if let (Some(Err(code)), Whereabouts::Shelved(.., error)) =
            (self.copy.take().map(close), &*self.kept.0)
        {
            error.store(code as i32, Relaxed);
        }
    }
}

/// The socket that leads to one.
struct Shelf(Mutex<OwnedFd>);

impl Shelf {
    fn ask(&self, what: i64, fd: Option<BorrowedFd>) -> (i64, Option<OwnedFd>) {
        let socket = self.0.lock();
        send(&*socket, what, fd).and_then(|()| receive(&*socket)).unwrap_or_else(|e| no_room(&e))
    }
}

/// Each descriptor on a shelf holds one reference to it.
fn shelf_with_room() -> io::Result<Arc<Shelf>> {
    let mut shelves = SHELVES.lock();
    let has_room = |shelf: &&Arc<Shelf>| Arc::strong_count(shelf) as u64 + OWN < limit();
    if let Some(shelf) = shelves.iter().rfind(has_room) {
        return Ok(Arc::clone(shelf));
    }
    let (ours, theirs) = socket_pair()?;
    FIRST_SHELF.get().ok_or(Errno::MFILE)?.ask(START_SHELF, Some(theirs.as_fd()));
    let shelf = Arc::new(Shelf(ours.into()));
    shelves.push(Arc::clone(&shelf));
    Ok(shelf)
}

fn start_shelf(socket: &OwnedFd) -> io::Result<()> {
    let (number, (report, unshared)) = (socket.as_raw_fd(), mpsc::channel());
    std::thread::Builder::new().spawn(move || {
        let outcome = unshare(CloneFlags::CLONE_FILES);
        if report.send(outcome).is_ok() && outcome.is_ok() {
            // SAFETY: it is this thread's own copy.
            let socket = unsafe { OwnedFd::from_raw_fd(number) };
            let Err(error) = be_a_shelf(&socket);
            no_room(&error);
        }
    })?;
    Ok(unshared.recv().map_err(io::Error::other)??)
}

fn be_a_shelf(socket: &OwnedFd) -> io::Result<std::convert::Infallible> {
    let mut held = HashMap::new();
    loop {
        match receive(socket)? {
            (KEEP, Some(fd)) => {
                let number = i64::from(fd.as_raw_fd());
                held.insert(number, fd);
                send(socket, number, None)
            }
            (START_SHELF, Some(fd)) => start_shelf(&fd).and_then(|()| send(socket, 0_i64, None)),
            (what @ CLOSE.., _) => {
                held.remove(&(what - CLOSE));
                send(socket, 0_i64, None)
            }
            (number, _) => send(socket, 0_i64, held.get(&number).map(AsFd::as_fd)),
        }?;
    }
}

fn socket_pair() -> io::Result<(OwnedFd, OwnedFd)> {
    let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
    Ok(rustix::net::socketpair(family, kind, SocketFlags::CLOEXEC, None)?)
}

/// Sends a number over a Unix socket, with a copy of `fd`.
pub fn send(socket: impl AsFd, number: impl ByteValued, fd: Option<BorrowedFd>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut rights, bytes) = (SendAncillaryBuffer::new(&mut space), number.as_slice());
    if fd.is_some() {
        rights.push(SendAncillaryMessage::ScmRights(fd.as_slice()));
    }
    rustix::net::sendmsg(socket, &[IoSlice::new(bytes)], &mut rights, SendFlags::empty())?;
    Ok(())
}

pub fn receive<T: ByteValued + Default>(socket: impl AsFd) -> io::Result<(T, Option<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut rights, mut number) = (RecvAncillaryBuffer::new(&mut space), T::default());
    let heard = rustix::io::retry_on_intr(|| {
        let buffers = &mut [IoSliceMut::new(number.as_mut_slice())];
        rustix::net::recvmsg(&socket, buffers, &mut rights, RecvFlags::CMSG_CLOEXEC)
    })?;
    if heard.flags.contains(ReturnFlags::CTRUNC) {
        return fail(libc::EMFILE);
    }
    let fd = rights.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
        _ => None,
    });
    Ok((number, fd))
}
