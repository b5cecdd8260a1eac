//! The site file, teesched.toml: levels, minimum levels and platforms.

mod check;
mod gramine;
mod level;
mod owner;
mod platform;
mod qemu;
mod quotes;
mod spelling;
mod tee;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub use gramine::GramineSettings;
pub use level::{Level, Minimum, Requirement, is_tag, split_levels};
pub use owner::{Owner, group_exists, lineage};
pub use platform::{Launcher, Network, NumaPolicy, Platform, is_written, label};
pub use qemu::{HugePages, PortRange, Ports, QemuSettings};
pub use quotes::QuoteSocket;
pub use tee::{Property, Tee};

use crate::{Error, Result, files, slurm};

pub const FORMAT: u32 = 1;
pub const MAX_BYTES: u64 = 256 << 10;
const FILE_NAME: &str = "teesched.toml";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Site {
    pub format: u32,
    /// Holds the live model, its earlier versions and the site's measurements.
    pub state_dir: PathBuf,
    pub audit_log: PathBuf,
    /// Where decisions are signed and checked, if not at the munged that Slurm uses.
    pub munge_socket: Option<PathBuf>,
    /// Partitions that, like the cluster's default, a request names without preferring them.
    pub default_partitions: Vec<String>,
    #[serde(rename = "level")]
    pub levels: BTreeMap<String, Level>,
    #[serde(rename = "minimum")]
    pub minimums: Vec<Minimum>,
    #[serde(rename = "platform")]
    pub platforms: BTreeMap<String, Platform>,
}

impl Default for Site {
    fn default() -> Self {
        Self {
            format: FORMAT,
            state_dir: "/var/lib/teesched".into(),
            audit_log: "/var/log/teesched/audit.jsonl".into(),
            munge_socket: None,
            default_partitions: Vec::new(),
            levels: BTreeMap::new(),
            minimums: Vec::new(),
            platforms: BTreeMap::new(),
        }
    }
}

impl Site {
    /// The default levels and one typical platform of each TEE. Its state is the user's own.
    pub fn reference() -> Self {
        let platforms =
            Tee::HARDWARE.map(|tee| (tee.name().into(), Platform::reference(tee))).into();
        let mut site = Self { platforms, ..Self::default() };
        if let Ok(own) = files::user_data_dir() {
            site.state_dir = own;
        }
        level::add_defaults(&mut site.levels);
        site
    }

    /// Parses and checks the text of the site file at `path`, which relative paths start from.
    pub fn from_toml(text: &str, path: &Path) -> Result<Self> {
        files::check_letters(text, path)?;
        let site = Self::from_accepted_toml(text, path)?;
        check::check_entries(&site).map_err(|e| Error(format!("{}: {e}", path.display())))?;
        Ok(site)
    }

    /// For a file that an earlier release may have accepted: one entry that matches nothing must
    /// not take its other rules out of force.
    pub fn from_accepted_toml(text: &str, path: &Path) -> Result<Self> {
        let mut site = check::parse(text).map_err(|e| Error(format!("{}: {e}", path.display())))?;
        let file = std::path::absolute(path).unwrap_or_else(|_| path.into());
        let folder = file.parent().unwrap_or(Path::new("/"));
        site.state_dir = folder.join(&site.state_dir);
        site.audit_log = folder.join(&site.audit_log);
        Ok(site)
    }

    pub fn load(path: &Path) -> Result<Self> {
        Self::from_toml(&files::read_text(path, MAX_BYTES)?, path)
    }

    /// The site file that commands use: `explicit`, else `$TEESCHED_CONFIG`, else the one beside
    /// slurm.conf if it exists.
    pub fn find(explicit: Option<&Path>) -> Option<PathBuf> {
        explicit
            .map(PathBuf::from)
            .or_else(|| files::path_variable("TEESCHED_CONFIG"))
            .or_else(|| Some(Self::beside(&slurm::conf_path())).filter(|path| path.exists()))
    }

    /// The site file that belongs to a slurm.conf.
    pub fn beside(slurm_conf: &Path) -> PathBuf {
        slurm_conf.with_file_name(FILE_NAME)
    }

    /// The site that [`Site::find`] finds, else the reference one.
    pub fn discover(explicit: Option<&Path>) -> Result<Self> {
        Self::find(explicit).map_or_else(|| Ok(Self::reference()), |path| Self::load(&path))
    }

    /// The live model. Until one has been promoted the file is absent and the shipped model applies.
    pub fn model_path(&self) -> PathBuf {
        self.state_dir.join("model.json")
    }

    /// The snapshot that `teesched load` writes.
    pub fn load_path(&self) -> PathBuf {
        self.state_dir.join("load.json")
    }

    pub fn platform(&self, name: &str) -> Result<&Platform> {
        self.platforms
            .get(name)
            .ok_or_else(|| spelling::unknown("platform", name, self.platforms.keys()))
    }
}
