//! Checking receipts and attestation evidence. It needs neither a cluster nor a network.

pub mod amd;
mod boot;
pub mod chip;
mod dcap;
pub mod floor;
pub mod guest;
pub mod hexadecimal;
pub mod input;
mod judge;
pub mod measurement;
pub mod mrtd;
mod nodes;
mod sealed;
mod snp;
mod standard;
pub mod verification;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use dcap_qvl::QuoteCollateralV3;
use teesched_common::files::folder_of;
use teesched_common::receipt::{Evidence, Receipt};
use teesched_common::site::label;

use amd::Certificates;
pub use boot::BootFiles;
use input::Input;
pub use judge::{Claims, Expected};
pub use standard::Standard;
use verification::{Topic, Verification};

/// Everything that evidence is checked against.
pub struct Verifier {
    pub certificates: Certificates,
    pub collateral: Option<QuoteCollateralV3>,
    pub expected: Expected,
    pub standard: Standard,
    /// Whether a warning is a failure.
    pub strict: bool,
}

/// A file with evidence, and the certificates that may vouch for it.
#[derive(Clone, Copy)]
struct Source<'a> {
    file: &'a Path,
    certificates: &'a Certificates,
}

impl Verifier {
    /// Checks each file or job id. Certificates and collateral among them serve for the others.
    pub fn verify(&mut self, targets: &[PathBuf]) -> Result<Vec<Verification>> {
        let (mut subjects, mut gaps) = (Vec::new(), Vec::new());
        for target in targets {
            let found = input::resolve(target)?;
            if found.missing_tasks > 0 {
                let subject = format!("job array {}", target.display());
                let file = folder_of(&found.receipts[0]).display().to_string();
                let mut result = Verification { file, subject, ..Verification::default() };
                let why = "have not ended, were cancelled or were killed; `sacct` shows which";
                let fault =
                    format!("{} of its tasks have no receipt: they {why}", found.missing_tasks);
                result.check(Topic::Tasks, Err(fault));
                gaps.push(result);
            }
            for (file, input) in input::read_latest(found.receipts)? {
                match input {
                    Input::Certificates(found) => self.certificates.add(found),
                    Input::Collateral(collateral) => {
                        let unique = self.collateral.replace(*collateral).is_none();
                        ensure!(unique, "{} is a second collateral; give one", file.display());
                    }
                    subject => subjects.push((file, subject)),
                }
            }
        }
        ensure!(!subjects.is_empty(), "nothing to check; give a job id, receipt, report or quote");

        let named = subjects.len();
        subjects.extend(input::receipts_beside(&subjects));
        let mut results = self.each_alone(&subjects, named)?;
        let (places, parts): (Vec<_>, Vec<_>) = (subjects.iter().zip(&results).enumerate())
            .filter_map(|(place, ((_, subject), alone))| {
                Some((place, nodes::Part { receipt: subject.receipt()?, alone }))
            })
            .unzip();
        let together = nodes::checks(&parts, places.partition_point(|place| *place < named));
        for (place, checks) in places.into_iter().zip(together) {
            results[place].checks.extend(checks);
            results[place].close(self.strict);
        }
        results.truncate(named);
        results.extend(gaps);
        Ok(results)
    }

    /// A subject after the first `named` is checked only if it may share a roster with those.
    fn each_alone(&self, subjects: &[(PathBuf, Input)], named: usize) -> Result<Vec<Verification>> {
        let (mut results, mut by_folder) = (Vec::new(), BTreeMap::new());
        let mut rosters = BTreeSet::new();
        for (place, (file, subject)) in subjects.iter().enumerate() {
            // A study's folder holds many thousands of receipts, so it is listed once.
            let certificates = match by_folder.entry(folder_of(file).to_owned()) {
                _ if !self.certificates.keys.is_empty() => &self.certificates,
                Entry::Occupied(known) => &*known.into_mut(),
                Entry::Vacant(new) => {
                    let mut beside = input::certificates_in(new.key())?;
                    beside.add(self.certificates.clone());
                    &*new.insert(beside)
                }
            };
            let source = Source { file, certificates };
            let roster = subject.receipt().and_then(|receipt| nodes::guests(receipt).first());
            let first_key = roster.map(|guest| guest.key);
            if place < named {
                rosters.extend(first_key);
            }
            let is_needed = place < named || first_key.is_some_and(|key| rosters.contains(&key));
            let mut result = match subject {
                Input::Receipt(receipt, binding) if is_needed => {
                    self.receipt(source, receipt, binding)?
                }
                Input::Evidence(report) => self.bare(source, report.clone())?,
                _ => Verification::default(),
            };
            result.file = file.display().to_string();
            result.close(self.strict);
            results.push(result);
        }
        Ok(results)
    }

    fn bare(&self, source: Source, report: Vec<u8>) -> Result<Verification> {
        ensure!(self.expected.script_sha256.is_none(), "--script needs a receipt; leave it out");
        ensure!(self.expected.boot.is_none(), "--image needs a receipt; give --measurement");
        ensure!(self.expected.brokers.is_empty(), "--broker needs a receipt; leave it out");
        let mut result = Verification::default();
        let evidence = Evidence { report, certificates: Vec::new() };
        let claims = self.evidence(source, &evidence, &self.expected, false, &mut result)?;
        result.subject =
            claims.map_or("evidence".into(), |claims| format!("{}'s report", claims.kind));
        result.not_proved.push("That it belongs to any job: only a receipt shows that.".into());
        Ok(result)
    }

    fn receipt(
        &self,
        source: Source,
        receipt: &Receipt,
        binding: &[u8; 64],
    ) -> Result<Verification> {
        let platform = label(&receipt.decision.platform, receipt.decision.emulated);
        let own = receipt.roster.as_ref().and_then(|roster| roster.guests.get(roster.own as usize));
        let node = own.map(|own| format!(", node {},", own.node)).unwrap_or_default();
        let subject = format!("job {}{node} on {platform}", receipt.job_id);
        let mut result = Verification { subject, ..Verification::default() };
        if self.expected.needs_release(receipt) {
            self.sealed(source, receipt, binding, &mut result)?;
            return Ok(result);
        }
        let mut expected = self.expected.clone();
        let mut claims = None;
        if let Some(evidence) = &receipt.evidence {
            if let Some(boot) = &expected.boot {
                expected.measurement = Some(boot.measurement(receipt, &mut result)?.into());
            }
            claims = self.evidence(source, evidence, &expected, true, &mut result)?;
        }
        let is_bound = |claims: &Claims| claims.report_data == *binding;
        judge::receipt(receipt, is_bound, claims.as_ref(), &expected, &mut result);
        Ok(result)
    }

    /// Only the report that earned the job's key counts. The host can make any other.
    fn sealed(
        &self,
        source: Source,
        receipt: &Receipt,
        binding: &[u8; 64],
        result: &mut Verification,
    ) -> Result<()> {
        let (job, expected) = (receipt.job_id, &self.expected);
        ensure!(
            expected.boot.is_none(),
            "job {job} is sealed, so its broker checked what it booted; leave --image out"
        );
        let is_due = !receipt.decision.emulated || receipt.sealed.is_some();
        let release =
            is_due.then(|| sealed::release(receipt, binding, &expected.brokers, result)).flatten();
        let mut claims = None;
        if let Some(release) = &release {
            claims = self.evidence(source, &release.evidence, expected, false, result)?;
        }
        let wanted = release.map(|release| (release.launch_data, release.report_data));
        let is_bound = |claims: &Claims| Some((claims.launch_data, claims.report_data)) == wanted;
        judge::receipt(receipt, is_bound, claims.as_ref(), expected, result);
        Ok(())
    }

    fn evidence(
        &self,
        source: Source,
        evidence: &Evidence,
        expected: &Expected,
        takes_image: bool,
        result: &mut Verification,
    ) -> Result<Option<Claims>> {
        let claims = if evidence.report.len() == snp::REPORT_BYTES {
            let Evidence { report, certificates: table } = evidence;
            snp::check(report, table, source.certificates, &self.standard, result)
        } else {
            let collateral = match &self.collateral {
                Some(given) => Some(given.clone()),
                None => input::collateral_beside(source.file)?,
            };
            dcap::check(&evidence.report, collateral.as_ref(), &self.standard, result)
        };
        match &claims {
            Ok(claims) => judge::claims(claims, expected, takes_image, result),
            Err(unreadable) => result.check(Topic::Evidence, Err(unreadable.clone())),
        }
        Ok(claims.ok())
    }
}
