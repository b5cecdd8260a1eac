//! The requests that the virtiofsd crate decodes: each becomes the same system call on the node.

use std::ffi::CStr;
use std::io;
use std::os::fd::AsRawFd;
use std::time::Duration;

use nix::errno::Errno;
use rustix::fs::{self, AtFlags, CWD, FallocateFlags, FileType, Mode, OFlags};
use teesched_protocol::ioctl::WRITE_ERROR;
use virtiofsd::filesystem::{
    Context, Entry, Extensions, FileSystem, FsOptions, GetxattrReply, ListxattrReply, OpenOptions,
    SetattrValid, SetxattrFlags, ZeroCopyWriter,
};
use virtiofsd::fuse::{Attr, ROOT_ID, SetattrIn};
use virtiofsd::read_dir::ReadDir;
use virtiofsd::soft_idmap::Id;

use crate::attributes::{Listing, new_times};
use crate::caller::drop_privilege;
use crate::descriptors::{Kept, made, path, reopen};
use crate::fail;
use crate::handles::open_flags;
use crate::mappings::Mappings;
use crate::tree::{Created, Tree};

type Opened = (Option<u64>, OpenOptions);

impl FileSystem for Tree {
    type Inode = u64;
    type Handle = u64;
    type DirIter = Listing;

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
        self.nodes.look_up(&self.nodes.get(parent)?, name)
    }

    fn forget(&self, _: Context, node: u64, count: u64) {
        self.nodes.forget(node, count);
    }

    fn getattr(&self, _: Context, node: u64, _: Option<u64>) -> io::Result<(Attr, Duration)> {
        let node = self.nodes.get(node)?;
        Ok(node.describe(&self.status(&node)?))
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
        let fd = node.fd()?;
        if has(SetattrValid::UID | SetattrValid::GID) {
            let uid = has(SetattrValid::UID).then(|| fs::Uid::from_raw(new.uid.into_inner()));
            let gid = has(SetattrValid::GID).then(|| fs::Gid::from_raw(new.gid.into_inner()));
            fs::chownat(&fd, c"", uid, gid, AtFlags::EMPTY_PATH)?;
        }
        if has(SetattrValid::MODE) {
            fs::chmod(path(&fd), Mode::from_raw_mode(new.mode))?;
        }
        if has(SetattrValid::SIZE) {
            let file = match handle {
                Some(handle) => self.handles.get(handle)?.file.clone(),
                None => Kept::new(node.open(OFlags::WRONLY)?),
            };
            self.mappings.zeroing(&node, new.size..u64::MAX, || file.lend().set_len(new.size))?;
            if has(SetattrValid::KILL_SUIDGID) {
                drop_privilege(&file.lend())?;
            }
        } else if has(SetattrValid::ATIME | SetattrValid::MTIME) {
            // A page that came later would move the time again.
            self.mappings.fetch(&node);
            fs::utimensat(CWD, path(&fd), &new_times(&new, valid), AtFlags::empty())?;
        }
        Ok(node.describe(&node.status()?))
    }

    fn readlink(&self, _: Context, node: u64) -> io::Result<Vec<u8>> {
        Ok(fs::readlinkat(self.nodes.get(node)?.fd()?, c"", Vec::new())?.into_bytes())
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
        let kind = FileType::from_raw_mode(mode);
        let mode = self.unmasked(caller, &*self.nodes.get(parent)?, mode);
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
        let mode = self.unmasked(caller, &*self.nodes.get(parent)?, mode);
        self.make(caller, parent, name, umask, |at| fs::mkdirat(at, name, mode))
    }

    fn link(&self, _: Context, node: u64, parent: u64, name: &CStr) -> io::Result<Entry> {
        let parent = self.nodes.writable(parent)?;
        // A new name would make the file writable.
        let fd = self.nodes.writable(node).or_else(|_| fail(libc::EXDEV))?.fd()?;
        fs::linkat(CWD, path(&fd), self.nodes.enter(&parent)?, name, AtFlags::SYMLINK_FOLLOW)?;
        self.nodes.adopt(Some(&parent), name, made(fd.try_clone())?)
    }

    fn unlink(&self, _: Context, parent: u64, name: &CStr) -> io::Result<()> {
        let parent = self.nodes.writable(parent)?;
        let folder = self.nodes.enter(&parent)?;
        self.nodes.removing(&parent, name, || fs::unlinkat(&folder, name, AtFlags::empty()))
    }

    fn rmdir(&self, _: Context, parent: u64, name: &CStr) -> io::Result<()> {
        let folder = self.nodes.enter(&*self.nodes.writable(parent)?)?;
        Ok(fs::unlinkat(folder, name, AtFlags::REMOVEDIR)?)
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
        let (source, target) = (self.nodes.enter(&from)?, self.nodes.enter(&to)?);
        let flags = fs::RenameFlags::from_bits_retain(flags);
        let rename = || fs::renameat_with(&source, old, &target, new, flags);
        if flags.is_empty() { self.nodes.removing(&to, new, rename) } else { Ok(rename()?) }
    }

    fn open(&self, _: Context, node: u64, unprivileged: bool, flags: u32) -> io::Result<Opened> {
        let flags = open_flags(flags);
        let writes = flags.intersects(OFlags::ACCMODE | OFlags::TRUNC);
        let node = if writes { self.nodes.writable(node) } else { self.nodes.get(node) }?;
        // On ESTALE the guest looks the whole path up again, so an open always finds today's file.
        if node.is_trusted() && node.betrays_trust(&node.status()?) {
            return fail(libc::ESTALE);
        }
        // The guest does not wait for pages that are on their way here.
        if flags.contains(OFlags::TRUNC) {
            self.mappings.fetch(&node);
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
        let file = self.handles.get(handle)?.file.lend();
        to.read_from_file_at(&file, size as usize, offset, None)
    }

    /// A process loses its locks on a file when it closes any descriptor of it.
    fn flush(&self, _: Context, _: u64, handle: u64, owner: u64) -> io::Result<()> {
        let (handle, is_closer) = (self.handles.get(handle)?, |holder, _| holder == owner);
        if handle.node.locks.has_holder(is_closer) {
            self.mappings.before_unlocking();
        }
        let flushed = Mappings::settling(&handle, || handle.file.flush());
        handle.node.locks.end(is_closer);
        flushed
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
        self.close(handle)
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
        let (handle, mode) = (self.handles.get(handle)?, FallocateFlags::from_bits_retain(mode));
        let allocate = || Ok(fs::fallocate(handle.file.lend(), mode, offset, length)?);
        if mode.intersects(FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE) {
            self.mappings.zeroing(&handle.node, offset..offset.saturating_add(length), allocate)
        } else {
            allocate()
        }
    }

    fn lseek(&self, _: Context, _: u64, handle: u64, offset: u64, whence: u32) -> io::Result<u64> {
        // The guest asks only for holes and data.
        let is_hole = whence == libc::SEEK_HOLE as u32;
        let from = if is_hole { fs::SeekFrom::Hole(offset) } else { fs::SeekFrom::Data(offset) };
        let handle = self.handles.get(handle)?;
        self.mappings.fetch(&handle.node);
        Ok(fs::seek(handle.file.lend(), from)?)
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
        let from = from.file.lend();
        to.appending(false, |to| Ok(fs::copy_file_range(&from, start, to, at, length as usize)?))
    }

    fn statfs(&self, _: Context, node: u64) -> io::Result<libc::statvfs64> {
        let fd = self.nodes.enter(&*self.nodes.get(node)?)?;
        // SAFETY: it is plain data, and the call fills it in.
        unsafe {
            let mut figures = std::mem::zeroed();
            Errno::result(libc::fstatvfs64(fd.as_raw_fd(), &raw mut figures))?;
            Ok(figures)
        }
    }

    fn syncfs(&self, caller: Context, node: u64) -> io::Result<()> {
        if self.shallow_syncs.lock().contains(&(caller.pid as u32)) {
            self.mappings.settle_all();
            return Ok(());
        }
        // The guest's root holds several file systems, and another may be entered but not listed.
        let Some(root) =
            self.nodes.get(node)?.open(OFlags::RDONLY).ok().filter(|_| node != ROOT_ID)
        else {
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
        let fd = self.nodes.writable(node)?.fd()?;
        Ok(fs::setxattr(path(&fd), name, value, fs::XattrFlags::from_bits_retain(flags))?)
    }

    fn getxattr(&self, _: Context, node: u64, name: &CStr, size: u32) -> io::Result<GetxattrReply> {
        let (node, mut value) = (self.nodes.get(node)?, vec![0; size as usize]);
        if name == WRITE_ERROR && size > 0 {
            return Ok(GetxattrReply::Value(Self::write_error(&node)?.to_ne_bytes().into()));
        }
        let is_acl = name.to_bytes().starts_with(b"system.posix_acl_");
        match fs::getxattr(path(&node.fd()?), name, &mut value[..]) {
            // Otherwise the guest would fail every access on a file system without ACLs.
            Err(rustix::io::Errno::NOTSUP) if is_acl => fail(libc::ENODATA),
            length if size == 0 => Ok(GetxattrReply::Count(length? as u32)),
            length => Ok(GetxattrReply::Value(value[..length?].into())),
        }
    }

    fn listxattr(&self, _: Context, node: u64, size: u32) -> io::Result<ListxattrReply> {
        let (node, mut names) = (self.nodes.get(node)?, vec![0; size as usize]);
        let length = fs::listxattr(path(&node.fd()?), &mut names[..])?;
        Ok(if size == 0 {
            ListxattrReply::Count(length as u32)
        } else {
            ListxattrReply::Names(names[..length].into())
        })
    }

    fn removexattr(&self, _: Context, node: u64, name: &CStr) -> io::Result<()> {
        let fd = self.nodes.writable(node)?.fd()?;
        Ok(fs::removexattr(path(&fd), name)?)
    }

    fn opendir(&self, _: Context, node: u64, _: u32) -> io::Result<Opened> {
        let node = self.nodes.get(node)?;
        let file = reopen(self.nodes.enter(&node)?, OFlags::DIRECTORY)?;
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
        let handle = self.handles.get(handle)?;
        let entries = ReadDir::new(&*handle.file.lend(), offset, vec![0; size as usize])?;
        Ok(Listing { entries, inode_mask: handle.node.inode_mask() })
    }

    fn fsyncdir(&self, _: Context, _: u64, data_only: bool, handle: u64) -> io::Result<()> {
        self.sync(handle, data_only)
    }

    fn releasedir(&self, _: Context, _: u64, _: u32, handle: u64) -> io::Result<()> {
        self.close(handle)
    }
}
