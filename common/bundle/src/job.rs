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
    /// PKCS #8.
    #[serde(with = "hex")]
    pub result_key: Vec<u8>,
}

/// The note in the result.
#[derive(Serialize, Deserialize)]
pub struct Status {
    pub name: String,
    /// As a shell reports it.
    pub exit_code: u8,
    /// What the guest did to the job, which the job's own output may not show.
    pub warnings: Vec<String>,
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
