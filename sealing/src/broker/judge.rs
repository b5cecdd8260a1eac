//! Whether evidence meets a job's policy, and the rules of the broker's owner.

use serde::Serialize;
use teesched_bundle::broker::{EMULATED_MEASUREMENT, Evidence, Policy};
use teesched_bundle::bytes::Digest;
use teesched_verify::chip::Chip;
use teesched_verify::guest::Endorsements;
use teesched_verify::verification::{Check, Status, Topic};
use teesched_verify::{Claims, Standard};

use super::rules::{Emulated, Rules};

/// What the broker knows beside the policy and the evidence.
pub struct Context<'a> {
    pub endorsements: &'a Endorsements,
    pub rules: &'a Rules,
    /// The built-in one, to which the owner's and the job's figures are added.
    pub standard: Standard,
    pub launch_data: Digest,
    /// What a report must carry to be fresh, and for the key that asks.
    pub report_data: [u8; 64],
    /// A real guest's measurement must be in each of these lists too.
    pub owners_measurements: Vec<&'a [String]>,
    /// Whether the job was deposited in a directory of format 1.
    pub is_earlier: bool,
}

/// All but the faults is for the log. It is true only if there are none.
#[derive(Default, Serialize)]
pub struct Verdict {
    /// Every reason to refuse. Each starts with the name of its check.
    #[serde(skip)]
    pub faults: Vec<String>,
    pub chip: Option<String>,
    pub firmware: Option<String>,
    pub measurement: Option<String>,
    /// Among them, that only a lowered floor let the chip pass.
    pub warnings: Vec<String>,
}

impl Verdict {
    fn require(&mut self, passed: bool, fault: impl Into<String>) {
        self.faults.extend((!passed).then(|| fault.into()));
    }
}

pub fn verdict(policy: &Policy, evidence: &Evidence, context: &Context) -> Verdict {
    let mut verdict = Verdict::default();
    let (debug, launch_data, report_data) = match evidence {
        Evidence::Hardware { report, certificates } => {
            let Some(guest) = hardware(policy, report, certificates, context, &mut verdict) else {
                return verdict;
            };
            (guest.debug, guest.launch_data, guest.report_data)
        }
        Evidence::Emulated { debug, measurement, launch_data, report_data } => {
            let owner_allows = match context.rules.emulated {
                Emulated::Yes => true,
                Emulated::Earlier => context.is_earlier,
                Emulated::No => false,
            };
            let why = "emulated: the guest is emulated and protects nothing, and";
            if policy.allow_emulated {
                verdict.require(owner_allows, format!("{why} the broker's owner allows none"));
            } else {
                verdict.faults.push(format!("{why} the job was not sealed with --allow-emulated"));
            }
            let fault = format!("measurement: {measurement} is not one that is allowed");
            verdict.require(measurement.0 == EMULATED_MEASUREMENT, fault);
            (*debug, launch_data.0, report_data.0)
        }
    };
    verdict.require(!debug, "debug: it is on, so the host can read all memory");
    let is_its = launch_data == context.launch_data.0;
    verdict.require(is_its, "manifest: the guest was launched for another, or for another task");
    let is_fresh = report_data == context.report_data;
    verdict.require(is_fresh, "freshness: the report is old, or for another key");
    verdict
}

/// The checks that only a real guest has.
fn hardware(
    policy: &Policy,
    report: &[u8],
    certificates: &[u8],
    context: &Context,
    verdict: &mut Verdict,
) -> Option<Claims> {
    let (rules, min_tcb) = (context.rules, policy.min_tcb.clone());
    let standard = Standard { floors: rules.floors.clone(), min_tcb, ..context.standard.clone() };
    let (guest, checks) = context.endorsements.check(report, certificates, &standard);
    for Check { name, status, detail } in checks {
        let advice = match name {
            Topic::Signature | Topic::Chain => {
                ". The broker's owner can add certificates and collateral to its certs/"
            }
            _ => "",
        };
        let list =
            if status == Status::Failed { &mut verdict.faults } else { &mut verdict.warnings };
        list.push(format!("{name}: {detail}{advice}"));
    }
    let guest = guest?;
    verdict.faults.extend(chip_fault(&guest, rules));

    let measurement = hex::encode(&guest.measurement);
    verdict.faults.extend(measurement_fault(&measurement, policy, rules));
    let is_trusted = context.owners_measurements.iter().all(|list| has(list, &measurement));
    verdict.require(
        is_trusted,
        format!("measurement: {measurement} is not one that the data's owner trusts"),
    );
    verdict.chip = guest.chip.as_ref().map(Chip::to_string);
    (verdict.firmware, verdict.measurement) = (Some(guest.firmware.clone()), Some(measurement));
    Some(guest)
}

fn chip_fault(guest: &Claims, rules: &Rules) -> Option<String> {
    let Some(chip) = &guest.chip else {
        return Some("chip: no certificate says which one made the report".into());
    };
    let is_open = matches!(chip, Chip::Id(_)) && !guest.hides_chip;
    let admits = |entry: &Option<Chip>| entry.as_ref().map_or(is_open, |named| named == chip);
    (!rules.chips.iter().any(admits)).then(|| {
        format!(
            "chip: {chip} is not enrolled; if it is one of the site's, the broker's owner can run \
             `teesched broker enrol`"
        )
    })
}

/// Only a whole measurement matches: with most firmware, an MRTD alone says nothing of the kernel.
fn has(list: &[String], measurement: &str) -> bool {
    list.iter().any(|entry| entry.eq_ignore_ascii_case(measurement))
}

fn measurement_fault(measurement: &str, policy: &Policy, rules: &Rules) -> Option<String> {
    let (own, listed) = (&policy.measurements, &rules.measurements);
    if !has(if own.is_empty() { listed } else { own }, measurement) {
        return Some(format!("measurement: {measurement} is not one that is allowed"));
    }
    (!listed.is_empty() && !has(listed, measurement))
        .then(|| format!("measurement: {measurement} is not among the broker's `measurements`"))
}

/// Whether the owner's list leaves the job any real guest.
pub fn shares_measurement(policy: &Policy, rules: &Rules) -> bool {
    let own = &policy.measurements;
    own.is_empty() || own.iter().any(|one| measurement_fault(one, policy, rules).is_none())
}
