//! The requests that the virtiofsd crate does not decode, or of which it hides what matters here.

use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::Relaxed;

use nix::errno::Errno;
use teesched_protocol::ioctl;
use virtiofsd::fuse::{
    CreateIn, EntryOut, IoctlIn, LkIn, LkOut, Opcode, OpenOut, READ_LOCKOWNER, ReadIn, WRITE_CACHE,
    WRITE_KILL_PRIV, WriteIn, WriteOut,
};
use vm_memory::ByteValued;

use crate::caller::drop_privilege;
use crate::node::TRUST;
use crate::request::{Request, ioctl_reply};
use crate::tree::Tree;
use crate::wishes::Wish;
use crate::{appends, attributes, fail};

/// The body of the reply, or None if the request is not one of these.
pub fn answer(request: &Request, tree: &Tree) -> io::Result<Option<Vec<u8>>> {
    let body = match request.opcode() {
        Some(Opcode::Read) => return read_for_cache(request, tree),
        Some(Opcode::Write) => write(request, tree)?,
        Some(Opcode::Setlk) => lock(request, tree, false)?,
        Some(Opcode::Setlkw) => lock(request, tree, true)?,
        Some(Opcode::Getlk) => LkOut { lk: wish(request, tree, false)?.test()? }.as_slice().into(),
        Some(Opcode::TmpFile) => unnamed_file(request, tree)?,
        Some(Opcode::Ioctl) => control(request, tree)?,
        None if request.header.opcode == attributes::STATX => {
            let node = tree.nodes.get(request.header.nodeid)?;
            let mut status = tree.status(&node)?;
            status.stx_ino ^= node.inode_mask();
            attributes::extended(status, node.lifetime(&status))
        }
        _ => return Ok(None),
    };
    Ok(Some(body))
}

fn read_for_cache(request: &Request, tree: &Tree) -> io::Result<Option<Vec<u8>>> {
    let ReadIn { fh, offset, size, read_flags, .. } = request.body()?;
    // Only a read into a process's own memory names an owner.
    if read_flags & READ_LOCKOWNER != 0 {
        tree.mappings.before_reading(fh, request.header.pid, offset, size);
        return Ok(None);
    }
    let handle = Some(tree.handles.get(fh)?).filter(|handle| !handle.node.is_trusted());
    handle.map(|handle| tree.mappings.read(&handle, offset, size as usize)).transpose()
}

fn write(request: &Request, tree: &Tree) -> io::Result<Vec<u8>> {
    let WriteIn { fh, offset, size, write_flags, flags, .. } = request.body()?;
    let (handle, mut data) = (tree.handles.get(fh)?, request.data());
    let written = if write_flags & WRITE_CACHE != 0 {
        let mut bytes = Vec::with_capacity(size as usize);
        data.read_to_end(&mut bytes)?;
        tree.mappings.write_back(&handle, offset, &bytes);
        bytes.len()
    } else {
        if write_flags & WRITE_KILL_PRIV != 0 {
            drop_privilege(&handle.file.lend())?;
        }
        if flags & libc::O_APPEND as u32 != 0 {
            appends::append(request, offset, &handle, &tree.errands)?
        } else {
            tree.mappings.writing(&handle.node, offset..offset + u64::from(size), || {
                handle.appending(false, |to| data.write_to_file_at(to, size as usize, offset, None))
            })?
        }
    };
    Ok(WriteOut { size: written as u32, padding: 0 }.as_slice().into())
}

fn wish(request: &Request, tree: &Tree, blocks: bool) -> io::Result<Wish> {
    let LkIn { fh, owner, lk, .. } = request.body()?;
    Ok(Wish { handle: tree.handles.get(fh)?, owner, lock: lk, blocks })
}

fn lock(request: &Request, tree: &Tree, blocks: bool) -> io::Result<Vec<u8>> {
    let wish = wish(request, tree, blocks)?;
    // Who locks a file expects it to change, so what the guest has cached must expire first.
    if wish.handle.node.distrust() {
        std::thread::sleep(TRUST + TRUST / 50);
    }
    if wish.may_release() {
        tree.mappings.before_unlocking();
    }
    tree.waiting.lock(&request.header, &wish)?;
    if wish.acquires() {
        tree.after_locking(&wish.handle.node);
    }
    Ok(Vec::new())
}

/// Returns 0 or the error number.
fn flock(tree: &Tree, handle: u64, operation: i32) -> io::Result<i32> {
    let (handle, kind) = (tree.handles.get(handle)?, operation & !libc::LOCK_NB);
    if handle.has_used_flock.swap(true, Relaxed) && kind != libc::LOCK_EX {
        tree.mappings.before_unlocking();
    }
    let file = handle.file.lend();
    // SAFETY: it takes plain integers.
    let outcome = Errno::result(unsafe { libc::flock(file.as_raw_fd(), kind | libc::LOCK_NB) });
    handle.node.distrust();
    if outcome.is_ok() && kind != libc::LOCK_UN {
        tree.after_locking(&handle.node);
    }
    Ok(outcome.map_or_else(|error| error as i32, |_| 0))
}

fn unnamed_file(request: &Request, tree: &Tree) -> io::Result<Vec<u8>> {
    let CreateIn { flags, mode, umask, .. } = request.body()?;
    let (caller, folder) = (request.header.into(), request.header.nodeid);
    let (entry, handle, options) = tree.create_file(caller, folder, None, mode, flags, umask)?;
    let opened = OpenOut { fh: handle.unwrap_or(0), open_flags: options.bits(), padding: 0 };
    Ok([EntryOut::from(entry).as_slice(), opened.as_slice()].concat())
}

fn control(request: &Request, tree: &Tree) -> io::Result<Vec<u8>> {
    let IoctlIn { fh, cmd, arg, .. } = request.body()?;
    let (mut result, mut data) = (0, Vec::new());
    match cmd {
        ioctl::FLOCK => result = flock(tree, fh, arg as i32)?,
        ioctl::WAITERS => {
            let waiters = tree.waiting.list();
            data.extend(waiters.iter().flat_map(ByteValued::as_slice));
            result = waiters.len() as i32;
        }
        ioctl::INTERRUPT => tree.waiting.interrupt(arg),
        ioctl::SHALLOW_SYNC => {
            let (mut threads, thread) = (tree.shallow_syncs.lock(), request.header.pid);
            let _ = if arg == 1 { threads.insert(thread) } else { threads.remove(&thread) };
        }
        ioctl::ERRAND => teesched_protocol::send(&mut data, &tree.errands.next())?,
        ioctl::DONE => tree.errands.done((arg >> 32) as u32, arg as u32),
        _ => return fail(libc::ENOTTY),
    }
    Ok(ioctl_reply(result, &data))
}
