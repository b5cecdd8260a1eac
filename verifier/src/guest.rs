//! A report that a running SEV-SNP or TDX guest has just sent, as a key broker needs it checked.

use std::fs;
use std::path::Path;

use dcap_qvl::QuoteCollateralV3;
use dcap_qvl::intel::quote_fmspc;
use dcap_qvl::quote::Quote;

use crate::amd::Certificates;
use crate::judge::{Claims, Kind};
use crate::standard::Standard;
use crate::verification::{Check, Status, Topic, Verification};
use crate::{dcap, input, snp};

/// Certificates and collateral. They are only candidates: trust comes from the built-in roots.
#[derive(Default)]
pub struct Endorsements {
    certificates: Certificates,
    collaterals: Vec<QuoteCollateralV3>,
}

impl Endorsements {
    pub fn in_folder(folder: &Path) -> anyhow::Result<Self> {
        let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let collaterals = paths.filter_map(|path| input::collateral(&path).ok()).collect();
        Ok(Self { certificates: input::certificates_in(folder)?, collaterals })
    }

    /// What the report says, and each check that fails or warns. It is genuine only if none fails.
    /// `table` holds the certificates that the host attached.
    pub fn check(
        &self,
        report: &[u8],
        table: &[u8],
        standard: &Standard,
    ) -> (Option<Claims>, Vec<Check>) {
        let mut result = Verification::default();
        let claims = if report.len() == snp::REPORT_BYTES {
            snp::check(report, table, &self.certificates, standard, &mut result)
        } else {
            // Each kind of machine has collateral of its own, and an old copy may lie beside the new.
            let machine = Quote::parse(report).and_then(|quote| quote_fmspc(&quote)).ok();
            let is_its = |collateral: &&QuoteCollateralV3| {
                let names = |id| collateral.tcb_info.to_lowercase().contains(&hex::encode(id));
                machine.is_some_and(names)
            };
            // Only the newest counts, since it may revoke what an older one allows.
            let newest = self.collaterals.iter().filter(is_its).max_by_key(|own| issued(own));
            dcap::check(report, newest, standard, &mut result)
        };
        result.close(false);
        let guest = claims.and_then(|claims| match claims.kind {
            Kind::Sgx => Err("it is an SGX enclave's, and not a guest's".into()),
            Kind::Snp | Kind::Tdx => Ok(claims),
        });
        if let Err(why) = &guest {
            result.check(Topic::Evidence, Err(why.clone()));
        }
        if !result.verified && result.checks.iter().all(|check| check.status != Status::Failed) {
            result.check(Topic::Signature, Err("it was not checked".into()));
        }
        result.checks.retain(|check| check.status != Status::Passed);
        (guest.ok(), result.checks)
    }
}

/// Intel's dates all have one form, so they sort as text.
fn issued(collateral: &QuoteCollateralV3) -> Option<String> {
    let info: serde_json::Value = serde_json::from_str(&collateral.tcb_info).ok()?;
    info["issueDate"].as_str().map(String::from)
}
