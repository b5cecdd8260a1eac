//! The node's tree as the guest holds it, and the steps that several requests share.

use std::collections::HashSet;
use std::ffi::CStr;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rustix::fs::{self, FileType, Mode, OFlags, Statx};
use teesched_protocol::ioctl::Errand;
use virtiofsd::filesystem::{Context, Entry, OpenOptions};

use crate::caller::creating;
use crate::descriptors::{Lent, made, path, reopen};
use crate::errands::Errands;
use crate::handles::{Handles, open_flags};
use crate::mappings::Mappings;
use crate::node::Node;
use crate::nodes::Nodes;
use crate::places::Places;
use crate::waiting::Waiting;
use crate::{Export, appends};

pub type Created = (Entry, Option<u64>, OpenOptions);

#[derive(Clone)]
pub struct Tree {
    pub nodes: Arc<Nodes>,
    pub handles: Arc<Handles>,
    pub waiting: Arc<Waiting>,
    pub errands: Arc<Errands>,
    pub mappings: Arc<Mappings>,
    /// The guest's threads whose `sync` is only meant to empty the guest's own cache.
    pub shallow_syncs: Arc<Mutex<HashSet<u32>>>,
}

impl Tree {
    pub fn new(export: &Export) -> io::Result<Self> {
        let (places, handles) = (Arc::new(Places::new(export.queue_size)), Arc::default());
        let errands = Arc::new(Errands::new(Arc::clone(&places)));
        Ok(Self {
            nodes: Arc::new(Nodes::new(export)?),
            mappings: Mappings::start(Arc::clone(&errands), Arc::clone(&handles))?,
            waiting: Arc::new(Waiting::new(places)),
            handles,
            errands,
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
        let (name, mode) = (name.unwrap_or(c"."), self.unmasked(caller, &parent, mode));
        let folder = self.nodes.enter(&parent)?;
        let file = made(creating(caller, umask, || fs::openat(&folder, name, flags | how, mode)))?;
        let entry = self.nodes.adopt(Some(&parent), name, reopen(&file, OFlags::PATH)?)?;
        let (handle, options) = self.handles.add(self.nodes.get(entry.inode)?, file.into(), flags);
        Ok((entry, handle, options))
    }

    /// A new file's mode. A default ACL overrides the umask, which a submount has applied already.
    pub fn unmasked(&self, caller: Context, parent: &Node, mode: u32) -> Mode {
        let has_default_acl = |folder: Lent| {
            fs::getxattr(path(&folder), c"system.posix_acl_default", &mut [0_u8; 0]).is_ok()
        };
        let is_masked = parent.is_in_submount
            && parent.volume().has_acls
            && parent.fd().is_ok_and(has_default_acl);
        let ask =
            || self.errands.ask(&self.errands.needed_place(), Errand::Mode(caller.pid as u32));
        Mode::from_raw_mode(if is_masked { mode | ask() } else { mode })
    }

    /// Makes a name in a directory, and looks it up.
    pub fn make(
        &self,
        caller: Context,
        parent: u64,
        name: &CStr,
        umask: u32,
        call: impl FnOnce(&Lent) -> rustix::io::Result<()>,
    ) -> io::Result<Entry> {
        let parent = self.nodes.writable(parent)?;
        let folder = self.nodes.enter(&parent)?;
        creating(caller, umask, || call(&folder))?;
        self.nodes.look_up(&parent, name)
    }

    pub fn sync(&self, handle: u64, data_only: bool) -> io::Result<()> {
        let handle = self.handles.get(handle)?;
        let file = handle.file.lend();
        Mappings::settling(&handle, || if data_only { file.sync_data() } else { file.sync_all() })
    }

    /// An OFD lock, like one by `flock`, lasts until its file's last close.
    pub fn close(&self, id: u64) -> io::Result<()> {
        let (handle, is_through_it) = (self.handles.get(id)?, |_, first| first == id);
        if let Some(append) = handle.long_append.lock().take() {
            append.finish(&handle);
        }
        if handle.has_used_flock.load(Relaxed) || handle.node.locks.has_holder(is_through_it) {
            self.mappings.before_unlocking();
        }
        Mappings::settle(&handle);
        handle.node.locks.end(is_through_it);
        self.handles.remove(&handle);
        self.mappings.closed(&handle.node);
        Ok(())
    }

    /// The job must see what the lock's last holder has written, to any file.
    pub fn after_locking(&self, locked: &Node) {
        self.mappings.refresh_data();
        appends::catch_up(locked, &self.handles, &self.errands);
    }

    pub fn status(&self, node: &Node) -> io::Result<Statx> {
        let status = node.status()?;
        // `tar --sparse` takes a file without blocks to hold only zeros.
        let looks_empty = status.stx_blocks == 0 && status.stx_size > 0;
        if looks_empty && self.mappings.fetch(node) { node.status() } else { Ok(status) }
    }

    /// The error number that opening a file for writing, or adding to a directory, would give.
    pub fn write_error(node: &Node) -> io::Result<i32> {
        if !matches!(node.kind, FileType::RegularFile | FileType::Directory) {
            return Ok(0);
        }
        Ok(match fs::access(path(&node.fd()?), fs::Access::WRITE_OK) {
            Err(error) => error.raw_os_error(),
            Ok(()) if node.is_writable() => 0,
            Ok(()) => libc::EROFS,
        })
    }
}
