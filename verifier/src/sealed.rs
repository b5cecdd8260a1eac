//! What ties a sealed job's receipt to a report.
//!
//! The decision names a batch script, the script a manifest, and the manifest a broker. That
//! broker signed the report, which was launched for the manifest and made for the Slurm job.

use teesched_bundle::broker;
use teesched_bundle::bytes::Bytes;
use teesched_bundle::grant::{self, Grant};
use teesched_bundle::keys::PublicKey;
use teesched_bundle::manifest::Manifest;
use teesched_bundle::tasks;
use teesched_common::decision::sha256_hex;
use teesched_common::receipt::{Evidence, Receipt, ReportData};
use teesched_common::sealed::Header;

use crate::verification::{Topic, Verification};

/// A report that the job's own broker accepted, and what it must say.
pub struct Release {
    pub evidence: Evidence,
    pub launch_data: [u8; 32],
    pub report_data: ReportData,
}

/// `brokers` are those that the user trusts, if they named any.
pub fn release(
    receipt: &Receipt,
    binding: &ReportData,
    brokers: &[PublicKey],
    result: &mut Verification,
) -> Option<Release> {
    let outcome = follow(receipt, binding, brokers, result);
    let said =
        outcome.as_ref().map(|_| "the job's broker signed that it accepted the guest".into());
    result.check(Topic::Release, said.map_err(String::clone));
    outcome.ok()
}

fn follow(
    receipt: &Receipt,
    binding: &ReportData,
    brokers: &[PublicKey],
    result: &mut Verification,
) -> Result<Release, String> {
    let (sealed, grant) = receipt
        .sealed
        .as_ref()
        .and_then(|sealed| Some((sealed, sealed.release.clone()?)))
        .ok_or("the receipt holds no release by a broker; see the broker's log")?;
    let changed = |part| format!("the receipt's {part} is not this job's, or was changed");
    if receipt.decision.script_sha256 != Some(sha256_hex(&sealed.script)) {
        return Err(changed("script"));
    }
    let id = Bytes(Header::of(Some(&sealed.script)).map_err(|e| e.to_string())?.manifest);
    if id.0 != sealed.id {
        return Err(changed("id"));
    }
    let manifest = Manifest::check(sealed.manifest.as_bytes(), &id).map_err(|e| e.to_string())?;
    if grant["format"].as_u64().is_some_and(|format| format > grant::FORMAT.into()) {
        return Err("the release is of a newer format; upgrade teesched".into());
    }
    let grant: Grant = serde_json::from_value(grant).map_err(|_| changed("release"))?;
    let key = manifest.broker.key;
    let report_data = grant.check(&key, &id, &Bytes(*binding)).ok_or(changed("release"))?.0;
    let task = grant.run.and_then(|run| run.task);
    if task != receipt.array.map(|array| array.index) {
        return Err("the receipt's release is for another task of the array".into());
    }
    if !brokers.is_empty() && !brokers.contains(&key) {
        return Err(format!("the job's broker has the key {key}, which --broker does not name"));
    }
    let broker::Evidence::Hardware { report, certificates } = grant.evidence else {
        return Err("the key went to an emulated guest, which protects nothing".into());
    };
    // The host could earn this release for the receipt, and run the job emulated on another.
    if manifest.allow_emulated {
        return Err("the job allows an emulated guest, so anyone could have had its key; seal it \
            without --allow-emulated"
            .into());
    }
    result.claims.extend([("sealed_job", id.to_string()), ("broker", key.to_string())]);
    result
        .proved
        .push(format!("The broker of sealed job {id:.16} accepted that guest for the job."));
    let launch_data = tasks::launch_data(&id, task).0;
    Ok(Release { evidence: Evidence { report, certificates }, launch_data, report_data })
}
