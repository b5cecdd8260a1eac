//! A guest image: the directory that `teesched image build` writes, and its manifest.

pub mod firmware;
pub mod manifest;
pub mod options;
pub mod table;

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::unistd::getuid;
use teesched_bundle::bytes::{Digest, digest};
use teesched_common::decision::sha256_hex;
use teesched_common::site::Tee;
use teesched_common::{Error, Result, fail, files};

use manifest::{Driver, Manifest, file};

/// Where `teesched image build` writes unless it is told otherwise.
pub const INSTALLED: &str = "/var/lib/teesched/guest";
/// Of a kernel or an initramfs.
pub const MAX_FILE_BYTES: u64 = 1 << 30;

/// The chosen image, else the first of a checkout's, this machine's own and the package's.
pub fn folder(chosen: Option<&Path>) -> PathBuf {
    let program = std::env::current_exe().unwrap_or_default();
    let packaged = program.ancestors().nth(3).map(|prefix| prefix.join("share/teesched/guest"));
    let mut usual = [program.with_file_name("guest"), INSTALLED.into()].into_iter().chain(packaged);
    let found = || usual.find(|folder| folder.join(file::MANIFEST).exists());
    chosen.map(Into::into).or_else(found).unwrap_or_else(|| INSTALLED.into())
}

/// A bundle's copy of a boot file, if it has the digest that the bundle's manifest expects.
pub fn read_copy(path: &Path, expected: Digest) -> Result<Vec<u8>> {
    let content = files::read_bytes(path, MAX_FILE_BYTES)?;
    if digest(&content) != expected {
        fail!("{} was changed; copy it again", path.display());
    }
    Ok(content)
}

#[derive(Clone)]
pub struct Image {
    pub folder: PathBuf,
    pub manifest: Manifest,
}

impl Image {
    /// An image that this release can boot.
    pub fn open(folder: &Path) -> Result<Self> {
        let image = Self::open_any(folder)?;
        if image.manifest.protocol != teesched_protocol::PROTOCOL {
            return Err(fault(folder, OTHER_VERSION));
        }
        Ok(image)
    }

    /// An image of this release or an earlier one, such as a stored receipt's.
    pub fn open_any(folder: &Path) -> Result<Self> {
        let text = files::read_bytes(&folder.join(file::MANIFEST), 64 << 10).ok();
        let text = text.ok_or_else(|| fault(folder, "is missing or unreadable"))?;
        let manifest = Manifest::parse(&text).ok_or_else(|| fault(folder, OTHER_VERSION))?;
        Ok(Self { folder: folder.into(), manifest })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    pub fn has(&self, driver: Driver) -> bool {
        self.manifest.drivers.contains(&driver)
    }

    /// Whether the manifest has this file, with this content.
    pub fn lists(&self, name: &str, content: &[u8]) -> bool {
        self.manifest.sha256.get(name) == Some(&sha256_hex(content))
    }

    /// The kernel for a guest without firmware. Unpacking one under emulation is slow.
    pub fn emulated_kernel(&self) -> PathBuf {
        let has_it = self.manifest.sha256.contains_key(file::UNPACKED);
        self.path(if has_it { file::UNPACKED } else { file::KERNEL })
    }

    pub fn firmware(&self, tee: Tee) -> Option<PathBuf> {
        self.manifest.firmware.contains(&tee).then(|| self.path(file::FIRMWARE))
    }

    /// One of its files, if that still has the digest in the manifest.
    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        let content = files::read_bytes(&self.path(name), MAX_FILE_BYTES).ok();
        let whole = content.filter(|bytes| self.lists(name, bytes));
        whole.ok_or_else(|| self.fault(&format!("has lost or changed {name}")))
    }

    /// Whether a user's job finds every file as it was built. It is too slow for each launch.
    pub fn check(&self) -> Result<()> {
        let listed = self.manifest.sha256.keys().map(String::as_str);
        let names: BTreeSet<_> = listed.chain([file::KERNEL, file::INITRAMFS]).collect();
        names.iter().try_for_each(|name| self.read(name).map(drop))?;
        // A group other than root's may be that of the users. One's own image serves oneself.
        let is_closed = |path: &&Path| {
            let others = if path.is_dir() { 0o001 } else { 0o004 };
            fs::metadata(path).is_ok_and(|found| {
                let readers = if found.gid() == 0 { others } else { others | others << 3 };
                found.mode() & readers == 0
                    && (getuid().is_root() || found.uid() != getuid().as_raw())
            })
        };
        let paths: Vec<_> =
            names.into_iter().chain([file::MANIFEST]).map(|name| self.path(name)).collect();
        let mut reached = paths.iter().map(PathBuf::as_path).chain(self.folder.ancestors());
        reached.find(is_closed).map(Path::display).map_or(Ok(()), |path| {
            Err(Error(format!("users cannot read the guest image; run `chmod go+rX {path}`")))
        })
    }

    pub fn fault(&self, what: &str) -> Error {
        fault(&self.folder, what)
    }
}

pub const OTHER_VERSION: &str = "is from another version of teesched";

fn fault(folder: &Path, what: &str) -> Error {
    let folder = folder.display();
    Error(format!("the guest image in {folder} {what}; run `teesched image build -o {folder}`"))
}
