//! The table of the files that the guest knows of, and how a name leads to one.

use std::collections::{HashMap, HashSet};
use std::ffi::{CStr, CString};
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::fs::{CWD, FileType, OFlags};
use virtiofsd::filesystem::Entry;
use virtiofsd::fuse::ROOT_ID;

use crate::descriptors::{self, Kept, Lent, open_at};
use crate::identity::{Found, Identity, Mount, Volumes};
use crate::node::{Node, TRUST};
use crate::{Export, fail};

/// The guest unmounts whatever lies on a name that it finds changed, so it must not look.
const FOR_GOOD: Duration = Duration::from_secs(u32::MAX as u64);
/// The guest keeps trusted names until it is short of memory, and each costs a descriptor here.
const MAX_TRUSTED: u64 = 50_000;
/// Apptainer prefers this setuid helper where it exists, and setuid does not work in a guest.
const HIDDEN: &CStr = c"starter-suid";

#[derive(Clone, PartialEq, Eq, Hash)]
enum Key {
    File(Identity, Mount),
    /// A parent and a name. What is mounted there must stay the node that the guest first saw.
    Automount(u64, CString),
}

struct Known {
    node: Arc<Node>,
    key: Key,
    /// How many times the guest was given it.
    references: u64,
}

#[derive(Default)]
struct Table {
    by_id: HashMap<u64, Known>,
    by_key: HashMap<Key, Vec<u64>>,
    last_id: u64,
}

impl Table {
    fn ids(&self, key: &Key) -> &[u64] {
        self.by_key.get(key).map_or(&[], Vec::as_slice)
    }
}

pub struct Nodes {
    table: Mutex<Table>,
    volumes: Volumes,
    /// Open, so that no other directory can take one's inode number.
    shares: HashMap<Identity, Kept>,
    covered: HashSet<Identity>,
    max_trusted: usize,
}

impl Nodes {
    pub fn new(export: &Export) -> io::Result<Self> {
        let volumes = Volumes::default();
        // The first device keeps its inode numbers.
        volumes.examine(File::open("/")?)?;
        let find = |path: &PathBuf, flags| {
            let found = volumes.examine(open_at(CWD, path, OFlags::PATH | flags).ok()?).ok()?;
            Some((found.identity, found.fd))
        };
        let covered = export.covered.iter().filter_map(|path| find(path, OFlags::empty()));
        let nodes = Self {
            table: Mutex::new(Table { last_id: ROOT_ID - 1, ..Table::default() }),
            shares: export.writable.iter().filter_map(|at| find(at, OFlags::DIRECTORY)).collect(),
            covered: covered.map(|(identity, _)| identity).collect(),
            max_trusted: MAX_TRUSTED.min(descriptors::limit() / 4) as usize,
            volumes,
        };
        nodes.adopt(None, c"", File::open("/")?)?;
        Ok(nodes)
    }

    pub fn get(&self, id: u64) -> io::Result<Arc<Node>> {
        let table = self.table.lock();
        table.by_id.get(&id).map_or_else(|| fail(libc::ESTALE), |known| Ok(Arc::clone(&known.node)))
    }

    pub fn writable(&self, id: u64) -> io::Result<Arc<Node>> {
        self.get(id).and_then(|node| if node.is_writable() { Ok(node) } else { fail(libc::EROFS) })
    }

    pub fn enter(&self, folder: &Node) -> io::Result<Lent> {
        folder.entered(&self.volumes)
    }

    /// Without `O_DIRECTORY`, which would wake the automounter.
    fn open_name(&self, parent: &Node, name: &CStr) -> io::Result<File> {
        open_at(self.enter(parent)?, name, OFlags::PATH | OFlags::NOFOLLOW)
    }

    pub fn look_up(&self, parent: &Arc<Node>, name: &CStr) -> io::Result<Entry> {
        if name == HIDDEN && !parent.is_writable() {
            return fail(libc::ENOENT);
        }
        self.adopt(Some(parent), name, self.open_name(parent, name)?)
    }

    /// Gives the guest one more reference to a file, which is open with `O_PATH`.
    pub fn adopt(&self, parent: Option<&Arc<Node>>, name: &CStr, file: File) -> io::Result<Entry> {
        let found = self.volumes.examine(file)?;
        let key = self.key(parent, name, &found);
        let node = loop {
            // Comparing files may be slow, so the table is free meanwhile.
            let (seen, same) = self.search(&key, &found);
            let mut table = self.table.lock();
            if table.ids(&key) != seen {
                continue;
            }
            if let Some(known) = same.and_then(|node| table.by_id.get_mut(&node.id)) {
                known.references += 1;
                break Arc::clone(&known.node);
            }
            table.last_id += 1;
            let (id, has_room) = (table.last_id, table.by_id.len() < self.max_trusted);
            let node = Arc::new(Node::new(id, parent, name, &found, has_room));
            table.by_key.entry(key.clone()).or_default().push(id);
            table.by_id.insert(id, Known { node: Arc::clone(&node), key, references: 1 });
            break node;
        };
        node.refresh(&found);
        if parent.is_some_and(|up| up.is_writable()) || self.shares.contains_key(&found.identity) {
            node.make_writable();
        }
        let (attr, attr_timeout) = node.describe(&found.status);
        let entry_timeout = match node.is_trusted() {
            _ if self.covered.contains(&found.identity) => FOR_GOOD,
            true => TRUST,
            false => Duration::ZERO,
        };
        Ok(Entry { inode: node.id, generation: 0, attr, attr_timeout, entry_timeout })
    }

    fn key(&self, parent: Option<&Arc<Node>>, name: &CStr, found: &Found) -> Key {
        parent
            .filter(|parent| found.is_trigger() || parent.is_below_mount(found))
            .map(|parent| Key::Automount(parent.id, name.into()))
            .filter(|key| found.is_trigger() || self.table.lock().by_key.contains_key(key))
            .unwrap_or_else(|| Key::File(found.identity.clone(), found.volume.mount))
    }

    /// The nodes that have this key, and the one among them that is this file.
    fn search(&self, key: &Key, found: &Found) -> (Vec<u64>, Option<Arc<Node>>) {
        let ids = self.table.lock().ids(key).to_vec();
        let is_it = |node: &Arc<Node>| match key {
            Key::Automount(..) => node.is_trigger() || node.volume().mount == found.volume.mount,
            Key::File(..) => {
                node.kind == found.kind()
                    && (found.is_unmistakable() || node.fd().is_ok_and(|fd| found.looks_like(&fd)))
            }
        };
        let same = ids.iter().filter_map(|id| self.get(*id).ok()).find(is_it);
        (ids, same)
    }

    /// Runs a call that takes a name from its file, by deleting or replacing it.
    ///
    /// If this machine has a descriptor of that name, NFS first moves the file to another. Others
    /// then find the name missing for a moment, and the directory is not empty for a while.
    pub fn removing(
        &self,
        parent: &Node,
        name: &CStr,
        call: impl FnOnce() -> rustix::io::Result<()>,
    ) -> io::Result<()> {
        let holder = if parent.volume().is_local() { None } else { self.holder_of(parent, name) };
        if let Some(node) = &holder {
            node.let_go();
        }
        let outcome = call();
        if let (Some(node), Err(_)) = (holder, outcome) {
            if let Some((_, found)) = self.find(parent, name).filter(|(now, _)| now.id == node.id) {
                node.refresh(&found);
            }
        }
        Ok(outcome?)
    }

    fn find(&self, parent: &Node, name: &CStr) -> Option<(Arc<Node>, Found)> {
        let found = self.volumes.examine(self.open_name(parent, name).ok()?).ok()?;
        let key = Key::File(found.identity.clone(), found.volume.mount);
        Some((self.search(&key, &found).1?, found))
    }

    /// The node whose descriptor was opened by this name, and not by another of the file's.
    fn holder_of(&self, parent: &Node, name: &CStr) -> Option<Arc<Node>> {
        let (node, found) = self.find(parent, name)?;
        let is_by_name = descriptors::name(found.fd.lend()).is_ok_and(|name| name == node.name());
        (is_by_name && node.kind != FileType::Directory).then_some(node)
    }

    pub fn forget(&self, id: u64, count: u64) {
        let mut table = self.table.lock();
        let Some(known) = table.by_id.get_mut(&id) else { return };
        known.references = known.references.saturating_sub(count);
        if known.references > 0 || id == ROOT_ID {
            return;
        }
        let Some(known) = table.by_id.remove(&id) else { return };
        let mut others = table.by_key.remove(&known.key).unwrap_or_default();
        others.retain(|other| *other != id);
        if !others.is_empty() {
            table.by_key.insert(known.key, others);
        }
        // Closing a deleted file frees its blocks, which should not hold up the table.
        drop(table);
    }
}
