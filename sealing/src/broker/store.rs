//! The broker's directory. Each change is on the disk before anyone is told of it.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};
use nix::fcntl::{Flock, FlockArg};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use teesched_bundle::bytes::Digest;
use teesched_bundle::keys::{PublicKey, SigningKey};
use teesched_common::files::{self, Durability};
use teesched_common::process::warn;
use teesched_verify::guest::Endorsements;

use super::lines::{MAX_FILE_BYTES, check_note};
use super::rules::{self, CHIPS, DEPOSITORS, Emulated, REVOKED, Rules};
use crate::{now, printable};

/// Of the directory. Format 1 has no [`VERSION`], and no chips, floors or limits.
const FORMAT: u32 = 2;
const LOG_FORMAT: u32 = 1;
const VERSION: &str = "format.json";
const KEY: &str = "key.der";
const CERTIFICATES: &str = "certs";
/// Data sets have their records here too.
pub(super) const JOBS: &str = "jobs";
const REFUSED: &str = "refused";
const LOG: &str = "log.jsonl";
/// It is there if the directory was made with the option of this name.
const ON_CLUSTER: &str = "keys-on-cluster";

#[derive(Serialize, Deserialize)]
struct Version {
    format: u32,
    /// The Unix time at which the directory got this format.
    since: u64,
}

pub struct Store {
    pub(super) folder: PathBuf,
    pub key: PublicKey,
    /// PKCS #8.
    pub private_key: Vec<u8>,
    /// From when the limits count for a job that has no time of deposit.
    pub since: u64,
    records: Mutex<()>,
}

impl Store {
    /// `rules` are the names and texts of the owner's files.
    pub fn create(folder: &Path, rules: &[(&str, String)]) -> Result<Self> {
        ensure!(
            fs::read_dir(folder).map_or(true, |mut entries| entries.next().is_none()),
            "{} is not empty; give a new directory, or serve this one as it is",
            folder.display()
        );
        for part in [CERTIFICATES, JOBS, REFUSED] {
            files::make_private_dir(&folder.join(part), "give a directory that you may write")?;
        }
        fs::set_permissions(folder, Permissions::from_mode(0o700))?;
        add_missing(folder, rules)?;
        stamp(folder)?;
        write(&folder.join(KEY), &SigningKey::generate()?)?;
        Self::open(folder)
    }

    pub fn open(folder: &Path) -> Result<Self> {
        let path = folder.join(KEY);
        ensure!(
            path.try_exists().unwrap_or(true),
            "{0} is not a broker's directory; run `teesched broker init {0}`",
            folder.display()
        );
        let private_key = files::read_bytes(&path, 4096)?;
        let key = SigningKey::from_pkcs8(&private_key)
            .with_context(|| format!("restore {} from a backup", path.display()))?;
        let (key, records) = (key.public(), Mutex::default());
        let store = Self { folder: folder.into(), key, private_key, since: 0, records };
        let path = folder.join(VERSION);
        if !path.try_exists()? {
            store.upgrade()?;
        }
        let version = serde_json::from_slice::<Version>(&files::read_bytes(&path, 4096)?).ok();
        let version = version.filter(|version| version.format == FORMAT).with_context(|| {
            format!("{} is damaged or too new; restore it, or upgrade teesched", path.display())
        })?;
        Ok(Self { since: version.since, ..store })
    }

    /// From format 1. It only adds files, so the earlier broker may still be running.
    fn upgrade(&self) -> Result<()> {
        let Rules { lifetime, releases, .. } = Rules::default();
        add_missing(&self.folder, &rules::first_files(Emulated::Earlier, lifetime, releases))?;
        let is_trial = |job: &Digest| {
            let record = self.record(job).ok().flatten();
            record.is_some_and(|record| record.key.is_some() && record.policy.allow_emulated)
        };
        let trials: Vec<_> = self.ids().filter(is_trial).collect();
        self.log(json!({"event": "upgraded", "emulated_jobs": trials}))?;
        warn(format_args!(
            "{} now has chips, floors and limits; of its jobs, {} may still run emulated",
            self.folder.display(),
            trials.len()
        ));
        stamp(&self.folder)
    }

    pub fn allow_on_cluster(&self) -> Result<()> {
        write(&self.folder.join(ON_CLUSTER), b"")
    }

    pub fn may_be_on_cluster(folder: &Path) -> bool {
        folder.join(ON_CLUSTER).exists()
    }

    /// Two servers would each count releases by themselves.
    pub fn lock(&self) -> Result<Flock<File>> {
        let lock = Flock::lock(File::open(self.folder.join(KEY))?, FlockArg::LockExclusiveNonblock);
        lock.ok().with_context(|| {
            format!("another broker serves {}; stop that one first", self.folder.display())
        })
    }

    pub fn rules(&self) -> Result<Rules> {
        Rules::read(&self.folder)
    }

    pub fn allow(&self, key: &str, name: &str) -> Result<()> {
        self.list(DEPOSITORS, key, name)?;
        let mark = self.folder.join(REVOKED).join(key);
        Ok(if mark.exists() { fs::remove_file(mark) } else { Ok(()) }?)
    }

    pub fn revoke_depositor(&self, key: &PublicKey) -> Result<()> {
        make_folder(&self.folder.join(REVOKED))?;
        write(&self.folder.join(REVOKED).join(key.to_string()), b"")
    }

    pub fn enrol(&self, chip: &str, name: &str) -> Result<()> {
        self.list(CHIPS, chip, name)?;
        self.log(json!({"event": "enrolled", "chip": chip, "name": name}))
    }

    fn list(&self, file: &str, value: &str, name: &str) -> Result<()> {
        let is_plain = check_note(name).is_ok();
        ensure!(is_plain, "--name {name:?} would be read as a second id; give another");
        // An editor may have saved the file as UTF-16.
        let path = self.folder.join(file);
        if files::read_bytes(&path, MAX_FILE_BYTES)?.contains(&0) {
            write(&path, files::read_text(&path, MAX_FILE_BYTES)?.as_bytes())?;
        }
        self.append(file, format!("{value} {}", printable(name)).trim_end())
    }

    pub fn endorsements(&self) -> Result<Endorsements> {
        Endorsements::in_folder(&self.folder.join(CERTIFICATES))
    }

    /// Held from reading a record to writing it, against other threads and the owner's commands.
    pub fn hold_records(&self) -> Result<(MutexGuard<'_, ()>, Flock<File>)> {
        let own = self.records.lock().unwrap_or_else(PoisonError::into_inner);
        let lock = Flock::lock(File::open(self.folder.join(JOBS))?, FlockArg::LockExclusive);
        Ok((own, lock.map_err(|(_, errno)| errno)?))
    }

    /// Keeps a job's last refused report, with which the owner can fetch its chip's certificate.
    pub fn keep_refused(&self, manifest: &Digest, report: &[u8]) -> Result<()> {
        let path = self.folder.join(REFUSED).join(format!("{manifest}.bin"));
        Ok(files::write_atomic(&path, report, 0o600, Durability::Cached)?)
    }

    pub fn is_refused(&self, file: &Path) -> bool {
        let places = file.canonicalize().ok().zip(self.folder.join(REFUSED).canonicalize().ok());
        places.is_some_and(|(file, refused)| file.starts_with(refused))
    }

    /// `entry` is an object, which gains the time.
    pub fn log(&self, mut entry: Value) -> Result<()> {
        (entry["format"], entry["time"]) = (json!(LOG_FORMAT), json!(now()));
        self.append(LOG, &entry.to_string())
    }

    /// A full disk or an editor may have left the last line open.
    fn append(&self, name: &str, line: &str) -> Result<()> {
        let path = self.folder.join(name);
        let append = || {
            let is_new = !path.exists();
            let file =
                File::options().read(true).append(true).create(true).mode(0o600).open(&path)?;
            let mut file =
                Flock::lock(file, FlockArg::LockExclusive).map_err(|(_, errno)| errno)?;
            if is_new {
                hand_over(&path)?;
            }
            let mut last = *b"\n";
            if let Some(at) = file.metadata()?.len().checked_sub(1) {
                file.read_exact_at(&mut last, at)?;
            }
            let start = if last == *b"\n" { "" } else { "\n" };
            file.write_all(format!("{start}{line}\n").as_bytes())?;
            // One sync may then serve many callers.
            anyhow::Ok(file.unlock().map_err(|(_, errno)| errno)?.sync_data()?)
        };
        append().with_context(|| format!("cannot write {}", path.display()))
    }
}

fn add_missing(folder: &Path, rules: &[(&str, String)]) -> Result<()> {
    let mut missing = rules.iter().filter(|(name, _)| !folder.join(name).exists());
    missing.try_for_each(|(name, text)| write(&folder.join(name), text.as_bytes()))
}

fn stamp(folder: &Path) -> Result<()> {
    write(&folder.join(VERSION), &serde_json::to_vec(&Version { format: FORMAT, since: now() })?)
}

pub(super) fn make_folder(path: &Path) -> Result<()> {
    if path.exists() {
        return Ok(());
    }
    files::make_private_dir(path, "check the broker's directory")?;
    hand_over(path)?;
    Ok(File::open(files::folder_of(path))?.sync_all()?)
}

pub(super) fn write(path: &Path, content: &[u8]) -> Result<()> {
    files::write_atomic(path, content, 0o600, Durability::Synced)?;
    hand_over(path)?;
    Ok(File::open(files::folder_of(path))?.sync_all()?)
}

/// Root may keep the directory of a broker that runs as another user.
fn hand_over(path: &Path) -> Result<()> {
    let folder = files::folder_of(path).metadata()?;
    if nix::unistd::geteuid().is_root() && folder.uid() != 0 {
        std::os::unix::fs::lchown(path, Some(folder.uid()), Some(folder.gid()))?;
    }
    Ok(())
}
