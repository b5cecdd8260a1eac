//! Opening, reading and writing.

use std::os::fd::{AsRawFd, IntoRawFd, RawFd};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl, open, openat};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, socket};
use nix::sys::stat::{FileStat, Mode, fstat};
use nix::sys::uio::{pread, pwrite};
use nix::unistd::{Whence, lseek, read, write};
use teesched_common::enclave;

use super::names::Name;
use super::{Twin, waiting};
use crate::descriptors::{Kind, borrow, folder_at};
use crate::paths;
use crate::wire::{Answer, MAX_READ};

/// The C library asks these for names too. They need more than a socket, and it goes on without them.
const OPTIONAL_SERVICES: [&str; 2] = ["/run/systemd", "/run/dbus"];

impl Twin {
    pub(super) fn open(
        &mut self,
        (folder, path): (RawFd, &Path),
        flags: i32,
        mode: u32,
        number: RawFd,
        patience_ms: i64,
    ) -> nix::Result<i64> {
        if self.files.kind(number).is_ok() {
            return await_writer(number, patience_ms);
        }
        // The twin's buffers are not aligned, and the result is the same through the page cache.
        let flags = OFlag::from_bits_retain(flags) - OFlag::O_DIRECT;
        let follows =
            !flags.contains(OFlag::O_NOFOLLOW) && !flags.contains(OFlag::O_CREAT | OFlag::O_EXCL);
        let path = match self.name(folder, path, follows)? {
            Name::Inside(name, descriptor) => {
                self.send_inside(&name, descriptor);
                let reads = !flags.intersects(OFlag::O_ACCMODE | OFlag::O_PATH);
                if let Some(thread) = paths::stat_of(&name).filter(|_| reads) {
                    self.response.answer(Answer::Stat, thread);
                }
                return Ok(0);
            }
            Name::Node(name) => name,
        };
        let (canonical, found) = look_ahead(folder, &path, flags)?;
        if let Some(inside) = self.view.leads_inside(&canonical, self.pid) {
            return Ok(self.send_inside(&inside, None));
        }
        let kind = found.map_or(libc::S_IFREG, |found| found.st_mode & libc::S_IFMT);
        let is_folder = kind == libc::S_IFDIR && !flags.contains(OFlag::O_TMPFILE);
        let is_trusted = !is_folder && self.view.trusted_name(&canonical).is_some();
        self.check_open(&canonical, flags, found.as_ref(), is_trusted)?;

        self.files.make_next(number)?;
        let is_fifo = kind == libc::S_IFIFO;
        let awaits_writer =
            is_fifo && !flags.intersects(OFlag::O_ACCMODE | OFlag::O_NONBLOCK | OFlag::O_PATH);
        // A FIFO's reader must be there while it waits, even between two requests.
        let first = if awaits_writer { flags | OFlag::O_NONBLOCK } else { flags };
        let mode = Mode::from_bits_retain(mode);
        let open = || openat(folder_at(folder), &path, first, mode);
        let opened = waiting::at_most(is_fifo.then_some(patience_ms), open)?.into_raw_fd();
        assert_eq!(opened, number, "it was the lowest free number");
        self.files.insert(number, if is_trusted { Kind::Trusted } else { Kind::of(number)? });
        if awaits_writer {
            fcntl(borrow(number), FcntlArg::F_SETFL(flags))?;
            return await_writer(number, patience_ms);
        }
        Ok(number.into())
    }

    pub(super) fn read(
        &mut self,
        file: RawFd,
        count: usize,
        offset: i64,
        patience_ms: i64,
    ) -> nix::Result<i64> {
        let (kind, file) = (self.files.kind(file)?, borrow(file));
        if kind == Kind::Trusted {
            let from = if offset < 0 { lseek(file, 0, Whence::SeekCur)? } else { offset };
            let count = (fstat(file)?.st_size - from).clamp(0, count as i64);
            let end =
                if offset < 0 { lseek(file, count, Whence::SeekCur)? } else { offset + count };
            self.response.answer(Answer::Claimed, end - count);
            return Ok(count);
        }
        let buffer = self.response.room(count.min(MAX_READ));
        let count = waiting::at_most((kind == Kind::Stream).then_some(patience_ms), || {
            if offset < 0 { read(file, buffer) } else { pread(file, buffer, offset) }
        })?;
        self.response.keep(count);
        if kind == Kind::Stored && count == MAX_READ {
            self.response.answer(Answer::More, 0);
        }
        Ok(count as i64)
    }

    pub(super) fn write(
        &mut self,
        file: RawFd,
        data: &[u8],
        offset: i64,
        patience_ms: i64,
    ) -> nix::Result<i64> {
        let (is_stream, file) = (self.files.kind(file)? == Kind::Stream, borrow(file));
        let count = waiting::at_most(is_stream.then_some(patience_ms), || {
            if offset < 0 { write(file, data) } else { pwrite(file, data, offset) }
        })?;
        if is_stream && count < data.len() {
            self.response.answer(Answer::Again, 0);
        }
        Ok(count as i64)
    }

    pub(super) fn poll(&mut self, entries: &[u8]) -> nix::Result<i64> {
        let count = entries.len() / size_of::<libc::pollfd>();
        let buffer = self.response.room(entries.len());
        buffer.copy_from_slice(entries);
        // SAFETY: the buffer holds this many entries, and the kernel needs no alignment.
        let ready = unsafe { libc::syscall(libc::SYS_poll, buffer.as_mut_ptr(), count, 0) };
        self.response.keep(entries.len());
        Errno::result(ready)
    }

    /// Connects to a name service. Any other socket of the node's would have served the job
    /// natively, so it stops the job.
    pub(super) fn connect(
        &mut self,
        number: RawFd,
        path: &Path,
        is_quick: bool,
    ) -> nix::Result<()> {
        let (canonical, _) = look_ahead(libc::AT_FDCWD, path, OFlag::empty())?;
        if OPTIONAL_SERVICES.iter().any(|service| canonical.starts_with(service)) {
            return Err(Errno::ECONNREFUSED);
        }
        self.files.make_next(number)?;
        let flags = if is_quick { SockFlag::SOCK_NONBLOCK } else { SockFlag::empty() };
        let socket = socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
        connect(socket.as_raw_fd(), &UnixAddr::new(path)?)?;
        if !enclave::is_name_service(&canonical) {
            self.stop(format!(
                "needs the node's socket {}, which an enclave cannot reach; use a VM, or start each \
                 task from outside with `srun --tee`",
                path.display()
            ));
        }
        self.files.insert(socket.into_raw_fd(), Kind::Stream);
        Ok(())
    }
}

/// The rest of opening a FIFO for reading: waits for a writer, unless one has come and gone.
fn await_writer(fifo: RawFd, patience_ms: i64) -> nix::Result<i64> {
    if poll(&mut [PollFd::new(borrow(fifo), PollFlags::POLLIN)], PollTimeout::ZERO)? == 0 {
        let again = format!("/proc/self/fd/{fifo}");
        waiting::at_most(Some(patience_ms), || {
            open(again.as_str(), OFlag::O_RDONLY, Mode::empty())
        })?;
    }
    Ok(fifo.into())
}

/// The canonical path of what an `open` would find or make, and its status if it is there.
fn look_ahead(
    folder: RawFd,
    path: &Path,
    flags: OFlag,
) -> nix::Result<(PathBuf, Option<FileStat>)> {
    let find =
        |path: &Path, flags| openat(folder_at(folder), path, OFlag::O_PATH | flags, Mode::empty());
    match find(path, flags & OFlag::O_NOFOLLOW) {
        Ok(found) => Ok((paths::canonical(found.as_raw_fd())?, Some(fstat(&found)?))),
        Err(Errno::ENOENT) if flags.contains(OFlag::O_CREAT) => {
            let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::ENOENT)?;
            let parent = find(&Path::new(".").join(parent), OFlag::empty())?;
            Ok((paths::canonical(parent.as_raw_fd())?.join(name), None))
        }
        Err(error) => Err(error),
    }
}
