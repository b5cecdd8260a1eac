//! The line of a sealed job's batch script that tells the cluster what it may know of the job.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::{Error, Result, fail, files};

pub const FORMAT: u32 = 1;
pub const BATCH_SCRIPT: &str = "job.sbatch";
/// Slurm's usual limit.
pub const MAX_SCRIPT_BYTES: u64 = 4 << 20;
const MARK: &str = "#SEALED ";
/// What to do with a job that is at a sealed level, and was not sealed.
const REMEDY: &str = "run `teesched seal` on your own machine, then `sbatch BUNDLE/job.sbatch`";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Header {
    pub format: u32,
    /// The digest of the bundle's manifest.
    #[serde(with = "hex")]
    pub manifest: [u8; 32],
    /// What the guest checks, and what it decrypts, before the script starts.
    pub root_mib: u32,
    pub input_mib: u32,
    /// Whether the inputs are kept on a disk, and not in the guest's memory.
    pub on_disk: bool,
    /// How often the job is requeued if its broker cannot be reached.
    pub requeues: u32,
}

impl Header {
    pub fn line(&self) -> serde_json::Result<String> {
        Ok(format!("{MARK}{}", serde_json::to_string(self)?))
    }

    /// What its inputs take of the guest's memory. Natively they are on a disk, so the job's own
    /// request leaves them out.
    pub fn memory_mib(&self) -> u64 {
        if self.on_disk { 0 } else { self.input_mib.into() }
    }

    pub fn of_bundle(folder: &Path) -> Result<Self> {
        Self::of(Some(&files::read_bytes(&folder.join(BATCH_SCRIPT), MAX_SCRIPT_BYTES)?))
    }

    /// `script` is `None` for a step of srun or salloc.
    pub fn of(script: Option<&[u8]>) -> Result<Self> {
        let mut lines = script.unwrap_or_default().split(|byte| *byte == b'\n');
        let Some(json) = lines.find_map(|line| line.strip_prefix(MARK.as_bytes())) else {
            fail!("only a bundle's job.sbatch runs at a sealed level; {REMEDY}");
        };
        let header: Self = serde_json::from_slice(json).map_err(|_| {
            Error("the #SEALED line of job.sbatch is damaged; copy the bundle again".into())
        })?;
        if header.format != FORMAT {
            fail!(
                "bundle format {} is unknown here; ask your administrator to upgrade teesched",
                header.format
            );
        }
        Ok(header)
    }
}
