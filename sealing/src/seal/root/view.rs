//! The files that the script will see: the root's, less what the guest hides, and the inputs.

use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use teesched_bundle::archive::{self, Item};
use teesched_bundle::root::{is_hidden, resolve};
use teesched_common::files;

pub struct View<'a> {
    pub tree: &'a Path,
    /// The payload's.
    pub items: &'a [Item],
}

/// A file or a directory, with no link in its path.
pub struct Found {
    /// In the guest.
    pub path: PathBuf,
    /// On this machine.
    pub source: PathBuf,
}

impl Found {
    /// The script's user will own it, with the right to execute it if anyone has that.
    pub fn is_executable(&self) -> bool {
        self.source.metadata().is_ok_and(|about| about.is_file() && about.mode() & 0o111 != 0)
    }
}

impl View<'_> {
    /// It is an error if the image has something there which the guest will hide.
    pub fn find(&self, path: impl AsRef<Path>) -> Result<Option<Found>> {
        let path = Path::new("/output").join(path);
        let Some(place) = resolve(self.tree, &path, is_hidden) else { return Ok(None) };
        let found = |source| Found { path: Path::new("/").join(&place), source };
        if !is_hidden(&place) {
            let source = self.tree.join(&place);
            let about = source.metadata().map_err(|error| error.kind());
            ensure!(
                about.as_ref().err() != Some(&ErrorKind::PermissionDenied),
                "cannot look at {}; run chmod -R u+rX on the root",
                source.display()
            );
            return Ok(about.ok().map(|_| found(source)));
        }
        if let Some(item) = self.items.iter().find(|item| item.name == place) {
            return Ok(Some(found(item.source.clone())));
        }
        let covered = resolve(self.tree, &place, |_| false).map(|real| self.tree.join(real));
        let has_content = |real: PathBuf| {
            real.is_file() || real.read_dir().is_ok_and(|mut names| names.next().is_some())
        };
        ensure!(
            !covered.is_some_and(has_content),
            "the job needs the root's /{}, which a directory of the guest's own will hide; move it to /opt",
            place.display()
        );
        Ok(None)
    }

    /// The regular files of this name in `folders`, in their order.
    pub fn find_in(&self, folders: &[String], name: &str) -> Result<Vec<Found>> {
        let all = folders.iter().map(|folder| self.find(Path::new(folder).join(name)));
        let all = all.collect::<Result<Vec<_>>>()?;
        Ok(all.into_iter().flatten().filter(|found| found.source.is_file()).collect())
    }

    fn paths(&self) -> impl Iterator<Item = PathBuf> {
        let own = archive::list(Path::new("/"), self.tree, false).flatten().map(|item| item.name);
        own.chain(self.items.iter().map(|item| Path::new("/").join(&item.name)))
    }

    /// Those of `names` that an executable file has, anywhere.
    pub fn programs_among(&self, names: &[String]) -> Vec<String> {
        let program = |path: PathBuf| {
            let name = names.iter().find(|name| path.file_name() == Some(name.as_ref()))?;
            self.find(&path).ok()??.is_executable().then(|| name.clone())
        };
        self.paths().filter_map(program).collect()
    }

    /// Every regular file that goes by this name.
    pub fn find_anywhere(&self, name: &str) -> Vec<Found> {
        let named = self.paths().filter(|path| path.ends_with(name));
        named.filter_map(|path| self.find(path).ok()?).filter(|f| f.source.is_file()).collect()
    }

    /// `None` if it is missing, unreadable or huge.
    pub fn text(&self, path: impl AsRef<Path>) -> Option<String> {
        let bytes = files::read_bytes(&self.find(path).ok()??.source, 16 << 20).ok()?;
        Some(String::from_utf8_lossy(&bytes).into())
    }
}
