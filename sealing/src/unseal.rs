//! Checking and decrypting a job's result.

use std::fs::{self, File};
use std::path::{Component, Path};

use anyhow::{Context, Result, anyhow, ensure};
use teesched_bundle::archive::{self, Fault, Item};
use teesched_bundle::bytes::{Digest, digest};
use teesched_bundle::envelope::{self, Fingerprint};
use teesched_bundle::job::{SignedResult, Status};
use teesched_bundle::keys::Purpose;
use teesched_bundle::manifest::{MAX_BYTES, Manifest, file};
use teesched_common::files;
use teesched_common::process::warn;

use crate::keyring::Keyring;
use crate::staging::Staging;
use crate::{EMULATED, printable};

/// The result is missing, altered or another job's.
#[derive(Debug, thiserror::Error)]
#[error("{0} has no result to trust")]
pub struct Rejected(String);

/// Returns the job's exit code. Nothing is left in `output` unless all of the result is genuine.
pub fn run(bundle: &Path, output: &Path, allow_emulated: bool) -> Result<u8> {
    let rejected = || Rejected(bundle.display().to_string());
    let keyring = Keyring::open().with_context(rejected)?;
    let sealed @ [sealed_here, _] = keyring.sealed_into(bundle);
    let (manifest, id, result, fingerprint) =
        check(bundle, &keyring, &sealed).with_context(rejected)?;
    // The host can sign any result for a trial, and hand its bundle back in place of a real one.
    let may_pass_for_real = keyring.has_real_jobs() && sealed_here.is_none();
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
    if manifest.allow_emulated {
        drop_outward_links(staging.path())?;
    }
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

/// Through a forged link, whoever copies the result or seals it again would give away other files.
fn drop_outward_links(folder: &Path) -> Result<()> {
    let (mut count, mut first) = (0, None);
    for item in archive::list(Path::new(""), folder, false) {
        let Item { name, source, metadata } = item?;
        if metadata.is_symlink() && !stays_in_output(&name, &source.read_link()?) {
            fs::remove_file(source)?;
            (count, first) = (count + 1, first.or(Some(name)));
        }
    }
    if let Some(name) = first {
        warn(format_args!(
            "warning: {count} links were left out, such as {}; under --allow-emulated, a link must \
             be relative and stay inside /output",
            printable(&name.to_string_lossy())
        ));
    }
    Ok(())
}

/// Only a leading `..` is safe, since a later one may follow another link.
fn stays_in_output(link: &Path, target: &Path) -> bool {
    let depth = link.components().count().saturating_sub(2);
    let ups = target.components().take(depth).take_while(|part| *part == Component::ParentDir);
    let mut rest = target.components().skip(ups.count());
    rest.all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

fn altered() -> anyhow::Error {
    anyhow!("{} was changed; copy it from the cluster again", file::RESULT)
}

/// `sealed` has the jobs that the keyring remembers for this place.
fn check(
    bundle: &Path,
    keyring: &Keyring,
    sealed: &[Option<Digest>],
) -> Result<(Manifest, Digest, File, Fingerprint)> {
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
        sealed.iter().flatten().all(|job| *job == digest),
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
