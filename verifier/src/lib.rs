//! Checking receipts and attestation evidence. It needs neither a cluster nor a network.

mod boot;
mod dcap;
pub mod guest;
pub mod input;
mod judge;
pub mod measurement;
pub mod mrtd;
mod snp;
pub mod verification;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use dcap_qvl::QuoteCollateralV3;
use teesched_common::files::folder_of;
use teesched_common::receipt::{Evidence, Receipt};
use teesched_common::site::label;
use x509_cert::Certificate;

pub use boot::BootFiles;
use input::Input;
use judge::Claims;
pub use judge::Expected;
use verification::{Topic, Verification};

/// Everything that evidence is checked against.
pub struct Verifier {
    pub certificates: Vec<Certificate>,
    pub collateral: Option<QuoteCollateralV3>,
    pub expected: Expected,
    pub min_tcb: Option<Box<[u8]>>,
    /// Unix time.
    pub now: u64,
    /// Whether a warning is a failure.
    pub strict: bool,
}

/// A file with evidence, and the certificates that may vouch for it.
#[derive(Clone, Copy)]
struct Source<'a> {
    file: &'a Path,
    certificates: &'a [Certificate],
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
            for file in found.receipts {
                match input::read(&file)? {
                    Input::Certificates(found) => self.certificates.extend(found),
                    Input::Collateral(collateral) => {
                        let unique = self.collateral.replace(*collateral).is_none();
                        ensure!(unique, "{} is a second collateral; give one", file.display());
                    }
                    subject => subjects.push((file, subject)),
                }
            }
        }
        ensure!(!subjects.is_empty(), "nothing to check; give a job id, receipt, report or quote");

        let (mut results, mut by_folder) = (Vec::new(), BTreeMap::new());
        for (file, subject) in subjects {
            // A study's folder holds many thousands of receipts, so it is listed once.
            let certificates = if self.certificates.is_empty() {
                let folder = by_folder.entry(folder_of(&file).to_owned());
                folder.or_insert_with_key(|folder| input::certificates_in(folder))
            } else {
                &self.certificates
            };
            let source = Source { file: &file, certificates };
            let mut result = match subject {
                Input::Receipt(receipt, binding) => self.receipt(source, &receipt, &binding)?,
                Input::Evidence(report) => self.bare(source, report)?,
                Input::Certificates(_) | Input::Collateral(_) => continue,
            };
            result.file = file.display().to_string();
            result.close(self.strict);
            results.push(result);
        }
        results.extend(gaps);
        Ok(results)
    }

    fn bare(&self, source: Source, report: Vec<u8>) -> Result<Verification> {
        ensure!(self.expected.script_sha256.is_none(), "--script needs a receipt; leave it out");
        ensure!(self.expected.boot.is_none(), "--image needs a receipt; give --measurement");
        let mut result = Verification::default();
        let evidence = Evidence { report, certificates: Vec::new() };
        let claims = self.evidence(source, &evidence, &self.expected, &mut result)?;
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
        let subject = format!("job {} on {platform}", receipt.job_id);
        let mut result = Verification { subject, ..Verification::default() };
        let mut expected = self.expected.clone();
        let mut claims = None;
        if let Some(evidence) = &receipt.evidence {
            if let Some(boot) = &expected.boot {
                expected.measurement = Some(boot.measurement(receipt, &mut result)?.into());
            }
            claims = self.evidence(source, evidence, &expected, &mut result)?;
        }
        judge::receipt(receipt, binding, claims.as_ref(), &expected, &mut result);
        Ok(result)
    }

    fn evidence(
        &self,
        source: Source,
        evidence: &Evidence,
        expected: &Expected,
        result: &mut Verification,
    ) -> Result<Option<Claims>> {
        let claims = if evidence.report.len() == snp::REPORT_BYTES {
            let certificates = [source.certificates, &snp::table(&evidence.certificates)].concat();
            snp::check(&evidence.report, &certificates, self.min_tcb.as_deref(), self.now, result)
        } else {
            let collateral = match &self.collateral {
                Some(given) => Some(given.clone()),
                None => input::collateral_beside(source.file)?,
            };
            dcap::check(&evidence.report, collateral.as_ref(), self.now, result)
        };
        match &claims {
            Ok(claims) => judge::claims(claims, expected, result),
            Err(unreadable) => result.check(Topic::Evidence, Err(unreadable.clone())),
        }
        Ok(claims.ok())
    }
}
