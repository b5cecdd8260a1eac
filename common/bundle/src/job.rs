//! What is inside the two encrypted files, beside the user's own files, and the result's signature.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use teesched_common::asked::command::has;
use teesched_common::sealed::MODULE_COMMANDS;
use teesched_common::slurm::COMMANDS;

use crate::archive::{self, Item};
use crate::bytes::Digest;
use crate::envelope::Fingerprint;
use crate::keys::{Purpose, Signature, SigningKey};
use crate::manifest::Manifest;
use crate::tasks::{Run, Task};

/// Of the result and its signature. Format 1 has no certificate.
const RESULT_FORMAT: u32 = 2;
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
}

impl Job {
    /// Whether a payload with this note, unpacked into `folder`, holds only what `seal` puts there.
    /// Anything else could steer a job, and `broker approve` would not show it.
    pub fn is_all_of(&self, folder: &Path) -> bool {
        let is_usual = |item: Result<Item>| {
            item.is_ok_and(|Item { name, metadata: it, .. }| match name.to_str() {
                Some("" | INPUT) => it.is_dir(),
                Some(SCRIPT) => it.is_file(),
                _ => name.starts_with(INPUT) && (it.is_dir() || it.is_file()),
            })
        };
        let is_a_command = |name: &String| has(COMMANDS, name) || has(MODULE_COMMANDS, name);
        self.stand_ins.iter().all(is_a_command)
            && [SCRIPT, INPUT].iter().all(|name| folder.join(name).exists())
            && archive::list(Path::new(""), folder, false).all(is_usual)
    }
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
    /// Whether the script did not run, since an earlier run of its task had kept its output.
    #[serde(default)]
    pub skipped: bool,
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
    certificate: Option<Certificate>,
}

/// The broker's word that a signer is a guest's.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Certificate {
    pub run: Run,
    pub signature: Signature,
}

fn statement(manifest: &Digest, result: &Fingerprint) -> Vec<u8> {
    [&manifest.0[..], &result.bytes.to_le_bytes(), &result.head.0, &result.whole.0].concat()
}

impl SignedResult {
    pub fn write(
        key: &SigningKey,
        certificate: Certificate,
        manifest: Digest,
        result: Fingerprint,
    ) -> Result<Vec<u8>> {
        let signature = key.sign(Purpose::Result, &statement(&manifest, &result));
        let (format, certificate) = (RESULT_FORMAT, Some(certificate));
        Ok(serde_json::to_vec(&Self { format, manifest, result, signature, certificate })?)
    }

    /// `id` is the manifest's digest.
    pub fn check(json: &[u8], manifest: &Manifest, id: &Digest, task: Task) -> Result<Fingerprint> {
        let signed: Self = serde_json::from_slice(json).ok().context("its signature is damaged")?;
        let is_known = (1..=RESULT_FORMAT).contains(&signed.format);
        ensure!(is_known, "its signature is in an unknown format");
        ensure!(signed.manifest == *id, "it is another job's");
        let certified = signed.certificate.filter(|Certificate { run, signature }| {
            Purpose::Signer.verifies(&manifest.broker.key, &run.statement(id), signature)
        });
        ensure!(certified.is_none_or(|own| own.run.task == task), "it is another task's");
        let key = if manifest.has_runs() {
            certified.map(|own| own.run.signer)
        } else {
            manifest.result_signer
        };
        let statement = statement(id, &signed.result);
        ensure!(
            key.is_some_and(|key| Purpose::Result.verifies(&key, &statement, &signed.signature)),
            "the job's guest did not sign it"
        );
        Ok(signed.result)
    }
}
