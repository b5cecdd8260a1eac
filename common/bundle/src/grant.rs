//! A broker's signed word that it accepted, for a job, the guest that made one report.

use serde::{Deserialize, Serialize};

use crate::broker::{Evidence, Nonce, SlurmJob, report_data};
use crate::bytes::{Bytes, Digest};
use crate::keys::{PublicKey, Purpose, Signature};
use crate::tasks::Run;

/// Format 1 has no run.
pub const FORMAT: u32 = 2;

/// The guest puts it together, and a receipt holds it. Nothing in it is secret.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    pub format: u32,
    pub nonce: Nonce,
    pub recipient: String,
    pub evidence: Evidence,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<Run>,
    /// Of [`statement`].
    pub signature: Signature,
}

/// The report data names the manifest and the Slurm job. An emulated guest has no report.
pub fn statement(report_data: &Bytes<64>, evidence: &Evidence) -> Vec<u8> {
    match evidence {
        Evidence::Hardware { report, .. } => [&report_data.0[..], b"H", report].concat(),
        Evidence::Emulated { .. } => [&report_data.0[..], b"E"].concat(),
    }
}

impl Grant {
    /// The data that its report must carry, if `broker` signed it for this manifest and job.
    pub fn check(
        &self,
        broker: &PublicKey,
        manifest: &Digest,
        job: &SlurmJob,
    ) -> Option<Bytes<64>> {
        let data =
            report_data(&self.nonce, manifest, Some(job), self.run.as_ref(), &self.recipient);
        let signed = statement(&data, &self.evidence);
        Purpose::Grant.verifies(broker, &signed, &self.signature).then_some(data)
    }
}
