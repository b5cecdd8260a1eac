//! The receipt format: what a tagged job leaves its owner. See docs/receipts.md.

mod folder;
pub mod launch;
mod roster;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha512};

pub use self::folder::{Folder, Found, is_job_id};
pub use self::roster::{Member, PublicKey, Roster};
use crate::decision::Decision;
use crate::order::Order;
use crate::site::Launcher;
use crate::slurm::array::ArrayTask;
use crate::{Error, Result, fail, files};

pub const FORMAT: u32 = 1;
/// The same with a [`Roster`], which a release that knew only format 1 would leave unchecked.
pub const LINKED_FORMAT: u32 = 2;
pub const MAX_BYTES: u64 = 1 << 20;

/// The keys of a receipt that its hardware report is bound to.
const BOUND_KEYS: [&str; 4] = ["decision", "job_id", "step_id", "task"];

/// The bytes that a hardware report is bound to.
pub type ReportData = [u8; 64];

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Receipt {
    pub format: u32,
    pub job_id: u32,
    /// `None` for the batch script.
    pub step_id: Option<u32>,
    pub task: u32,
    pub array: Option<ArrayTask>,
    /// The platform as messages name it, so an emulated one says so.
    pub platform: String,
    pub node: String,
    /// Unix time.
    pub started_at: u64,
    /// For the whole job, start-up included.
    pub predicted_s: Option<f64>,
    pub elapsed_s: f64,
    /// The part of `elapsed_s` before the job's first instruction, where the launcher can tell.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub startup_s: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
    /// `None` if a signal ended the job, or if the code is sealed.
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    /// Why the launcher could not run the job, or could not write its output.
    pub failure: Option<String>,
    pub launcher: Launcher,
    /// The back end's own settings. They hold no arguments and no environment.
    pub settings: BTreeMap<String, Value>,
    pub decision: Decision,
    pub evidence: Option<Evidence>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sealed: Option<Sealed>,
    /// For a guest that was linked to others.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub roster: Option<Roster>,
}

/// What leads from a sealed job's decision to the report that its broker accepted.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Sealed {
    /// The digest of the manifest.
    #[serde(with = "hex")]
    pub id: [u8; 32],
    /// The bundle's job.sbatch.
    #[serde(with = "hex")]
    pub script: Vec<u8>,
    pub manifest: String,
    /// The broker's grant, as the guest handed it out.
    pub release: Option<Value>,
}

/// What a job used inside its guest. Slurm sees only the guest as a whole.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub peak_memory_mib: u64,
    pub cpu_s: f64,
    /// Whether the guest killed a process for want of memory.
    pub out_of_memory: bool,
}

/// A hardware report, as the guest or the enclave got it. Bytes are stored in hexadecimal.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Evidence {
    /// An SEV-SNP attestation report, or an SGX or TDX quote.
    #[serde(with = "hex")]
    pub report: Vec<u8>,
    /// The GHCB certificate table that an SNP host may supply (configfs-tsm's `auxblob`).
    #[serde(default, with = "hex", skip_serializing_if = "Vec::is_empty")]
    pub certificates: Vec<u8>,
}

impl Receipt {
    /// Reads a receipt, and works out the report data that its evidence must carry.
    pub fn from_json(text: &str) -> Result<(Self, ReportData)> {
        let unreadable = |e| Error(format!("not a receipt ({e}); give one that a job left"));
        let stored: Value = serde_json::from_str(text).map_err(unreadable)?;
        let known = u64::from(FORMAT)..=u64::from(LINKED_FORMAT);
        if let Some(format) = stored["format"].as_u64().filter(|n| !known.contains(n)) {
            fail!("receipt format {format} is unknown to this release; upgrade teesched");
        }
        // From the text, so that a key written twice is refused.
        let (receipt, of_task): (Self, _) =
            (serde_json::from_str(text).map_err(unreadable)?, binding(&stored));
        let data = receipt.roster.as_ref().map_or(of_task, |roster| roster.bind(&of_task));
        Ok((receipt, data))
    }

    pub fn read(path: &Path) -> Result<Self> {
        Ok(Self::from_json(&files::read_text(path, MAX_BYTES)?)?.0)
    }

    pub fn file_name(&self) -> String {
        let job = format!("{}-{}", self.decision.cluster.replace('/', "_"), self.job_id);
        match self.step_id {
            None => format!("{job}.json"),
            Some(step) => format!("{job}.{step}.{}.json", self.task),
        }
    }
}

/// Where the current user's receipts are.
pub fn directory() -> Result<PathBuf> {
    Ok(files::user_data_dir()?.join("receipts"))
}

/// The 64 bytes that this task's guest or enclave puts in its hardware report.
pub fn report_data(order: &Order) -> ReportData {
    binding(&json!({
        "decision": order.decision,
        "job_id": order.job_id,
        "step_id": order.step_id,
        "task": order.task,
    }))
}

/// Hashes JSON values, not this release's structs, so that a receipt still verifies after the
/// decision has gained keys, or after a tool has reformatted the file.
fn binding(receipt: &Value) -> ReportData {
    let bound = BOUND_KEYS.map(|key| receipt[key].clone());
    let text = format!("teesched receipt {FORMAT}\n{}", canonical(&Value::from(bound.to_vec())));
    Sha512::digest(text).into()
}

/// Compact JSON with sorted keys, and numbers in their shortest decimal form.
fn canonical(value: &Value) -> String {
    match value {
        Value::Array(items) => {
            format!("[{}]", items.iter().map(canonical).collect::<Vec<_>>().join(","))
        }
        Value::Object(map) => {
            let sorted: BTreeMap<_, _> = map.iter().collect();
            let members = sorted.iter().map(|(k, v)| format!("{}:{}", json!(k), canonical(v)));
            format!("{{{}}}", members.collect::<Vec<_>>().join(","))
        }
        Value::Number(number) if number.is_f64() => number.as_f64().unwrap_or_default().to_string(),
        other => other.to_string(),
    }
}
