//! Which of the job's files leave it: /output, what its links lead to, and what is new in /input.

use std::collections::{HashMap, HashSet, VecDeque};
use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::Result;
use nix::sys::inotify::{AddWatchFlags, InotifyEvent, WatchDescriptor};
use teesched_bundle::archive::{self, Item};
use teesched_bundle::job::{INPUT, Status};
use teesched_common::files;

use crate::SCRATCH;
use crate::container::ROOT;
use crate::opens::Opens;

/// Half of what Linux allows, which leaves room for where a result is unpacked.
const MAX_GUARDED_PATH_BYTES: usize = 2048;

/// The inputs as the script got them. It holds only hashes, since there may be very many.
pub struct Inputs {
    hasher: RandomState,
    marks: HashSet<u64>,
    opens: Opens,
    /// The name of each directory that `opens` watches.
    watched: HashMap<WatchDescriptor, PathBuf>,
}

impl Inputs {
    /// In memory, a write through a mapping may change none of a file's times. So there, a file
    /// that was opened for writing counts as changed.
    pub fn now(are_in_memory: bool) -> Result<Self> {
        let (hasher, opens) = (RandomState::new(), Opens::new()?);
        let mut inputs = Self { hasher, marks: HashSet::new(), opens, watched: HashMap::new() };
        for item in archive::list(Path::new(INPUT), &Path::new(SCRATCH).join(INPUT), false) {
            let item = item?;
            inputs.marks.insert(inputs.mark(&item));
            if are_in_memory && item.metadata.is_dir() {
                let watch = inputs.opens.watch(&item.source, AddWatchFlags::IN_CLOSE_WRITE)?;
                inputs.watched.insert(watch, item.name);
            }
        }
        Ok(inputs)
    }

    fn mark(&self, Item { name, metadata: it, .. }: &Item) -> u64 {
        let content = (it.ino(), it.len(), it.modified().ok(), it.ctime(), it.ctime_nsec());
        self.hasher.hash_one((name, (!it.is_dir()).then_some(content)))
    }

    /// Adds what the script made or changed, with the directories above it.
    fn add_changes(&self, tree: &mut Tree) -> Result<()> {
        let path = |event: InotifyEvent| Some(self.watched.get(&event.wd)?.join(event.name?));
        let written: HashSet<PathBuf> = self.opens.take()?.into_iter().filter_map(path).collect();
        let mut above = Vec::<Item>::new();
        for item in archive::list(Path::new(INPUT), &Path::new("/").join(INPUT), false) {
            let item = item?;
            above.retain(|folder| item.name.starts_with(&folder.name));
            if !self.marks.contains(&self.mark(&item)) || written.contains(&item.name) {
                tree.items.append(&mut above);
                tree.brought.insert(item.source.clone(), item.name.clone());
                tree.add(item, None);
            } else if item.metadata.is_dir() {
                above.push(item);
            }
        }
        Ok(())
    }
}

/// From now on an absolute path means what it meant to the script, and only a relative one is in
/// init's own root.
fn enter(brings_targets: bool) -> Result<Tree> {
    nix::unistd::chdir("/").and_then(|()| nix::unistd::chroot(ROOT))?;
    let (device, data) = (fs::metadata("/output")?.dev(), fs::canonicalize("/data").ok());
    let mut tree = Tree { device, data, brings_targets, ..Tree::default() };
    tree.bring(Path::new("output"), Path::new("/output"))?;
    tree.follow_links().map(|()| tree)
}

/// What a job with `--keep` keeps, parents first. Its status names no file: a name may be secret.
pub fn list_kept(inputs: &Inputs, status: &mut Status) -> Result<Vec<Item>> {
    let (tree, mut written) = (enter(true)?, Tree::default());
    if let count @ 1.. = tree.special.len() {
        status.warnings.push(format!("{count} pipes or sockets were not kept"));
    }
    if let count @ 1.. = tree.data_links {
        let rule = "a file there was kept as a copy, and a directory as a link";
        status.warnings.push(format!("{count} links lead into /data; {rule}"));
    }
    inputs.add_changes(&mut written)?;
    if !written.brought.is_empty() {
        status.warnings.push("what the script wrote in /input was not kept".into());
    }
    Ok(tree.items)
}

/// What comes back of a job on another person's data. The owner approved what the script leaves at
/// its end, and the analyst could make it stop or fail earlier, among its intermediate files. An
/// archive of theirs could also plant a link to those.
pub fn list_guarded(inputs: &Inputs, status: &mut Status) -> Result<Vec<Item>> {
    let mut why = "the script did not run to a good end, with no signal";
    if status.final_code() == 0 && status.signal.is_none() {
        let mut tree = enter(false)?;
        tree.brought.clear();
        inputs.add_changes(&mut tree).and_then(|()| tree.follow_links())?;
        if tree.items.iter().all(|item| item.name.as_os_str().len() <= MAX_GUARDED_PATH_BYTES) {
            let count = tree.special.len();
            status
                .warnings
                .extend((count > 0).then(|| format!("{count} pipes or sockets were left out")));
            if let count @ 1.. = tree.unfollowed {
                let loss = format!("{count} links to files outside /output were left out");
                status.losses.push(format!("{loss}; have the script copy those files"));
            }
            return Ok(tree.items);
        }
        why = "a path in /output is too long for that person to open";
    }
    status
        .losses
        .push(format!("no file came back, since the job reads another person's data and {why}"));
    Ok(Vec::new())
}

/// What comes back, parents first.
pub fn list(inputs: &Inputs, status: &mut Status) -> Result<Vec<Item>> {
    let mut tree = enter(true)?;
    // `unseal` lets no link of a trial lead from one top directory to another.
    let for_output = std::mem::take(&mut tree.brought);
    inputs.add_changes(&mut tree)?;
    tree.follow_links()?;
    if let Some(first) = tree.special.first() {
        let (count, name) = (tree.special.len(), first.display());
        status.warnings.push(format!("{count} pipes or sockets were left out, such as {name}"));
    }
    if let count @ 1.. = tree.data_links {
        let rule = "a file there comes back only if the data is your own, or is kept with --keep";
        status.warnings.push(format!("{count} links lead into /data; {rule}"));
    }
    // Hidden files there are programs' caches and settings.
    let is_left = |entry: &fs::DirEntry| {
        !entry.file_name().as_encoded_bytes().starts_with(b".")
            && entry.metadata().is_ok_and(|it| it.is_file() || it.is_dir())
            && !tree
                .brought
                .keys()
                .chain(for_output.keys())
                .any(|source| source.starts_with(entry.path()))
    };
    if let Some(entry) = fs::read_dir("/tmp")?.flatten().find(is_left) {
        let path = entry.path();
        status
            .warnings
            .push(format!("what was left in /tmp did not come back, such as {}", path.display()));
    }
    Ok(tree.items)
}

/// A file's one path: /var/tmp is the same directory as /tmp.
fn real_path(path: &Path) -> Option<PathBuf> {
    let real = path.canonicalize().ok()?;
    let alias = fs::canonicalize("/var/tmp").ok();
    let below = alias.and_then(|alias| real.strip_prefix(alias).ok());
    Some(
        below.map_or_else(|| real.clone(), |below| Path::new("/tmp").iter().chain(below).collect()),
    )
}

#[derive(Default)]
struct Tree {
    /// That of the job's own files.
    device: u64,
    /// Where the data sets are, and how many links lead there.
    data: Option<PathBuf>,
    data_links: usize,
    /// Whether a link may bring in what is not listed yet, and how many were left out for that.
    brings_targets: bool,
    unfollowed: usize,
    items: Vec<Item>,
    /// The name in the result of each file or directory that is there whole.
    brought: HashMap<PathBuf, PathBuf>,
    /// Yet to be followed, each with its depth in what was brought whole, if it is in any such.
    links: VecDeque<(Item, Option<usize>)>,
    special: Vec<PathBuf>,
}

impl Tree {
    fn bring(&mut self, name: &Path, source: &Path) -> Result<()> {
        self.brought.insert(source.into(), name.into());
        archive::list(name, source, false)
            .try_for_each(|item| item.map(|item| self.add(item, Some(name))))
    }

    fn add(&mut self, item: Item, top: Option<&Path>) {
        if item.is_special() {
            self.special.push(item.name);
        } else if item.metadata.is_symlink() {
            let depth = top.map(|top| item.name.iter().count() - top.iter().count() - 1);
            self.links.push_back((item, depth));
        } else {
            self.items.push(item);
        }
    }

    fn follow_links(&mut self) -> Result<()> {
        while let Some((link, depth)) = self.links.pop_front() {
            self.follow(link, depth)?;
        }
        Ok(())
    }

    /// A link to what the guest would take with it, or to a file of a data set, gives way to that, or
    /// to a link to its copy. Any other stays as it is: it leads within the result, into the root, to
    /// a directory of a set, which may be huge, or nowhere.
    fn follow(&mut self, link: Item, depth: Option<usize>) -> Result<()> {
        let text = link.source.read_link()?;
        let is_inward = depth.is_some_and(|depth| archive::stays_within(depth, &text));
        let target = real_path(&link.source).filter(|_| !is_inward).unwrap_or_default();
        let is_data = self.data.as_ref().is_some_and(|data| target.starts_with(data));
        let is_own = target.starts_with("/dev/shm")
            || target.metadata().is_ok_and(|it| it.dev() == self.device);
        self.data_links += usize::from(is_data);
        if !(is_own || is_data && self.brings_targets && target.is_file()) {
            self.items.push(link);
            return Ok(());
        }
        let copy = target.ancestors().find_map(|above| {
            Some(self.brought.get(above)?.join(target.strip_prefix(above).ok()?))
        });
        let Some(copy) = copy else {
            self.unfollowed += usize::from(!self.brings_targets);
            return if self.brings_targets { self.bring(&link.name, &target) } else { Ok(()) };
        };
        let way = files::way(link.name.parent().unwrap_or(&link.name), &copy);
        let source = PathBuf::from(format!("link-{}", self.items.len()));
        symlink(if way.as_os_str().is_empty() { Path::new(".") } else { &way }, &source)?;
        self.items.push(Item { source, ..link });
        Ok(())
    }
}
