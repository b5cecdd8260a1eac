//! Checking and decrypting a job's result.

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::sys::signal::Signal;
use teesched_bundle::archive::{self, Fault, Item};
use teesched_bundle::bytes::{Digest, digest};
use teesched_bundle::envelope::{self, Fingerprint};
use teesched_bundle::job::{INPUT, SignedResult, Status};
use teesched_bundle::keys::Purpose;
use teesched_bundle::manifest::{MAX_BYTES, Manifest, file};
use teesched_bundle::results::Slot;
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
/// `given` is a bundle, or one of the results in it.
pub fn run(given: &Path, output: &Path, allow_emulated: bool, allow_signal: bool) -> Result<u8> {
    let named = Slot::of(given).filter(|_| !given.is_dir());
    let bundle = if named.is_some() { files::folder_of(given) } else { given };
    let rejected = || Rejected(bundle.display().to_string());
    let keyring = Keyring::open().with_context(rejected)?;
    let sealed @ [sealed_here, _] = keyring.sealed_into(bundle);
    let (manifest, id) = check(bundle, &keyring, &sealed).with_context(rejected)?;
    let results = Results { bundle, manifest: &manifest, id, keyring: &keyring };
    let mut slots = named.map_or_else(|| Slot::all(bundle), |slot| vec![slot]);
    if slots.is_empty() {
        slots.push(Slot::Main);
    }
    let mut damaged = Vec::new();
    let mut ranked = results.ranked(&slots, &mut damaged).into_iter();
    let mut next = |damaged: &mut Vec<(Slot, anyhow::Error)>| {
        ranked.next().ok_or_else(|| damaged.swap_remove(damaged.len() - 1).1.context(rejected()))
    };
    let mut slot = next(&mut damaged)?;
    // The host can sign any result for a trial, and hand its bundle back in place of a real one.
    let may_pass_for_real = keyring.has_real_jobs() && sealed_here.is_none();
    if manifest.allow_emulated && may_pass_for_real && !allow_emulated {
        let fault = "it holds a job that was sealed with --allow-emulated, whose result the \
            cluster could have written; if you expect that job here, add --allow-emulated";
        return Err(anyhow!(fault).context(rejected()));
    }
    let staging = Staging::new(output)?;
    let status: Status = loop {
        let (result, fingerprint) = results.open(slot).with_context(rejected)?;
        match envelope::open(result, &fingerprint, &keyring.results, staging.path()) {
            Ok(status) => break status,
            Err(Fault::Altered) => damaged.push((slot, altered(slot))),
            Err(fault) => bail!("{fault}; make room, or give -o elsewhere"),
        }
        slot = next(&mut damaged)?;
        staging.empty()?;
    };
    outward_links(staging.path(), manifest.allow_emulated)?;
    let has_inputs = staging.path().join(INPUT).exists();
    staging.finish(0o700)?;
    if manifest.allow_emulated {
        warn(format_args!("warning: the job was sealed with --allow-emulated: {EMULATED}"));
    }
    for (skipped, fault) in damaged {
        warn(format_args!("warning: skipped {}: {fault:#}", skipped.result(bundle).display()));
        slots.retain(|slot| *slot != skipped);
    }
    if let Some(last) = slots.last().filter(|last| **last != slot) {
        warn(format_args!(
            "warning: this is the result of an earlier run, since the last did not end as well; \
             to see that one, unseal {}",
            last.result(bundle).display()
        ));
    }
    if has_inputs {
        let folder = output.join(INPUT);
        warn(format_args!("what the script wrote in /input is in {}", folder.display()));
    }
    report(&status, &id, output);
    // The host chooses when the signal comes, and so how much of the work a trap leaves undone.
    if status.final_code() == 0 && status.signal.is_some() && !allow_signal {
        warn("if the script's work is whole in spite of that signal, add --allow-signal");
        return Ok(1);
    }
    Ok(status.final_code())
}

fn report(status: &Status, id: &Digest, output: &Path) {
    for warning in &status.warnings {
        warn(format_args!("warning: {}", printable(warning)));
    }
    if let Some(number) = status.signal {
        let name = Signal::try_from(number).map_or(format!("signal {number}"), |s| s.to_string());
        warn(format_args!(
            "the cluster sent the script {name}, so the job may have been cut short"
        ));
    }
    status.losses.iter().for_each(|loss| warn(printable(loss)));
    let (name, code) = (printable(&status.name), status.exit_code);
    let ending = if status.cut_short {
        "was cut short, by its time limit or by a cancellation; its result so far".into()
    } else if status.final_code() != code || !status.losses.is_empty() {
        format!("exited with {code}, but its output is not whole; what there is of it")
    } else {
        format!("exited with {code}; its result")
    };
    warn(format_args!("job {id:.16}, {name}, {ending} is in {}", output.display()));
}

/// Tells of links that lead out of the result. A trial's are removed: through a forged one, whoever
/// copies the result or seals it again would give away other files.
fn outward_links(folder: &Path, is_trial: bool) -> Result<()> {
    let (mut count, mut first) = (0, None);
    for item in archive::list(Path::new(""), folder, false) {
        let Item { name, source, metadata } = item?;
        let depth = name.components().count().saturating_sub(2);
        if metadata.is_symlink() && !archive::stays_within(depth, &source.read_link()?) {
            if is_trial {
                fs::remove_file(source)?;
            }
            (count, first) = (count + 1, first.or(Some(name)));
        }
    }
    match first.map(|name| printable(&name.to_string_lossy())) {
        Some(name) if is_trial => warn(format_args!(
            "warning: {count} links were left out, such as {name}; under --allow-emulated, a link \
             must be relative and stay inside /output"
        )),
        Some(name) => warn(format_args!(
            "warning: {count} links lead to files that are not in the result, such as {name}"
        )),
        None => {}
    }
    Ok(())
}

fn altered(slot: Slot) -> anyhow::Error {
    anyhow!("{} was changed; copy it from the cluster again", slot.result(Path::new("")).display())
}

/// The results in a bundle whose manifest is the user's own.
struct Results<'a> {
    bundle: &'a Path,
    manifest: &'a Manifest,
    id: Digest,
    keyring: &'a Keyring,
}

impl Results<'_> {
    /// Best first: runs that succeeded with no signal, then with one, then the rest. Of equals, the
    /// last run is first. Those that do not open go to `damaged`.
    fn ranked(&self, slots: &[Slot], damaged: &mut Vec<(Slot, anyhow::Error)>) -> Vec<Slot> {
        let mut ranked = Vec::new();
        for &slot in slots {
            let status = self.open(slot).and_then(|(file, fingerprint)| {
                envelope::note::<Status>(file, &fingerprint, &self.keyring.results)
                    .map_err(|_| altered(slot))
            });
            match status.map(|status| (status.final_code() == 0, status.signal.is_none())) {
                Ok((is_good, is_calm)) => ranked.push((is_good, is_good && is_calm, slot)),
                Err(fault) => damaged.push((slot, fault)),
            }
        }
        ranked.sort_unstable();
        ranked.into_iter().rev().map(|(.., slot)| slot).collect()
    }

    fn open(&self, slot: Slot) -> Result<(File, Fingerprint)> {
        let (path, signature) = (slot.result(self.bundle), slot.signature(self.bundle));
        ensure!(
            path.is_file() && signature.exists(),
            "{} or {} is missing; read the job's Slurm output, or copy both from the cluster",
            slot.result(Path::new("")).display(),
            slot.signature(Path::new("")).display()
        );
        let signature = files::read_bytes(&signature, MAX_BYTES)?;
        let fingerprint = SignedResult::check(&signature, &self.manifest.result_signer, &self.id)?;
        let result =
            File::open(&path).with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(result.metadata()?.len() == fingerprint.bytes, altered(slot));
        Ok((result, fingerprint))
    }
}

/// `sealed` has the jobs that the keyring remembers for this place.
fn check(
    bundle: &Path,
    keyring: &Keyring,
    sealed: &[Option<Digest>],
) -> Result<(Manifest, Digest)> {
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
    Ok((Manifest::check(&text, &digest)?, digest))
}
