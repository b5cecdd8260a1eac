//! The user's keys, and what they remember of brokers, bundles and data sets.

use std::env;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use teesched_bundle::bytes::{Digest, digest};
use teesched_bundle::keys::{self, Identity, PublicKey, SigningKey};
use teesched_common::files::{self, Durability};

use crate::{places, premises};

/// Of [`KEYS`].
const FORMAT: u32 = 1;
const KEYS: &str = "keys.json";
const BROKERS: &str = "brokers";
const BUNDLES: &str = "bundles";
const SETS: &str = "data-sets";
const REAL: &str = "has-real-jobs";

#[derive(Serialize, Deserialize)]
struct Stored {
    format: u32,
    #[serde(with = "hex")]
    signing: Vec<u8>,
    results: String,
}

/// A data set that the user sealed.
#[derive(Serialize, Deserialize)]
pub struct OwnSet {
    pub broker: PublicKey,
    pub allow_emulated: bool,
}

pub struct Keyring {
    pub folder: PathBuf,
    /// Signs manifests and deposits.
    pub signing: SigningKey,
    pub results: Identity,
}

impl Keyring {
    fn folder() -> Result<PathBuf> {
        Ok(files::user_data_dir()?.join("sealing"))
    }

    pub fn open() -> Result<Self> {
        Self::open_in(Self::folder()?)
    }

    fn open_in(folder: PathBuf) -> Result<Self> {
        let path = folder.join(KEYS);
        ensure!(
            path.exists(),
            "there are no keys in {}; unseal on the machine that sealed the job, or copy that \
             folder from it",
            folder.display()
        );
        let parse = |text: &[u8]| {
            let stored: Stored = serde_json::from_slice(text).ok()?;
            let signing = SigningKey::from_pkcs8(&stored.signing).ok()?;
            let results = keys::identity(&stored.results).ok()?;
            (stored.format == FORMAT).then_some(Self { folder, signing, results })
        };
        parse(&files::read_bytes(&path, 4096)?).with_context(|| {
            format!("{} is damaged or too new; restore it, or upgrade teesched", path.display())
        })
    }

    pub fn open_or_create(premises: &premises::Options) -> Result<Self> {
        let folder = Self::folder()?;
        premises.check(&folder)?;
        Self::create_in(&folder)
    }

    /// Keys that are there already stay.
    pub fn create_in(folder: &Path) -> Result<Self> {
        for part in [BROKERS, BUNDLES, SETS] {
            files::make_private_dir(&folder.join(part), "set XDG_DATA_HOME to a writable folder")?;
        }
        let path = folder.join(KEYS);
        let create = || {
            let results = keys::secret_text(&Identity::generate());
            let stored = Stored { format: FORMAT, signing: SigningKey::generate()?, results };
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            file.write_all(&serde_json::to_vec(&stored)?)?;
            file.as_file().sync_all()?;
            // Of two that start together, the first one's keys stay.
            let placed = file.persist_noclobber(&path).map(drop);
            placed.or_else(|error| if path.exists() { Ok(()) } else { Err(error) })?;
            anyhow::Ok(File::open(folder)?.sync_all()?)
        };
        if !path.exists() {
            create().with_context(|| format!("cannot write {}", path.display()))?;
        }
        Self::open_in(folder.into())
    }

    pub fn file(&self) -> PathBuf {
        self.folder.join(KEYS)
    }

    /// The brokers that this user made.
    pub fn brokers(&self) -> Vec<PublicKey> {
        let entries = fs::read_dir(self.folder.join(BROKERS)).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
    }

    pub fn remember_broker(&self, key: &PublicKey) -> Result<()> {
        let path = self.folder.join(BROKERS).join(key.to_string());
        Ok(files::write_atomic(&path, b"", 0o600, Durability::Cached)?)
    }

    /// The records for a bundle's path as the user knows it, and for where its folder really is.
    /// Any part of that path may have come back from the cluster as a link.
    fn records(&self, bundle: &Path) -> Result<[PathBuf; 2]> {
        let here = env::current_dir()?;
        let shells = env::var_os("PWD").map(PathBuf::from);
        let shells = shells.filter(|path| path.canonicalize().is_ok_and(|path| path == here));
        let known = places::as_typed(&shells.unwrap_or(here).join(bundle))?;
        let real = match bundle.file_name() {
            Some(name) => files::folder_of(bundle).canonicalize()?.join(name),
            None => bundle.canonicalize()?,
        };
        let name = |place: PathBuf| digest(place.as_os_str().as_bytes()).to_string();
        Ok([known, real].map(|place| self.folder.join(BUNDLES).join(name(place))))
    }

    pub fn remember_bundle(&self, bundle: &Path, manifest: &Digest) -> Result<()> {
        for record in self.records(bundle)? {
            files::write_atomic(
                &record,
                manifest.to_string().as_bytes(),
                0o600,
                Durability::Cached,
            )?;
        }
        Ok(())
    }

    pub fn remember_set(&self, id: &Digest, set: &OwnSet) -> Result<()> {
        let path = self.folder.join(SETS).join(id.to_string());
        files::write_atomic(&path, &serde_json::to_vec(set)?, 0o600, Durability::Synced)?;
        if set.allow_emulated { Ok(()) } else { self.remember_real_job() }
    }

    pub fn own_set(&self, id: &Digest) -> Option<OwnSet> {
        serde_json::from_slice(&fs::read(self.folder.join(SETS).join(id.to_string())).ok()?).ok()
    }

    pub fn remember_real_job(&self) -> Result<()> {
        Ok(files::write_atomic(&self.folder.join(REAL), b"", 0o600, Durability::Synced)?)
    }

    /// Whether the user has sealed any job or data for hardware alone.
    pub fn has_real_jobs(&self) -> bool {
        self.folder.join(REAL).exists()
    }

    /// The job that was last sealed into this path, and the last one into the place that it leads to.
    pub fn sealed_into(&self, bundle: &Path) -> [Option<Digest>; 2] {
        let read = |record| fs::read_to_string(record).ok()?.parse().ok();
        self.records(bundle).map_or([None; 2], |records| records.map(read))
    }
}
