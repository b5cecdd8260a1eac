//! Checking and decrypting a job's result.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use teesched_common::files;
use teesched_common::process::warn;
use teesched_sealing::archive::Fault;
use teesched_sealing::bytes::{Digest, digest};
use teesched_sealing::envelope::{self, Fingerprint};
use teesched_sealing::job::{SignedResult, Status};
use teesched_sealing::keys::Purpose;
use teesched_sealing::manifest::{MAX_BYTES, Manifest, file};

use crate::keyring::Keyring;
use crate::staging::Staging;
use crate::{EMULATED, printable};

/// The result is missing, altered or another job's.
#[derive(Debug)]
pub struct Rejected(String);

impl std::fmt::Display for Rejected {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} has no result to trust", self.0)
    }
}

/// Returns the job's exit code. Nothing is left in `output` unless all of the result is genuine.
pub fn run(bundle: &Path, output: &Path, allow_emulated: bool) -> Result<u8> {
    let rejected = || Rejected(bundle.display().to_string());
    let keyring = Keyring::open().with_context(rejected)?;
    let (manifest, id, result, fingerprint) = check(bundle, &keyring).with_context(rejected)?;
    // The host can sign any result for a trial, and hand its bundle back in place of a real one.
    let may_pass_for_real = keyring.has_real_jobs() && keyring.sealed_into(bundle).is_none();
    if manifest.allow_emulated && may_pass_for_real && !allow_emulated {
        let fault = "it holds a job that was sealed with --allow-emulated, whose result the \
            cluster could have written; if you expect that job here, add --allow-emulated";
        return Err(anyhow!(fault).context(rejected()));
    }
    let staging = Staging::new(output)?;
    let status: Status = envelope::open(result, &fingerprint, &keyring.results, staging.path())
        .map_err(|fault| match fault {
            Fault::Altered => altered().context(rejected()),
            Fault::Unwritable(..) => anyhow!("{fault}; make room, or give -o elsewhere"),
        })?;
    staging.finish(0o700)?;
    if manifest.allow_emulated {
        warn(format_args!("warning: the job was sealed with --allow-emulated: {EMULATED}"));
    }
    for warning in &status.warnings {
        warn(format_args!("warning: {}", printable(warning)));
    }
    let (name, code) = (printable(&status.name), status.exit_code);
    warn(format_args!(
        "job {id:.16}, {name}, exited with {code}; its result is in {}",
        output.display()
    ));
    Ok(code)
}

fn altered() -> anyhow::Error {
    anyhow!("{} was changed; copy it from the cluster again", file::RESULT)
}

fn check(bundle: &Path, keyring: &Keyring) -> Result<(Manifest, Digest, File, Fingerprint)> {
    let read = |name| files::read_bytes(&bundle.join(name), MAX_BYTES);
    let text = read(file::MANIFEST)?;
    let signature = String::from_utf8_lossy(&read(file::MANIFEST_SIGNATURE)?).parse();
    let own = keyring.signing.public();
    ensure!(
        signature.is_ok_and(|signature| Purpose::Manifest.verifies(&own, &text, &signature)),
        "its manifest was changed, or was not signed with the keys in {}; unseal where you sealed",
        keyring.folder.display()
    );
    let digest = digest(&text);
    ensure!(
        keyring.sealed_into(bundle).is_none_or(|sealed| sealed == digest),
        "it holds another of your jobs than the last that you sealed there; if you meant that, \
         rename the directory"
    );
    let manifest = Manifest::check(&text, &digest)?;
    let path = bundle.join(file::RESULT);
    ensure!(
        path.is_file() && bundle.join(file::RESULT_SIGNATURE).exists(),
        "{} or {} is missing; read the job's Slurm output, or copy both from the cluster",
        file::RESULT,
        file::RESULT_SIGNATURE
    );
    let fingerprint =
        SignedResult::check(&read(file::RESULT_SIGNATURE)?, &manifest.result_signer, &digest)?;
    let result = File::open(&path).with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(result.metadata()?.len() == fingerprint.bytes, altered());
    Ok((manifest, digest, result, fingerprint))
}
