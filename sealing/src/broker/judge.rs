//! Whether evidence meets a job's policy.

use teesched_bundle::broker::{EMULATED_MEASUREMENT, Evidence, Policy};
use teesched_verify::guest::{Endorsements, Guest};
use teesched_verify::verification::{Check, Topic};

/// What the broker knows beside the policy and the evidence.
pub struct Context<'a> {
    pub endorsements: &'a Endorsements,
    /// The measurements that the broker's owner has listed.
    pub listed: &'a [String],
    /// What a report must carry to be fresh, and for the key that asks.
    pub report_data: [u8; 64],
    pub now: u64,
}

/// Why the job's key is given to nobody any more.
pub fn lapse(policy: &Policy, released: u32, now: u64) -> Option<String> {
    if released >= policy.releases {
        let count = policy.releases;
        Some(format!(
            "spent: it has had its {count} releases; seal the job again, with more --releases"
        ))
    } else {
        (now >= policy.expires)
            .then(|| "expired: its time is over; seal the job again, with a later --expires".into())
    }
}

/// Every reason to refuse this evidence. Each starts with the name of its check.
pub fn faults(policy: &Policy, evidence: &Evidence, context: &Context) -> Vec<String> {
    let own = if policy.measurements.is_empty() { context.listed } else { &policy.measurements };
    let emulated = [hex::encode(EMULATED_MEASUREMENT)];
    let (guest, mut faults, allowed) = match *evidence {
        Evidence::Hardware { ref report, ref certificates } => {
            let min_tcb = policy.min_tcb.as_deref();
            let (guest, failed) =
                context.endorsements.check(report, certificates, min_tcb, context.now);
            let explained = |Check { name, detail, .. }| match name {
                Topic::Signature | Topic::Chain => format!(
                    "{name}: {detail}. The broker's owner can add certificates and collateral to its certs/"
                ),
                _ => format!("{name}: {detail}"),
            };
            (guest, failed.into_iter().map(explained).collect(), own)
        }
        Evidence::Emulated { debug, measurement, launch_data, report_data } => {
            let (measurement, launch_data) = (measurement.0.into(), launch_data.0);
            let guest = Guest { debug, measurement, launch_data, report_data: report_data.0 };
            let why = "emulated: the guest is emulated and protects nothing, and the job was not \
                sealed with --allow-emulated";
            (
                Some(guest),
                Vec::from_iter((!policy.allow_emulated).then(|| why.into())),
                &emulated[..],
            )
        }
    };
    let Some(guest) = guest else { return faults };
    let measurement = hex::encode(&guest.measurement);
    let checks = [
        (!guest.debug, "debug: it is on, so the host can read all memory".into()),
        (
            allowed.contains(&measurement),
            format!("measurement: {measurement} is not one that is allowed"),
        ),
        (
            guest.launch_data == policy.manifest.0,
            "manifest: the guest was launched for another".into(),
        ),
        (
            guest.report_data == context.report_data,
            "freshness: the report is old, or for another key".into(),
        ),
    ];
    faults.extend(checks.into_iter().filter(|(passed, _)| !passed).map(|(_, fault)| fault));
    faults
}
