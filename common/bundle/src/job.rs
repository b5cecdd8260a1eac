//! What is inside the two encrypted files, beside the user's own files, and the result's signature.

use std::ffi::OsString;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::bytes::Digest;
use crate::envelope::Fingerprint;
use crate::keys::{PublicKey, Purpose, Signature, SigningKey};

/// Of the result and its signature.
const RESULT_FORMAT: u32 = 1;
/// The user and group that own the root and run the script: `nobody`.
pub const USER: u32 = 65_534;
pub const SCRIPT: &str = "script";
pub const INPUT: &str = "input";

/// The note in the payload.
#[derive(Serialize, Deserialize)]
pub struct Job {
    /// The script's name, by which the user knows the result.
    pub name: String,
    /// What goes before the script's path, such as an interpreter.
    pub prefix: Vec<String>,
    pub arguments: Vec<OsString>,
    /// `NAME=VALUE`. A later entry wins.
    pub environment: Vec<OsString>,
    /// The cluster's commands that the root lacks. A job that runs one fails.
    #[serde(default)]
    pub stand_ins: Vec<String>,
    /// PKCS #8.
    #[serde(with = "hex")]
    pub result_key: Vec<u8>,
}

/// The note in the result.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Status {
    pub name: String,
    /// As a shell reports it.
    pub exit_code: u8,
    /// What the guest did to the job, which the job's own output may not show.
    pub warnings: Vec<String>,
    /// Why the output is not whole, whatever the script's exit code says.
    #[serde(default)]
    pub losses: Vec<String>,
    /// Whether the host stopped the script.
    #[serde(default)]
    pub cut_short: bool,
    /// The signal that the host had sent to the script.
    pub signal: Option<i32>,
}

/// How the guests of format 1 began a warning of a loss.
const OLD_LOSSES: [&str; 2] = ["out of memory", "the job's files filled"];

impl Status {
    /// The script's exit code, unless that is 0 and the result is not whole.
    pub fn final_code(&self) -> u8 {
        let is_loss = |warning: &String| OLD_LOSSES.iter().any(|loss| warning.starts_with(loss));
        let lacks = self.cut_short || !self.losses.is_empty() || self.warnings.iter().any(is_loss);
        self.exit_code.max(lacks.into())
    }
}

/// The guest's word that this file is the result of this manifest's job.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SignedResult {
    format: u32,
    manifest: Digest,
    result: Fingerprint,
    signature: Signature,
}

fn statement(manifest: &Digest, result: &Fingerprint) -> Vec<u8> {
    [&manifest.0[..], &result.bytes.to_le_bytes(), &result.head.0, &result.whole.0].concat()
}

impl SignedResult {
    pub fn write(key: &SigningKey, manifest: Digest, result: Fingerprint) -> Result<Vec<u8>> {
        let signature = key.sign(Purpose::Result, &statement(&manifest, &result));
        Ok(serde_json::to_vec(&Self { format: RESULT_FORMAT, manifest, result, signature })?)
    }

    pub fn check(json: &[u8], key: &PublicKey, manifest: &Digest) -> Result<Fingerprint> {
        let signed: Self = serde_json::from_slice(json).ok().context("its signature is damaged")?;
        ensure!(signed.format == RESULT_FORMAT, "its signature is in an unknown format");
        ensure!(signed.manifest == *manifest, "it is another job's");
        let statement = statement(manifest, &signed.result);
        ensure!(
            Purpose::Result.verifies(key, &statement, &signed.signature),
            "the job's guest did not sign it"
        );
        Ok(signed.result)
    }
}
