//! The files as a repeat sees them: the real ones, under its own copies of those that it changes.
//!
//! A path is *taken* once the repeat may have changed it. From then on the copy alone says what is
//! at that path and below it, or that nothing is. Real files are only ever read here.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder, File, FileTimes, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};

use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};
use rustc_hash::{FxHashMap, FxHashSet};
use teesched_common::{files, tmpdir};

use super::tracee::Tracee;

/// `MAXSYMLINKS` in Linux.
const MAX_LINKS: u32 = 40;

pub struct Shadow {
    /// The copy of `/a/b` is `a/b` in here.
    root: PathBuf,
    /// By directory.
    taken: FxHashMap<PathBuf, BTreeSet<OsString>>,
    hidden: BTreeSet<PathBuf>,
    /// The copies of files that have several names, by device and inode.
    linked: FxHashMap<(u64, u64), PathBuf>,
    /// Real directories of the user's whose modes the repeat may have changed.
    pub unlocked: FxHashSet<PathBuf>,
    working_directory: PathBuf,
}

/// Where a name leads.
pub struct Found {
    /// Absolute and without links, as the repeat knows it. It need not exist.
    pub path: io::Result<PathBuf>,
    /// The way led through a copy, so the kernel would end elsewhere.
    pub is_diverted: bool,
}

impl Shadow {
    /// Nothing is at the `hidden` paths, until the repeat makes them.
    pub fn new(hidden: &BTreeSet<PathBuf>) -> io::Result<Self> {
        let parent = std::env::temp_dir().canonicalize()?;
        let mut shadow = Self {
            root: files::private_tempdir(parent, "teesched-repeat-")?.keep(),
            taken: FxHashMap::default(),
            hidden: hidden.clone(),
            linked: FxHashMap::default(),
            unlocked: FxHashSet::default(),
            working_directory: std::env::current_dir().unwrap_or_else(|_| "/".into()),
        };
        // A directory comes before what is in it.
        for path in hidden {
            if let Some((parent, name)) =
                path.parent().zip(path.file_name()).filter(|_| !shadow.is_taken(path))
            {
                shadow.make_room(parent)?;
                shadow.taken.entry(parent.into()).or_default().insert(name.into());
            }
        }
        Ok(shadow)
    }

    /// The hidden paths at which there is a file again.
    pub fn remade(&self) -> BTreeSet<PathBuf> {
        self.hidden.iter().filter(|path| matches!(self.file(path), Ok(Some(_)))).cloned().collect()
    }

    /// Whether `path` is another name of a file that has been copied.
    pub fn is_linked_to_a_copy(&self, path: &Path) -> bool {
        let is_one = |file: Metadata| self.linked.contains_key(&(file.dev(), file.ino()));
        !self.linked.is_empty() && self.file(path).ok().flatten().is_some_and(is_one)
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn is_taken(&self, path: &Path) -> bool {
        let is_one =
            |path: &Path| Some(self.taken.get(path.parent()?)?.contains(path.file_name()?));
        path.ancestors().any(|path| is_one(path) == Some(true))
    }

    /// Whether a real directory's own entries are out of date.
    pub fn has_changed(&self, directory: &Path) -> bool {
        self.taken.contains_key(directory) || self.root.parent() == Some(directory)
    }

    /// The path that the repeat knows a file by, given the kernel's.
    pub fn known_as(&self, place: &Path) -> PathBuf {
        Path::new("/").join(place.strip_prefix(&self.root).unwrap_or(place))
    }

    /// The kernel's path for a file.
    pub fn place(&self, path: &Path) -> PathBuf {
        if self.is_taken(path) { self.copy_of(path) } else { path.into() }
    }

    fn copy_of(&self, path: &Path) -> PathBuf {
        self.root.join(path.strip_prefix("/").unwrap_or(path))
    }

    /// A user may work in a directory without the right to walk down to it.
    fn reachable(&self, path: &Path) -> PathBuf {
        let place = self.place(path);
        place
            .strip_prefix(&self.working_directory)
            .map_or(place.clone(), |p| Path::new(".").join(p))
    }

    /// What is at `path`, if anything. A link is not followed.
    pub fn file(&self, path: &Path) -> io::Result<Option<Metadata>> {
        match fs::symlink_metadata(self.reachable(path)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            file => file.map(Some),
        }
    }

    pub fn allows(&self, path: &Path, use_: AccessFlags) -> nix::Result<()> {
        if self.unlocked.contains(path) {
            return Ok(());
        }
        access(&self.reachable(path), use_)
    }

    /// Walks `name` from `start` as the kernel would. A link in /proc to a file without a name,
    /// such as a pipe, is where the walk ends.
    pub fn find(&self, tracee: Tracee, start: &Path, name: &Path, follows: bool) -> Found {
        let mut is_diverted = start.starts_with(&self.root) || name.starts_with(&self.root);
        let (mut at, mut links) = (self.known_as(start), 0);
        // /proc tells a program the names of the copies, and it may use them.
        let steps = |name: &Path| -> Vec<OsString> {
            let name = if name.is_absolute() { &self.known_as(name) } else { name };
            let steps = name.components().filter(|step| *step != Component::CurDir);
            steps.rev().map(|step| step.as_os_str().into()).collect()
        };
        let mut left = steps(name);
        let mut walk = || {
            while let Some(step) = left.pop() {
                if step == ".." {
                    at.pop();
                    continue;
                }
                at.push(step);
                is_diverted |= self.is_taken(&at);
                if at == Path::new("/proc/self") || at == Path::new("/proc/thread-self") {
                    at.set_file_name(tracee.0.to_string());
                } else if follows || !left.is_empty() {
                    match self.file(&at)? {
                        Some(file) if file.is_symlink() => {
                            let target = fs::read_link(self.reachable(&at))?;
                            if is_descriptor(&at) && has_no_name(&target) && left.is_empty() {
                                break;
                            }
                            links += 1;
                            if links > MAX_LINKS {
                                return Err(Errno::ELOOP.into());
                            }
                            is_diverted |= target.starts_with(&self.root);
                            left.extend(steps(&target));
                            at.pop();
                        }
                        _ if left.is_empty() => {}
                        Some(file) if file.is_dir() => {}
                        Some(_) => return Err(Errno::ENOTDIR.into()),
                        None => return Err(Errno::ENOENT.into()),
                    }
                }
            }
            Ok(at.clone())
        };
        let path = walk();
        is_diverted |= path.as_ref().is_ok_and(|path| self.is_taken(path));
        Found { path, is_diverted }
    }

    /// Returns the copy of a directory, which holds only what has been taken.
    pub fn make_room(&self, directory: &Path) -> io::Result<PathBuf> {
        let copy = self.copy_of(directory);
        DirBuilder::new().recursive(true).mode(0o700).create(&copy)?;
        Ok(copy)
    }

    /// Returns the place where the repeat may change `path`. Without `contents`, the copy of a
    /// file is empty.
    pub fn take(&mut self, path: &Path, contents: bool) -> io::Result<PathBuf> {
        let copy = self.copy_of(path);
        if self.is_taken(path) {
            return Ok(copy);
        }
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::EBUSY)?;
        self.make_room(parent)?;
        let real = self.reachable(path);
        match self.file(path)? {
            None => {}
            Some(file) if file.is_symlink() => symlink(fs::read_link(real)?, &copy)?,
            Some(file) if self.is_linked_to_a_copy(path) => {
                fs::hard_link(&self.linked[&(file.dev(), file.ino())], &copy)?;
            }
            Some(file) => {
                let made = if file.is_dir() {
                    for entry in self.list(path)? {
                        self.take(&path.join(entry), contents)?;
                    }
                    File::open(self.make_room(path)?)?
                } else {
                    let mut made = File::create_new(&copy)?;
                    if contents && file.is_file() && file.len() > 0 {
                        io::copy(&mut File::open(real)?, &mut made)?;
                    }
                    if contents && file.is_file() && file.nlink() > 1 {
                        // The repeat may remove the name that it came by.
                        let kept = self.root.join(format!(".linked-{}", self.linked.len()));
                        fs::hard_link(&copy, &kept)?;
                        self.linked.insert((file.dev(), file.ino()), kept);
                    }
                    made
                };
                made.set_times(FileTimes::new().set_modified(file.modified()?))?;
                // The copy is the user's own, also where the file is only open to their group.
                let bits = file.permissions().mode();
                made.set_permissions(Permissions::from_mode(bits | (bits & 0o70) << 3))?;
            }
        }
        self.taken.entry(parent.into()).or_default().insert(name.into());
        Ok(copy)
    }

    /// The entries of a real directory, with the repeat's changes and without the copies' folder.
    pub fn list(&self, directory: &Path) -> io::Result<Vec<OsString>> {
        let entries = fs::read_dir(self.reachable(directory))?;
        let mut names: BTreeSet<_> =
            entries.map(|entry| Ok(entry?.file_name())).collect::<io::Result<_>>()?;
        for name in self.taken.get(directory).into_iter().flatten() {
            match self.file(&directory.join(name))? {
                Some(_) => names.insert(name.clone()),
                None => names.remove(name),
            };
        }
        Ok(names.into_iter().filter(|name| directory.join(name) != self.root).collect())
    }
}

impl Drop for Shadow {
    fn drop(&mut self) {
        let _ = tmpdir::remove(&self.root);
    }
}

fn is_descriptor(path: &Path) -> bool {
    path.starts_with("/proc") && path.parent().and_then(Path::file_name) == Some(OsStr::new("fd"))
}

/// Whether the target of a link in /proc is no path to its file.
pub fn has_no_name(target: &Path) -> bool {
    target.is_relative() || target.as_os_str().as_bytes().ends_with(b" (deleted)")
}
