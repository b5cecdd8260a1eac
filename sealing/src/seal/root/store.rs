//! The files of an OCI layout or of an image's archive. Nothing outside of it is read, and no name
//! in it is used for writing.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Take};
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;

use crate::seal::tools::{run, tool};

const MAX_JSON_BYTES: u64 = 16 << 20;
const MAX_MEMBERS: usize = 100_000;
/// Magic number, program and package.
const COMPRESSORS: [(&[u8], &str, &str); 4] = [
    (b"\x1f\x8b", "gzip", "gzip"),
    (b"\x28\xb5\x2f\xfd", "zstd", "zstd"),
    (b"\xfd7zXZ\0", "xz", "xz-utils"),
    (b"BZh91AY", "bzip2", "bzip2"),
];

pub enum Store {
    /// By its real path.
    Directory(PathBuf),
    /// With each member's offset and size.
    Archive(PathBuf, BTreeMap<PathBuf, (u64, u64)>),
}

/// Writes `file` to `to` if it is compressed, and says whether it was.
fn decompress(file: File, to: &Path) -> Result<bool> {
    let mut head = [0; 8];
    file.read_at(&mut head, 0)?;
    let Some((_, name, package)) = COMPRESSORS.iter().find(|(magic, ..)| head.starts_with(magic))
    else {
        return Ok(false);
    };
    run(tool(name, package)?.arg("-dc").stdin(file).stdout(File::create(to)?)).map(|_| true)
}

/// Without `.` and `..`.
fn member_name(path: &Path) -> PathBuf {
    let mut name = PathBuf::new();
    for part in path.components() {
        match part {
            Component::Normal(part) => name.push(part),
            Component::ParentDir => drop(name.pop()),
            _ => {}
        }
    }
    name
}

impl Store {
    /// A compressed archive is first written out in `scratch`.
    pub fn archive(path: &Path, scratch: &Path) -> Result<Self> {
        let plain = scratch.join("archive.tar");
        let path = if decompress(File::open(path)?, &plain)? { plain } else { path.into() };
        let (mut members, mut links) = (BTreeMap::new(), Vec::new());
        let mut archive = tar::Archive::new(File::open(&path)?);
        for (index, entry) in archive.entries_with_seek()?.enumerate() {
            ensure!(index < MAX_MEMBERS, "it has over {MAX_MEMBERS} files, so it is not an image");
            let entry = entry.ok().context(if index == 0 {
                "it is not a SIF or an image's archive; give one, a directory or an OCI layout"
            } else {
                "it is damaged or cut short; copy it again"
            })?;
            let (name, kind) = (member_name(&entry.path()?), entry.header().entry_type());
            if let Some(target) = entry.link_name()? {
                // `docker save` writes a repeated layer as a link.
                let from = name.parent().filter(|_| kind.is_symlink()).unwrap_or(Path::new(""));
                links.push((member_name(&from.join(target)), name));
            } else if kind.is_file() {
                members.insert(name, (entry.raw_file_position(), entry.size()));
            }
        }
        for (target, name) in links {
            members.extend(members.get(&target).copied().map(|span| (name, span)));
        }
        Ok(Self::Archive(path, members))
    }

    pub fn has(&self, name: &str) -> bool {
        match self {
            Self::Directory(folder) => folder.join(member_name(name.as_ref())).is_file(),
            Self::Archive(_, members) => members.contains_key(&member_name(name.as_ref())),
        }
    }

    fn open(&self, name: &str) -> Result<Take<File>> {
        ensure!(self.has(name), "it lacks {name:?}; copy it again");
        let member = member_name(name.as_ref());
        let (path, (offset, size)) = match self {
            Self::Directory(folder) => {
                let real = folder.join(member).canonicalize()?;
                ensure!(
                    real.starts_with(folder),
                    "its {name} is a link that leads out of it; if you trust it, copy it with `cp -rL`"
                );
                (real.clone(), (0, real.metadata()?.len()))
            }
            Self::Archive(path, members) => (path.clone(), members[&member]),
        };
        let mut file = File::open(path).with_context(|| format!("cannot read its {name}"))?;
        let is_whole = offset.saturating_add(size) <= file.metadata()?.len();
        ensure!(is_whole, "it is cut short; copy it again");
        file.seek(SeekFrom::Start(offset))?;
        Ok(file.take(size))
    }

    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        let (mut file, mut bytes) = (self.open(name)?, Vec::new());
        ensure!(file.limit() <= MAX_JSON_BYTES, "its {name} is over the limit of 16 MiB");
        file.read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    pub fn json<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        serde_json::from_slice(&self.read(name)?)
            .map_err(|error| anyhow::anyhow!("its {name} is damaged ({error}); copy it again"))
    }

    /// Writes the member to `to`, uncompressed.
    pub fn extract(&self, name: &str, to: &Path) -> Result<()> {
        io::copy(&mut self.open(name)?, &mut File::create(to)?)?;
        let plain = to.with_extension("plain");
        if decompress(File::open(to)?, &plain)? {
            std::fs::rename(plain, to)?;
        }
        Ok(())
    }
}
