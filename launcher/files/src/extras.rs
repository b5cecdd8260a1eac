//! The requests that the virtiofsd crate does not decode: locks, `O_TMPFILE` and `ioctl`.

use std::io;
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use teesched_protocol::ioctl;
use virtiofsd::fuse::{CreateIn, EntryOut, IoctlIn, LkIn, LkOut, Opcode, OpenOut};
use vm_memory::ByteValued;

use crate::fail;
use crate::request::{Request, ioctl_reply};
use crate::tree::Tree;
use crate::waiting::{Waiting, Wish};

/// Gives the request back if it is not one of these.
pub fn handle(request: Request, tree: &Tree, waiting: &Waiting) -> Option<Request> {
    match Opcode::try_from(request.header.opcode) {
        Ok(opcode @ (Opcode::Setlk | Opcode::Setlkw)) => {
            match wish(&request, tree, matches!(opcode, Opcode::Setlkw)) {
                Ok(wish) => waiting.lock(request, wish),
                Err(error) => request.reply(Err(error)),
            }
        }
        Ok(Opcode::Getlk) => request.answer(|request| {
            let Wish { handle, owner, lock, .. } = wish(request, tree, false)?;
            Ok(LkOut { lk: tree.locks.get(&handle, owner, lock)? }.as_slice().into())
        }),
        Ok(Opcode::TmpFile) => request.answer(|request| unnamed_file(request, tree)),
        Ok(Opcode::Ioctl) => {
            if request.body().is_ok_and(|call: IoctlIn| call.cmd == ioctl::WAITERS) {
                waiting.watch(request);
            } else {
                request.answer(|request| Ok(ioctl_reply(control(request, tree, waiting)?, &[])));
            }
        }
        _ => return Some(request),
    }
    None
}

fn wish(request: &Request, tree: &Tree, blocks: bool) -> io::Result<Wish> {
    let LkIn { fh, owner, lk, .. } = request.body()?;
    Ok(Wish { handle: tree.handles.get(fh)?, owner, lock: lk, blocks })
}

fn unnamed_file(request: &Request, tree: &Tree) -> io::Result<Vec<u8>> {
    let CreateIn { flags, mode, umask, .. } = request.body()?;
    let (caller, folder) = (request.header.into(), request.header.nodeid);
    let (entry, handle, options) = tree.create_file(caller, folder, None, mode, flags, umask)?;
    let opened = OpenOut { fh: handle.unwrap_or(0), open_flags: options.bits(), padding: 0 };
    Ok([EntryOut::from(entry).as_slice(), opened.as_slice()].concat())
}

fn control(request: &Request, tree: &Tree, waiting: &Waiting) -> io::Result<i32> {
    let IoctlIn { fh, cmd, arg, .. } = request.body()?;
    match cmd {
        ioctl::FLOCK => {
            let handle = tree.handles.get(fh)?;
            // SAFETY: it takes plain integers.
            let result =
                unsafe { libc::flock(handle.file.as_raw_fd(), arg as i32 | libc::LOCK_NB) };
            handle.node.distrust();
            return Ok(Errno::result(result).map_or_else(|error| error as i32, |_| 0));
        }
        ioctl::INTERRUPT => waiting.interrupt(arg),
        ioctl::SHALLOW_SYNC => {
            let (mut threads, thread) = (tree.shallow_syncs.lock(), request.header.pid);
            let _ = if arg == 1 { threads.insert(thread) } else { threads.remove(&thread) };
        }
        _ => return fail(libc::ENOTTY),
    }
    Ok(0)
}
