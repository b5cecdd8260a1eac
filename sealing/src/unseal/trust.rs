//! Whether a bundle is the user's own, or a job on their data.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use teesched_bundle::bytes::{Digest, digest};
use teesched_bundle::keys::Purpose;
use teesched_bundle::manifest::{MAX_BYTES, Manifest, file};
use teesched_common::files;

use crate::keyring::Keyring;

pub struct Trusted<'a> {
    pub bundle: &'a Path,
    pub keyring: &'a Keyring,
    pub manifest: Manifest,
    pub id: Digest,
    /// Whether the cluster could have written its result.
    pub is_trial: bool,
    /// If not, the user owns some of its data.
    pub is_own: bool,
}

impl<'a> Trusted<'a> {
    pub fn check(bundle: &'a Path, keyring: &'a Keyring, allow_emulated: bool) -> Result<Self> {
        let read = |name| files::read_bytes(&bundle.join(name), MAX_BYTES);
        let text = read(file::MANIFEST)?;
        let (id, own) = (digest(&text), keyring.signing.public());
        let signature = String::from_utf8_lossy(&read(file::MANIFEST_SIGNATURE)?).parse();
        let is_own = signature.is_ok_and(|it| Purpose::Manifest.verifies(&own, &text, &it));
        let manifest = Manifest::parse(&text);
        // The broker of the user's data vouches for no guest of a job that it has not checked.
        let sets = manifest.iter().filter(|job| job.has_runs()).flat_map(|job| {
            let sets = job.origins.iter().filter_map(|origin| keyring.own_set(&origin.id));
            sets.filter(|set| set.broker == job.broker.key)
        });
        let is_all_trial = sets.map(|set| set.allow_emulated).min().filter(|_| !is_own);
        if !is_own && is_all_trial.is_none() {
            bail!(
                "its manifest was changed, or was not signed with the keys in {}; unseal where you \
                 sealed the job or its data",
                keyring.folder.display()
            );
        }
        let sealed @ [sealed_here, _] = keyring.sealed_into(bundle);
        ensure!(
            sealed.iter().flatten().all(|job| *job == id),
            "it holds another of your jobs than the last that you sealed there; if you meant that, \
             rename the directory"
        );
        let manifest = manifest?;
        let is_trial = manifest.allow_emulated || is_all_trial == Some(true);
        // The host can sign any result for a trial, and hand its bundle back in place of a real one.
        ensure!(
            !is_trial || !keyring.has_real_jobs() || sealed_here.is_some() || allow_emulated,
            "it holds a job that was sealed with --allow-emulated, whose result the cluster could \
             have written; if you expect that job here, add --allow-emulated"
        );
        Ok(Self { bundle, keyring, manifest, id, is_trial, is_own })
    }
}
