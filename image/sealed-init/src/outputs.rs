//! Which of the job's files come back: /output, what its links lead to, and what is new in /input.

use std::collections::{HashMap, HashSet, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::{fs, iter};

use anyhow::Result;
use teesched_bundle::archive::{self, Item};
use teesched_bundle::job::{INPUT, Status};

use crate::SCRATCH;
use crate::container::ROOT;

/// The inputs as the script got them. It holds only hashes, since there may be very many.
pub struct Inputs(RandomState, HashSet<u64>);

impl Inputs {
    pub fn now() -> Result<Self> {
        let mut inputs = Self(RandomState::new(), HashSet::new());
        for item in archive::list(Path::new(INPUT), &Path::new(SCRATCH).join(INPUT), false) {
            inputs.1.insert(inputs.mark(&item?));
        }
        Ok(inputs)
    }

    fn mark(&self, Item { name, metadata, .. }: &Item) -> u64 {
        let content = (metadata.ino(), metadata.len(), metadata.modified().ok());
        self.0.hash_one((name, (!metadata.is_dir()).then_some(content)))
    }

    /// What the script made or changed, with the directories above it.
    fn changes(&self) -> Result<Vec<Item>> {
        let (mut changes, mut above) = (Vec::new(), Vec::<Item>::new());
        for item in archive::list(Path::new(INPUT), &Path::new("/").join(INPUT), false) {
            let item = item?;
            above.retain(|folder| item.name.starts_with(&folder.name));
            if !self.1.contains(&self.mark(&item)) {
                changes.append(&mut above);
                changes.push(item);
            } else if item.metadata.is_dir() {
                above.push(item);
            }
        }
        Ok(changes)
    }
}

/// Parents come first. From now on an absolute path means what it meant to the script, and only a
/// relative one is in init's own root.
pub fn list(inputs: &Inputs, status: &mut Status) -> Result<Vec<Item>> {
    nix::unistd::chdir("/").and_then(|()| nix::unistd::chroot(ROOT))?;
    let mut tree = Tree { device: fs::metadata("/output")?.dev(), ..Tree::default() };
    tree.bring(Path::new("output"), Path::new("/output"))?;
    tree.follow_links()?;
    // `unseal` lets no link of a trial lead from one top directory to another.
    let for_output = std::mem::take(&mut tree.brought);
    for item in inputs.changes()? {
        tree.add(item, Path::new(INPUT));
    }
    tree.follow_links()?;
    if let Some(first) = tree.special.first() {
        let (count, name) = (tree.special.len(), first.display());
        status.warnings.push(format!("{count} pipes or sockets were left out, such as {name}"));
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

#[derive(Default)]
struct Tree {
    /// That of the job's own files.
    device: u64,
    items: Vec<Item>,
    /// The name in the result of each file or directory that is there whole.
    brought: HashMap<PathBuf, PathBuf>,
    /// Yet to be followed, each with its depth in what was brought.
    links: VecDeque<(Item, usize)>,
    special: Vec<PathBuf>,
}

impl Tree {
    fn bring(&mut self, name: &Path, source: &Path) -> Result<()> {
        self.brought.insert(source.into(), name.into());
        archive::list(name, source, false)
            .try_for_each(|item| item.map(|item| self.add(item, name)))
    }

    fn add(&mut self, item: Item, top: &Path) {
        if item.is_special() {
            self.special.push(item.name);
        } else if item.metadata.is_symlink() {
            let depth = item.name.components().count() - top.components().count() - 1;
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

    /// A link to what the guest would take with it gives way to that, or to a link to its copy. Any
    /// other stays as it is: it leads within the result, into the root, or nowhere.
    fn follow(&mut self, link: Item, depth: usize) -> Result<()> {
        let is_own = |target: &PathBuf| {
            target.starts_with("/dev/shm")
                || target.metadata().is_ok_and(|it| it.dev() == self.device)
        };
        let is_inward = archive::stays_within(depth, &link.source.read_link()?);
        let Some(target) = link.source.canonicalize().ok().filter(|it| !is_inward && is_own(it))
        else {
            self.items.push(link);
            return Ok(());
        };
        let copy = target.ancestors().find_map(|above| {
            Some(self.brought.get(above)?.join(target.strip_prefix(above).ok()?))
        });
        let Some(copy) = copy else {
            return self.bring(&link.name, &target);
        };
        let folder = link.name.parent().unwrap_or(&link.name);
        let shared = folder.iter().zip(&copy).take_while(|(a, b)| a == b).count();
        let ups = iter::repeat_n("..".as_ref(), folder.iter().count() - shared);
        let way: PathBuf = ups.chain(copy.iter().skip(shared)).collect();
        let source = PathBuf::from(format!("link-{}", self.items.len()));
        symlink(if way.as_os_str().is_empty() { Path::new(".") } else { &way }, &source)?;
        self.items.push(Item { source, ..link });
        Ok(())
    }
}
