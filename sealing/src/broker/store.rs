//! The broker's directory. Each change is on the disk before anyone is told of it.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::fcntl::{Flock, FlockArg};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use teesched_bundle::broker::Policy;
use teesched_bundle::bytes::Digest;
use teesched_bundle::keys::{PublicKey, SigningKey};
use teesched_common::files::{self, Durability};
use teesched_verify::guest::Endorsements;

use crate::{now, printable};

pub const RECORD_FORMAT: u32 = 1;
const LOG_FORMAT: u32 = 1;
/// In place of a depositor's key.
pub const ANYONE: &str = "anyone";
const KEY: &str = "key.der";
const DEPOSITORS: &str = "depositors";
const MEASUREMENTS: &str = "measurements";
const CERTIFICATES: &str = "certs";
const JOBS: &str = "jobs";
const REFUSED: &str = "refused";
const LOG: &str = "log.jsonl";
const MAX_FILE_BYTES: u64 = 1 << 20;

/// It stays when its key has gone, so that the job cannot be deposited anew.
#[derive(Serialize, Deserialize)]
pub struct Record {
    pub format: u32,
    pub depositor: PublicKey,
    pub policy: Policy,
    pub released: u32,
    /// `None` once the policy is spent or has expired.
    pub key: Option<String>,
}

pub struct Store {
    folder: PathBuf,
    pub key: PublicKey,
    /// PKCS #8.
    pub private_key: Vec<u8>,
}

impl Store {
    pub fn create(folder: &Path) -> Result<Self> {
        ensure!(
            fs::read_dir(folder).map_or(true, |mut entries| entries.next().is_none()),
            "{} is not empty; give a new directory, or serve this one as it is",
            folder.display()
        );
        for part in [CERTIFICATES, JOBS, REFUSED] {
            files::make_private_dir(&folder.join(part), "give a directory that you may write")?;
        }
        fs::set_permissions(folder, Permissions::from_mode(0o700))?;
        for (name, content) in [
            (DEPOSITORS, &b"# Who may deposit: on each line a key, and then any name.\n"[..]),
            (MEASUREMENTS, b"# For jobs that name no measurement: one on each line.\n"),
            (KEY, &SigningKey::generate()?),
        ] {
            write(&folder.join(name), content)?;
        }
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
        Ok(Self { folder: folder.into(), key: key.public(), private_key })
    }

    /// Two servers would each count releases by themselves.
    pub fn lock(&self) -> Result<Flock<File>> {
        let lock = Flock::lock(File::open(self.folder.join(KEY))?, FlockArg::LockExclusiveNonblock);
        lock.ok().with_context(|| {
            format!("another broker serves {}; stop that one first", self.folder.display())
        })
    }

    /// The first word of each line that is no comment.
    fn list(&self, name: &str) -> Result<Vec<String>> {
        let text = files::read_text(&self.folder.join(name), MAX_FILE_BYTES)?;
        let words = text.lines().filter_map(|line| line.split_whitespace().next());
        Ok(words.filter(|word| !word.starts_with('#')).map(str::to_lowercase).collect())
    }

    pub fn may_deposit(&self, key: &PublicKey) -> Result<bool> {
        Ok(self.list(DEPOSITORS)?.iter().any(|word| word == ANYONE || *word == key.to_string()))
    }

    pub fn measurements(&self) -> Result<Vec<String>> {
        self.list(MEASUREMENTS)
    }

    pub fn allow(&self, key: &str, name: &str) -> Result<()> {
        // The file may have been edited, and left without its last line break.
        self.append(DEPOSITORS, &format!("\n{key} {}\n", printable(name)))
    }

    pub fn endorsements(&self) -> Endorsements {
        Endorsements::in_folder(&self.folder.join(CERTIFICATES))
    }

    fn path_of(&self, manifest: &Digest) -> PathBuf {
        self.folder.join(JOBS).join(format!("{manifest}.json"))
    }

    pub fn record(&self, manifest: &Digest) -> Result<Option<Record>> {
        let path = self.path_of(manifest);
        if !path.try_exists()? {
            return Ok(None);
        }
        let record = serde_json::from_slice::<Record>(&files::read_bytes(&path, MAX_FILE_BYTES)?);
        let record = record.ok().filter(|record| record.format == RECORD_FORMAT);
        record.map(Some).with_context(|| format!("{} is damaged or too new", path.display()))
    }

    pub fn save(&self, record: &Record) -> Result<()> {
        write(&self.path_of(&record.policy.manifest), &serde_json::to_vec(record)?)
    }

    pub fn jobs(&self) -> impl Iterator<Item = Digest> {
        let entries = fs::read_dir(self.folder.join(JOBS)).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.path().file_stem()?.to_str()?.parse().ok())
    }

    /// Keeps a job's last refused report, with which the owner can fetch its chip's certificate.
    pub fn keep_refused(&self, manifest: &Digest, report: &[u8]) -> Result<()> {
        let path = self.folder.join(REFUSED).join(format!("{manifest}.bin"));
        Ok(files::write_atomic(&path, report, 0o600, Durability::Cached)?)
    }

    /// `entry` is an object, which gains the time.
    pub fn log(&self, mut entry: Value) -> Result<()> {
        (entry["format"], entry["time"]) = (json!(LOG_FORMAT), json!(now()));
        self.append(LOG, &format!("{entry}\n"))
    }

    fn append(&self, name: &str, text: &str) -> Result<()> {
        let path = self.folder.join(name);
        let file = File::options().append(true).create(true).mode(0o600).open(&path);
        file.and_then(|mut file| file.write_all(text.as_bytes()).and_then(|()| file.sync_data()))
            .with_context(|| format!("cannot write {}", path.display()))
    }
}

fn write(path: &Path, content: &[u8]) -> Result<()> {
    files::write_atomic(path, content, 0o600, Durability::Synced)?;
    Ok(File::open(files::folder_of(path))?.sync_all()?)
}
