//! Bounded reads, ownership checks and atomic writes.

use std::borrow::Cow;
use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::fcntl::OFlag;
use tempfile::TempDir;
use toml_parser::{Source, lexer::TokenKind};

use crate::{Error, Result, fail};

fn unreadable(path: &Path, error: &std::io::Error) -> Error {
    Error(format!("cannot read {}: {error}; check the path and its permissions", path.display()))
}

/// Reads a regular file of at most `limit` bytes. Never blocks on a pipe or a device.
pub fn read_bytes(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let file = OpenOptions::new()
        .read(true)
        .custom_flags(OFlag::O_NONBLOCK.bits())
        .open(path)
        .map_err(|e| unreadable(path, &e))?;
    let meta = file.metadata().map_err(|e| unreadable(path, &e))?;
    if !meta.is_file() {
        fail!("{} is not a regular file; give the path of a file", path.display());
    }
    let mut bytes = Vec::new();
    if meta.len() <= limit {
        file.take(limit + 1).read_to_end(&mut bytes).map_err(|e| unreadable(path, &e))?;
    }
    if meta.len().max(bytes.len() as u64) > limit {
        fail!(
            "{} is larger than the limit of {} KiB; check that it is the right file",
            path.display(),
            limit / 1024
        );
    }
    Ok(bytes)
}

/// As [`read_bytes`], for a file that must be text.
pub fn read_text(path: &Path, limit: u64) -> Result<String> {
    let text = decode(&read_bytes(path, limit)?).map(Cow::into_owned);
    text.ok_or_else(|| Error(format!("{} is not text; save it as UTF-8", path.display())))
}

/// UTF-8, or what a byte order mark says. Any other byte becomes U+FFFD. `None` if it is not text.
pub fn decode(bytes: &[u8]) -> Option<Cow<'_, str>> {
    Some(encoding_rs::UTF_8.decode(bytes).0).filter(|text| !text.contains('\0'))
}

/// Refuses TOML in which [`decode`] lost a letter of a name or a path. A comment may lose one.
pub fn check_letters(toml: &str, path: &Path) -> Result<()> {
    for token in Source::new(toml).lex().filter(|token| token.kind() != TokenKind::Comment) {
        let (start, end) = (token.span().start(), token.span().end());
        if let Some(at) = toml[start..end].find(char::REPLACEMENT_CHARACTER) {
            let (file, line) = (path.display(), toml[..start + at].split('\n').count());
            fail!(
                "{file}: line {line}: {:.80} is not UTF-8; save the file as UTF-8",
                &toml[start..end]
            );
        }
    }
    Ok(())
}

/// Checks that only root and `admin` can change `path`: they own it and every directory above
/// it, before and after following links, and none is writable by others unless it is sticky.
pub fn check_trusted(path: &Path, admin: u32) -> Result<()> {
    let resolved = fs::canonicalize(path).map_err(|e| unreadable(path, &e))?;
    let named = std::path::absolute(path).map_err(|e| unreadable(path, &e))?;
    let detour = named.ancestors().take_while(|step| !resolved.starts_with(step));
    for step in resolved.ancestors().chain(detour) {
        let meta = fs::symlink_metadata(step).map_err(|e| unreadable(step, &e))?;
        let shown = step.display();
        if meta.uid() != 0 && meta.uid() != admin {
            fail!("{shown} is unsafe: it belongs to uid {}; run `chown root {shown}`", meta.uid());
        }
        let open_to_others =
            meta.mode() & 0o002 != 0 || (meta.mode() & 0o020 != 0 && meta.gid() != 0);
        let sticky = meta.is_dir() && meta.mode() & 0o1000 != 0;
        if open_to_others && !sticky && !meta.is_symlink() {
            fail!("{shown} is unsafe: other users can write to it; run `chmod go-w {shown}`");
        }
    }
    Ok(())
}

/// Whether a write must survive a power cut as well as a killed process.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Durability {
    Synced,
    Cached,
}

/// How the name starts of a file that [`write_atomic`] has not finished.
pub const DRAFT: &str = ".teesched-";

/// Replaces `path` in one step, so that a reader sees the old content or the new.
pub fn write_atomic(path: &Path, bytes: &[u8], mode: u32, durability: Durability) -> Result<()> {
    let write = || -> std::io::Result<File> {
        let mut file = tempfile::Builder::new().prefix(DRAFT).tempfile_in(folder_of(path))?;
        file.write_all(bytes)?;
        file.as_file().set_permissions(Permissions::from_mode(mode))?;
        if durability == Durability::Synced {
            file.as_file().sync_all()?;
        }
        Ok(file.persist(path)?)
    };
    write().map(drop).map_err(|e| {
        Error(format!(
            "cannot write {}: {e}; check that its directory exists, is writable and has room",
            path.display()
        ))
    })
}

pub fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// The relative path from a directory to a place. Neither path may have `..` in it.
pub fn way(from: &Path, to: &Path) -> PathBuf {
    let shared = from.iter().zip(to).take_while(|(a, b)| a == b).count();
    let ups = std::iter::repeat_n("..".as_ref(), from.iter().count() - shared);
    ups.chain(to.iter().skip(shared)).collect()
}

/// Makes a directory and its parents, for this user alone, unless it is there.
pub fn make_private_dir(path: &Path, remedy: &str) -> Result<()> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
    made.map_err(|e| Error(format!("cannot create {}: {e}; {remedy}", path.display())))
}

/// A new directory in `parent`, for this user alone. The rest of its name is random.
pub fn private_tempdir(parent: impl AsRef<Path>, prefix: &str) -> std::io::Result<TempDir> {
    let private = Permissions::from_mode(0o700);
    tempfile::Builder::new().prefix(prefix).permissions(private).tempdir_in(parent)
}

/// Removes what it can of a directory's files that have not been written for so long.
pub fn remove_older(folder: &Path, kept: Duration) {
    let age = |entry: &fs::DirEntry| entry.metadata().ok()?.modified().ok()?.elapsed().ok();
    for old in fs::read_dir(folder).into_iter().flatten().flatten().filter(|e| age(e) > Some(kept))
    {
        let _ = fs::remove_file(old.path());
    }
}

/// The user's own teesched directory, which holds `profiles/` and `receipts/`.
pub fn user_data_dir() -> Result<PathBuf> {
    let absolute = |name| path_variable(name).filter(|path| path.is_absolute());
    let passwd_home = || nix::unistd::User::from_uid(nix::unistd::getuid()).ok()?.map(|u| u.dir);
    absolute("XDG_DATA_HOME")
        .or_else(|| Some(absolute("HOME").or_else(passwd_home)?.join(".local/share")))
        .map(|data| data.join("teesched"))
        .ok_or_else(|| Error("cannot find your home directory; set HOME or XDG_DATA_HOME".into()))
}

/// The path in an environment variable, unless that is unset or empty.
pub fn path_variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}
