//! The node's tree as a FUSE file system: each request becomes the same system call on the node.

use std::collections::HashSet;
use std::ffi::CStr;
use std::io;
use std::os::fd::{AsRawFd, IntoRawFd};
use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;
use parking_lot::Mutex;
use rustix::fs::{self, AtFlags, CWD, FileType, Mode, OFlags, Timespec, Timestamps};
use virtiofsd::filesystem::{
    Context, Entry, Extensions, FileSystem, FsOptions, GetxattrReply, ListxattrReply, OpenOptions,
    SetattrValid, SetxattrFlags, ZeroCopyReader, ZeroCopyWriter,
};
use virtiofsd::fuse::{Attr, SetattrIn};
use virtiofsd::read_dir::ReadDir;
use virtiofsd::soft_idmap::Id;

use crate::caller::{creating, drop_privilege};
use crate::handles::{Handles, open_flags};
use crate::locks::Locks;
use crate::nodes::{Nodes, status};
use crate::{Export, fail};

type Opened = (Option<u64>, OpenOptions);
type Created = (Entry, Option<u64>, OpenOptions);

#[derive(Clone)]
pub struct Tree {
    nodes: Arc<Nodes>,
    pub handles: Arc<Handles>,
    pub locks: Arc<Locks>,
    /// The guest's threads whose `sync` is only meant to empty the guest's own cache.
    pub shallow_syncs: Arc<Mutex<HashSet<u32>>>,
}

impl Tree {
    pub fn new(export: &Export) -> io::Result<Self> {
        let nodes = Arc::new(Nodes::new(export)?);
        Ok(Self {
            nodes,
            handles: Arc::default(),
            locks: Arc::default(),
            shallow_syncs: Arc::default(),
        })
    }

    /// Makes a new file, which without a name is `O_TMPFILE`'s.
    pub fn create_file(
        &self,
        caller: Context,
        parent: u64,
        name: Option<&CStr>,
        mode: u32,
        flags: u32,
        umask: u32,
    ) -> io::Result<Created> {
        let (parent, flags) = (self.nodes.writable(parent)?, open_flags(flags));
        let how = if name.is_some() { OFlags::CREATE | OFlags::EXCL } else { OFlags::TMPFILE };
        let (name, mode) = (name.unwrap_or(c"."), Mode::from_raw_mode(mode));
        let file = creating(caller, umask, || fs::openat(&parent.fd, name, flags | how, mode))?;
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        let entry = self.nodes.adopt(Some(&parent), name, fs::open(path, OFlags::PATH, mode)?)?;
        let (handle, options) = self.handles.add(self.nodes.get(entry.inode)?, file.into(), flags);
        Ok((entry, handle, options))
    }

    /// Makes a name in a directory, and looks it up.
    fn make(
        &self,
        caller: Context,
        parent: u64,
        name: &CStr,
        umask: u32,
        call: impl FnOnce(&std::os::fd::OwnedFd) -> rustix::io::Result<()>,
    ) -> io::Result<Entry> {
        let parent = self.nodes.writable(parent)?;
        creating(caller, umask, || call(&parent.fd))?;
        self.nodes.look_up(&parent, name)
    }

    fn sync(&self, handle: u64, data_only: bool) -> io::Result<()> {
        let file = &self.handles.get(handle)?.file;
        if data_only { file.sync_data() } else { file.sync_all() }
    }
}

impl FileSystem for Tree {
    type Inode = u64;
    type Handle = u64;
    type DirIter = ReadDir<Vec<u8>>;

    /// There is no write-back cache: it would lose what others write.
    fn init(&self, _: FsOptions) -> io::Result<FsOptions> {
        Ok(FsOptions::POSIX_ACL
            | FsOptions::DONT_MASK
            | FsOptions::SETXATTR_EXT
            | FsOptions::HANDLE_KILLPRIV_V2
            | FsOptions::POSIX_LOCKS
            | FsOptions::CACHE_SYMLINKS
            | FsOptions::DIRECT_IO_ALLOW_MMAP)
    }

    fn lookup(&self, _: Context, parent: u64, name: &CStr) -> io::Result<Entry> {
        self.nodes.look_up(&*self.nodes.get(parent)?, name)
    }

    fn forget(&self, _: Context, node: u64, count: u64) {
        self.nodes.forget(node, count);
    }

    fn getattr(&self, _: Context, node: u64, _: Option<u64>) -> io::Result<(Attr, Duration)> {
        self.nodes.get(node)?.attributes()
    }

    fn setattr(
        &self,
        _: Context,
        node: u64,
        new: SetattrIn,
        handle: Option<u64>,
        valid: SetattrValid,
    ) -> io::Result<(Attr, Duration)> {
        let (node, has) = (self.nodes.writable(node)?, |part| valid.intersects(part));
        if has(SetattrValid::UID | SetattrValid::GID) {
            let uid = has(SetattrValid::UID).then(|| fs::Uid::from_raw(new.uid.into_inner()));
            let gid = has(SetattrValid::GID).then(|| fs::Gid::from_raw(new.gid.into_inner()));
            fs::chownat(&node.fd, c"", uid, gid, AtFlags::EMPTY_PATH)?;
        }
        if has(SetattrValid::MODE) {
            fs::chmod(node.path(), Mode::from_raw_mode(new.mode))?;
        }
        if has(SetattrValid::SIZE) {
            let file = match handle {
                Some(handle) => self.handles.get(handle)?.file.try_clone()?,
                None => node.open(OFlags::WRONLY)?,
            };
            file.set_len(new.size)?;
            if has(SetattrValid::KILL_SUIDGID) {
                drop_privilege(&file)?;
            }
        } else if has(SetattrValid::ATIME | SetattrValid::MTIME) {
            let time = |given, now, seconds: u64, nanoseconds: u32| Timespec {
                tv_sec: seconds as i64,
                tv_nsec: match (has(given), has(now)) {
                    (_, true) => fs::UTIME_NOW,
                    (true, _) => nanoseconds.into(),
                    _ => fs::UTIME_OMIT,
                },
            };
            let last_access =
                time(SetattrValid::ATIME, SetattrValid::ATIME_NOW, new.atime, new.atimensec);
            let last_modification =
                time(SetattrValid::MTIME, SetattrValid::MTIME_NOW, new.mtime, new.mtimensec);
            let times = Timestamps { last_access, last_modification };
            fs::utimensat(CWD, node.path(), &times, AtFlags::empty())?;
        }
        node.attributes()
    }

    fn readlink(&self, _: Context, node: u64) -> io::Result<Vec<u8>> {
        Ok(fs::readlinkat(&self.nodes.get(node)?.fd, c"", Vec::new())?.into_bytes())
    }

    fn symlink(
        &self,
        caller: Context,
        target: &CStr,
        parent: u64,
        name: &CStr,
        _: Extensions,
    ) -> io::Result<Entry> {
        self.make(caller, parent, name, 0, |folder| fs::symlinkat(target, folder, name))
    }

    fn mknod(
        &self,
        caller: Context,
        parent: u64,
        name: &CStr,
        mode: u32,
        device: u32,
        umask: u32,
        _: Extensions,
    ) -> io::Result<Entry> {
        let (kind, mode) = (FileType::from_raw_mode(mode), Mode::from_raw_mode(mode));
        self.make(caller, parent, name, umask, |at| {
            fs::mknodat(at, name, kind, mode, device.into())
        })
    }

    fn mkdir(
        &self,
        caller: Context,
        parent: u64,
        name: &CStr,
        mode: u32,
        umask: u32,
        _: Extensions,
    ) -> io::Result<Entry> {
        self.make(caller, parent, name, umask, |at| {
            fs::mkdirat(at, name, Mode::from_raw_mode(mode))
        })
    }

    fn link(&self, _: Context, node: u64, parent: u64, name: &CStr) -> io::Result<Entry> {
        let parent = self.nodes.writable(parent)?;
        // A new name would make the file writable.
        let node = self.nodes.writable(node).or_else(|_| fail(libc::EXDEV))?;
        fs::linkat(CWD, node.path(), &parent.fd, name, AtFlags::SYMLINK_FOLLOW)?;
        self.nodes.adopt(Some(&parent), name, node.fd.try_clone()?)
    }

    fn unlink(&self, _: Context, parent: u64, name: &CStr) -> io::Result<()> {
        Ok(fs::unlinkat(&self.nodes.writable(parent)?.fd, name, AtFlags::empty())?)
    }

    fn rmdir(&self, _: Context, parent: u64, name: &CStr) -> io::Result<()> {
        Ok(fs::unlinkat(&self.nodes.writable(parent)?.fd, name, AtFlags::REMOVEDIR)?)
    }

    fn rename(
        &self,
        _: Context,
        from: u64,
        old: &CStr,
        to: u64,
        new: &CStr,
        flags: u32,
    ) -> io::Result<()> {
        let (from, to) = (self.nodes.writable(from)?, self.nodes.writable(to)?);
        Ok(fs::renameat_with(&from.fd, old, &to.fd, new, fs::RenameFlags::from_bits_retain(flags))?)
    }

    fn open(&self, _: Context, node: u64, unprivileged: bool, flags: u32) -> io::Result<Opened> {
        let flags = open_flags(flags);
        let writes = flags.intersects(OFlags::ACCMODE | OFlags::TRUNC);
        let node = if writes { self.nodes.writable(node) } else { self.nodes.get(node) }?;
        // On ESTALE the guest looks the whole path up again, so an open always finds today's file.
        if node.is_trusted() && node.betrays_trust(&status(&node.fd)?) {
            return fail(libc::ESTALE);
        }
        let file = node.open(flags)?;
        if unprivileged {
            drop_privilege(&file)?;
        }
        Ok(self.handles.add(node, file, flags))
    }

    fn create(
        &self,
        caller: Context,
        parent: u64,
        name: &CStr,
        mode: u32,
        unprivileged: bool,
        flags: u32,
        umask: u32,
        _: Extensions,
    ) -> io::Result<Created> {
        let may_exist = flags & libc::O_EXCL as u32 == 0;
        loop {
            match self.create_file(caller, parent, Some(name), mode, flags, umask) {
                Err(error) if may_exist && error.kind() == io::ErrorKind::AlreadyExists => {}
                result => return result,
            }
            // Somebody has made it since the guest looked, and may delete it again.
            let entry = match self.lookup(caller, parent, name) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                found => found?,
            };
            let is_file = entry.attr.mode & libc::S_IFMT == libc::S_IFREG;
            let opened = if is_file {
                self.open(caller, entry.inode, unprivileged, flags)
            } else {
                fail(libc::ESTALE)
            };
            let (handle, options) = opened.inspect_err(|_| self.nodes.forget(entry.inode, 1))?;
            return Ok((entry, handle, options));
        }
    }

    fn read<W: ZeroCopyWriter>(
        &self,
        _: Context,
        _: u64,
        handle: u64,
        mut to: W,
        size: u32,
        offset: u64,
        _: Option<u64>,
        _: u32,
    ) -> io::Result<usize> {
        to.read_from_file_at(&self.handles.get(handle)?.file, size as usize, offset, None)
    }

    fn write<R: ZeroCopyReader>(
        &self,
        _: Context,
        _: u64,
        handle: u64,
        mut from: R,
        size: u32,
        offset: u64,
        _: Option<u64>,
        from_mapping: bool,
        unprivileged: bool,
        flags: u32,
    ) -> io::Result<usize> {
        let handle = self.handles.get(handle)?;
        if unprivileged {
            drop_privilege(&handle.file)?;
        }
        let appends = flags & libc::O_APPEND as u32 != 0 && !from_mapping;
        handle
            .appending(appends, || from.write_to_file_at(&handle.file, size as usize, offset, None))
    }

    fn flush(&self, _: Context, _: u64, handle: u64, owner: u64) -> io::Result<()> {
        let handle = self.handles.get(handle)?;
        // A network file system writes at each close, and reports a full disk then.
        // SAFETY: the descriptor is a new one.
        let closed = Errno::result(unsafe { libc::close(handle.file.try_clone()?.into_raw_fd()) });
        self.locks.closed_by(&handle, owner);
        Ok(closed.map(drop)?)
    }

    fn release(
        &self,
        _: Context,
        _: u64,
        _: u32,
        handle: u64,
        _: bool,
        _: bool,
        _: Option<u64>,
    ) -> io::Result<()> {
        self.handles.remove(handle).map(|handle| self.locks.released(&handle))
    }

    fn fsync(&self, _: Context, _: u64, data_only: bool, handle: u64) -> io::Result<()> {
        self.sync(handle, data_only)
    }

    fn fallocate(
        &self,
        _: Context,
        _: u64,
        handle: u64,
        mode: u32,
        offset: u64,
        length: u64,
    ) -> io::Result<()> {
        let mode = fs::FallocateFlags::from_bits_retain(mode);
        Ok(fs::fallocate(&self.handles.get(handle)?.file, mode, offset, length)?)
    }

    fn lseek(&self, _: Context, _: u64, handle: u64, offset: u64, whence: u32) -> io::Result<u64> {
        // The guest asks only for holes and data.
        let is_hole = whence == libc::SEEK_HOLE as u32;
        let from = if is_hole { fs::SeekFrom::Hole(offset) } else { fs::SeekFrom::Data(offset) };
        Ok(fs::seek(&self.handles.get(handle)?.file, from)?)
    }

    fn copyfilerange(
        &self,
        _: Context,
        _: u64,
        from: u64,
        mut start: u64,
        _: u64,
        to: u64,
        mut at: u64,
        length: u64,
        _: u64,
    ) -> io::Result<usize> {
        let (from, to) = (self.handles.get(from)?, self.handles.get(to)?);
        let (start, at) = (Some(&mut start), Some(&mut at));
        to.appending(false, || {
            Ok(fs::copy_file_range(&from.file, start, &to.file, at, length as usize)?)
        })
    }

    fn statfs(&self, _: Context, node: u64) -> io::Result<libc::statvfs64> {
        let node = self.nodes.get(node)?;
        // SAFETY: it is plain data, and the call fills it in.
        unsafe {
            let mut figures = std::mem::zeroed();
            Errno::result(libc::fstatvfs64(node.fd.as_raw_fd(), &raw mut figures))?;
            Ok(figures)
        }
    }

    fn syncfs(&self, caller: Context, node: u64) -> io::Result<()> {
        if self.shallow_syncs.lock().contains(&(caller.pid as u32)) {
            return Ok(());
        }
        let Ok(root) = self.nodes.get(node)?.open(OFlags::RDONLY) else {
            // It may be entered but not listed.
            fs::sync();
            return Ok(());
        };
        Ok(fs::syncfs(root)?)
    }

    fn setxattr(
        &self,
        _: Context,
        node: u64,
        name: &CStr,
        value: &[u8],
        flags: u32,
        _: SetxattrFlags,
    ) -> io::Result<()> {
        let node = self.nodes.writable(node)?;
        Ok(fs::setxattr(node.path(), name, value, fs::XattrFlags::from_bits_retain(flags))?)
    }

    fn getxattr(&self, _: Context, node: u64, name: &CStr, size: u32) -> io::Result<GetxattrReply> {
        let (node, mut value) = (self.nodes.get(node)?, vec![0; size as usize]);
        let is_acl = name.to_bytes().starts_with(b"system.posix_acl_");
        match fs::getxattr(node.path(), name, &mut value[..]) {
            // Otherwise the guest would fail every access on a file system without ACLs.
            Err(rustix::io::Errno::NOTSUP) if is_acl => fail(libc::ENODATA),
            length if size == 0 => Ok(GetxattrReply::Count(length? as u32)),
            length => Ok(GetxattrReply::Value(value[..length?].into())),
        }
    }

    fn listxattr(&self, _: Context, node: u64, size: u32) -> io::Result<ListxattrReply> {
        let (node, mut names) = (self.nodes.get(node)?, vec![0; size as usize]);
        let length = fs::listxattr(node.path(), &mut names[..])?;
        Ok(if size == 0 {
            ListxattrReply::Count(length as u32)
        } else {
            ListxattrReply::Names(names[..length].into())
        })
    }

    fn removexattr(&self, _: Context, node: u64, name: &CStr) -> io::Result<()> {
        let node = self.nodes.writable(node)?;
        Ok(fs::removexattr(node.path(), name)?)
    }

    fn opendir(&self, _: Context, node: u64, _: u32) -> io::Result<Opened> {
        let node = self.nodes.get(node)?;
        let file = node.open(OFlags::DIRECTORY)?;
        Ok((self.handles.add(node, file, OFlags::RDONLY).0, OpenOptions::empty()))
    }

    fn readdir(
        &self,
        _: Context,
        _: u64,
        handle: u64,
        size: u32,
        offset: u64,
    ) -> io::Result<Self::DirIter> {
        ReadDir::new(&self.handles.get(handle)?.file, offset, vec![0; size as usize])
    }

    fn fsyncdir(&self, _: Context, _: u64, data_only: bool, handle: u64) -> io::Result<()> {
        self.sync(handle, data_only)
    }

    fn releasedir(&self, _: Context, _: u64, _: u32, handle: u64) -> io::Result<()> {
        self.handles.remove(handle).map(drop)
    }
}
