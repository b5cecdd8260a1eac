//! Where a profile is saved.

use std::fs;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::stat::fstat;
use teesched_common::files::{self, Durability};
use teesched_common::profile::{self, Profile};

/// On NFS, a read fails if a task on another node replaces the file meanwhile.
const READS: usize = 5;

pub struct Output {
    pub path: PathBuf,
    /// A device or a pipe, such as /dev/null: it is written once, and never replaced.
    pub is_stream: bool,
    /// The file was there and empty before the run. One that the command creates is its own.
    was_empty: bool,
}

impl Output {
    /// Resolves `FILE|NAME`, and checks that it can be written before any time is spent.
    pub fn prepare(file_or_name: &Path) -> Result<Self> {
        let named = profile::locate(file_or_name)?;
        let shown = named.display();
        // Under Slurm, a name has been resolved on the submit host.
        let is_own =
            |folder: &&Path| files::user_data_dir().is_ok_and(|own| folder.starts_with(own));
        if let Some(folder) = named.parent().filter(is_own) {
            files::make_private_dir(folder, "set XDG_DATA_HOME or give a file")?;
        }
        let existing = fs::metadata(&named).ok();
        if existing.as_ref().is_some_and(fs::Metadata::is_dir)
            || named.to_string_lossy().ends_with('/')
        {
            bail!("{shown} is a directory; give a file in it, such as profile.json");
        }
        // /dev/stdout may lead to a regular file, which belongs to whoever redirected it.
        let is_descriptor =
            ["/dev/stdout", "/dev/stderr", "/dev/fd"].iter().any(|p| named.starts_with(p));
        let kind = existing.as_ref().map(fs::Metadata::file_type);
        if is_descriptor || kind.is_some_and(|kind| kind.is_char_device() || kind.is_fifo()) {
            return Ok(Self { path: named, is_stream: true, was_empty: false });
        }
        let is_open_as = |stream: BorrowedFd| {
            let both = existing.as_ref().zip(fstat(stream).ok());
            both.is_some_and(|(file, open)| (file.dev(), file.ino()) == (open.st_dev, open.st_ino))
        };
        ensure!(
            !is_open_as(io::stdout().as_fd()) && !is_open_as(io::stderr().as_fd()),
            "the profile would overwrite {shown}, which takes the command's output; give another \
             file or name"
        );
        // Replace what a link points to, not the link.
        let target = named.is_symlink().then(|| fs::canonicalize(&named).ok()).flatten();
        let path = target.unwrap_or(named.clone());
        let folder = files::folder_of(&path);
        let too_long =
            fs::symlink_metadata(&path).err().filter(|e| e.kind() != io::ErrorKind::NotFound);
        if let Some(error) = too_long.or_else(|| tempfile::tempfile_in(folder).err()) {
            bail!("cannot write {shown}: {error}; check that its directory exists and is writable");
        }
        let was_empty = existing.is_some_and(|meta| meta.is_file() && meta.len() == 0);
        let output = Self { path, is_stream: false, was_empty };
        output.check_replaceable()?;
        Ok(output)
    }

    /// The profile that is there now. A file that cannot be read may still hold one, so is an error.
    pub fn saved(&self) -> Result<Option<Profile>> {
        let read = || -> Result<_> {
            let text = self.file()?.map(|_| files::read_text(&self.path, profile::MAX_BYTES));
            Ok(text.transpose()?.and_then(|text| Profile::from_json(&text).ok()))
        };
        (1..READS).fold(read(), |result, _| result.or_else(|_| read()))
    }

    fn file(&self) -> Result<Option<fs::Metadata>> {
        if_found(fs::metadata(&self.path), &self.path)
    }

    /// Asked again before each write, since the command may have put a file of its own there.
    fn check_replaceable(&self) -> Result<()> {
        let Some(file) = self.file()? else { return Ok(()) };
        let is_profile = || (0..READS).any(|_| profile::is_profile(&self.path));
        ensure!(
            (self.was_empty && file.len() == 0) || is_profile(),
            "the profile would overwrite {}, which is not a profile; give another file or name, \
             or remove that file",
            self.path.display()
        );
        Ok(())
    }

    /// Saves a run that is still going. A failure here will be reported by [`Self::save`].
    pub fn checkpoint(&self, profile: &Profile) {
        if !self.is_stream {
            let _ = self.write(profile, Durability::Cached);
        }
    }

    pub fn save(&self, profile: &Profile) -> Result<()> {
        self.write(profile, Durability::Synced)
    }

    fn write(&self, profile: &Profile, durability: Durability) -> Result<()> {
        let text = serde_json::to_string_pretty(profile)? + "\n";
        if self.is_stream {
            let stream = fs::OpenOptions::new().append(true).open(&self.path);
            return stream
                .and_then(|mut stream| stream.write_all(text.as_bytes()))
                .with_context(|| format!("cannot write {}", self.path.display()));
        }
        self.check_replaceable()?;
        Ok(files::write_atomic(&self.path, text.as_bytes(), 0o600, durability)?)
    }
}

/// `None` only if there is no file at `path`.
pub fn if_found<T>(read: io::Result<T>, path: &Path) -> Result<Option<T>> {
    match read {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        read => read.map(Some).with_context(|| format!("cannot read {}", path.display())),
    }
}

/// Keeps a profile that could not be saved in the temporary directory, and says so.
pub fn rescue(profile: &Profile) -> String {
    let keep = || -> Result<PathBuf> {
        let file =
            tempfile::Builder::new().prefix("teesched-profile-").suffix(".json").tempfile()?;
        serde_json::to_writer_pretty(&file, profile)?;
        Ok(file.keep()?.1)
    };
    keep().map(|path| format!("; the profile is in {} instead", path.display())).unwrap_or_default()
}
