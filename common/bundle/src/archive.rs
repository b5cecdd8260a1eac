//! A tar stream of one JSON note, and then directories, files and links.

use std::fs::{self, DirBuilder, File, Metadata, Permissions};
use std::io::{self, BufReader, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tar::{EntryType, Header};
use walkdir::WalkDir;

const NOTE: &str = "teesched.json";
const MAX_NOTE_BYTES: u64 = 16 << 20;
pub(crate) const BUFFER_BYTES: usize = 256 << 10;

#[derive(Clone)]
pub struct Item {
    /// Its path in the archive.
    pub name: PathBuf,
    pub source: PathBuf,
    pub metadata: Metadata,
}

impl Item {
    /// A pipe, a socket or a device, which cannot be packed.
    pub fn is_special(&self) -> bool {
        !(self.metadata.is_file() || self.metadata.is_dir() || self.metadata.is_symlink())
    }

    /// Once `file` has been read but for so many of its listed bytes.
    pub(crate) fn check_read(&self, mut file: &File, left: u64) -> io::Result<()> {
        let is_whole = left == 0 && file.read(&mut [0])? == 0;
        if is_whole && file.metadata()?.modified()? == self.metadata.modified()? {
            return Ok(());
        }
        Err(io::Error::other("it changed while it was read; wait until it is complete"))
    }
}

/// `source` and all that is below it, parents first.
pub fn list(name: &Path, source: &Path, follow_links: bool) -> impl Iterator<Item = Result<Item>> {
    WalkDir::new(source).follow_links(follow_links).into_iter().map(move |entry| {
        let entry = entry?;
        let name = name.join(entry.path().strip_prefix(source)?).components().collect();
        Ok(Item { name, metadata: entry.metadata()?, source: entry.into_path() })
    })
}

/// Whether a link that is `depth` directories below a top one leads to something within that.
/// Only a leading `..` is safe, since a later one may follow another link.
pub fn stays_within(depth: usize, target: &Path) -> bool {
    let ups = target.components().take(depth).take_while(|part| *part == Component::ParentDir);
    let mut rest = target.components().skip(ups.count());
    rest.all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

/// Why an archive was not unpacked.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("it was changed, or cannot be read")]
    Altered,
    #[error("cannot write {}: {}", .0.display(), .1)]
    Unwritable(PathBuf, io::Error),
}

impl From<io::Error> for Fault {
    fn from(_: io::Error) -> Self {
        Self::Altered
    }
}

fn header(kind: EntryType, size: u64, mode: u32, mtime: i64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(mode & 0o777);
    header.set_mtime(mtime.max(0) as u64);
    header
}

pub(crate) fn pack(
    out: impl Write,
    note: &impl Serialize,
    items: impl Iterator<Item = Result<Item>>,
) -> Result<()> {
    let mut archive = tar::Builder::new(out);
    let note = serde_json::to_vec(note)?;
    archive.append_data(
        &mut header(EntryType::Regular, note.len() as u64, 0o600, 0),
        NOTE,
        &*note,
    )?;
    for item in items {
        let item = item?;
        append(&mut archive, &item).with_context(|| item.source.display().to_string())?;
    }
    Ok(archive.finish()?)
}

fn append(archive: &mut tar::Builder<impl Write>, item: &Item) -> Result<()> {
    let Item { name, source, metadata } = item;
    ensure!(!item.is_special(), "it is a pipe, a socket or a device; give files and directories");
    let header = |kind, size| header(kind, size, metadata.mode(), metadata.mtime());
    if metadata.is_dir() {
        archive.append_data(&mut header(EntryType::Directory, 0), name, io::empty())?;
    } else if metadata.is_symlink() {
        archive.append_link(&mut header(EntryType::Symlink, 0), name, fs::read_link(source)?)?;
    } else {
        let (file, size) = (File::open(source)?, metadata.len());
        let mut content = BufReader::with_capacity(BUFFER_BYTES, (&file).take(size));
        archive.append_data(&mut header(EntryType::Regular, size), name, &mut content)?;
        item.check_read(&file, content.get_ref().limit())?;
    }
    Ok(())
}

fn first_note<T: DeserializeOwned>(entries: &mut tar::Entries<impl Read>) -> Result<T, Fault> {
    let first = entries.next().ok_or(Fault::Altered)??.take(MAX_NOTE_BYTES);
    serde_json::from_reader(BufReader::new(first)).map_err(|_| Fault::Altered)
}

pub fn note<T: DeserializeOwned>(input: impl Read) -> Result<T, Fault> {
    first_note(&mut tar::Archive::new(input).entries()?)
}

/// Writes only below `folder`, which must hold no links. Returns the note.
pub fn unpack<T: DeserializeOwned>(input: impl Read, folder: &Path) -> Result<T, Fault> {
    let mut archive = tar::Archive::new(input);
    let mut entries = archive.entries()?;
    let note = first_note(&mut entries)?;
    let (mut links, mut buffer) = (Vec::new(), vec![0; BUFFER_BYTES]);
    for entry in entries {
        let mut entry = entry?;
        let name = entry.path()?;
        if !name.components().all(|part| matches!(part, Component::Normal(_))) {
            return Err(Fault::Altered);
        }
        let (path, mode) = (folder.join(name), entry.header().mode()? & 0o777);
        let unwritable = |error| Fault::Unwritable(path.clone(), error);
        match entry.header().entry_type() {
            EntryType::Directory => {
                DirBuilder::new().mode(mode | 0o700).create(&path).map_err(unwritable)?;
            }
            EntryType::Symlink => {
                let target = entry.link_name()?.ok_or(Fault::Altered)?.into_owned();
                // Its folder is real now, so no link leads to it.
                if !path.parent().is_some_and(Path::is_dir) {
                    return Err(Fault::Altered);
                }
                links.push((path, target));
            }
            EntryType::Regular => {
                let created = File::options().write(true).create_new(true).mode(0o600).open(&path);
                let mut file = created.map_err(unwritable)?;
                while let count @ 1.. = entry.read(&mut buffer)? {
                    file.write_all(&buffer[..count]).map_err(unwritable)?;
                }
                let age = Duration::from_secs(entry.header().mtime()?);
                file.set_modified(UNIX_EPOCH.checked_add(age).ok_or(Fault::Altered)?)
                    .and_then(|()| file.set_permissions(Permissions::from_mode(mode | 0o400)))
                    .map_err(unwritable)?;
            }
            _ => return Err(Fault::Altered),
        }
    }
    // Last, so that nothing is written through one.
    for (path, target) in links {
        symlink(target, &path).map_err(|error| Fault::Unwritable(path, error))?;
    }
    Ok(note)
}
