//! A report that a running SEV-SNP or TDX guest has just sent, as a key broker needs it checked.

use std::fs;
use std::path::Path;

use dcap_qvl::QuoteCollateralV3;
use dcap_qvl::intel::quote_fmspc;
use dcap_qvl::quote::Quote;
use x509_cert::Certificate;

use crate::judge::{Claims, Kind};
use crate::verification::{Check, Status, Topic, Verification};
use crate::{dcap, input, snp};

/// Certificates and collateral. They are only candidates: trust comes from the built-in roots.
#[derive(Default)]
pub struct Endorsements {
    certificates: Vec<Certificate>,
    collaterals: Vec<QuoteCollateralV3>,
}

/// What a guest's report says.
pub struct Guest {
    pub debug: bool,
    pub measurement: Vec<u8>,
    /// What the host gave at launch: HOST_DATA, or the first 32 bytes of MRCONFIGID.
    pub launch_data: [u8; 32],
    pub report_data: [u8; 64],
}

impl Endorsements {
    pub fn in_folder(folder: &Path) -> Self {
        let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let collaterals = paths.filter_map(|path| input::collateral(&path).ok()).collect();
        Self { certificates: input::certificates_in(folder), collaterals }
    }

    /// What the report says, and why it is not genuine. It is genuine only if there is no reason.
    /// `table` holds the certificates that the host attached.
    pub fn check(
        &self,
        report: &[u8],
        table: &[u8],
        min_tcb: Option<&[u8]>,
        now: u64,
    ) -> (Option<Guest>, Vec<Check>) {
        let mut result = Verification::default();
        let claims = if report.len() == snp::REPORT_BYTES {
            let certificates = [self.certificates.clone(), snp::table(table)].concat();
            snp::check(report, &certificates, min_tcb, now, &mut result)
        } else {
            // Each kind of machine has collateral of its own, and an old copy may lie beside the new.
            let machine = Quote::parse(report).and_then(|quote| quote_fmspc(&quote)).ok();
            let is_its = |collateral: &&QuoteCollateralV3| {
                let names = |id| collateral.tcb_info.to_lowercase().contains(&hex::encode(id));
                machine.is_some_and(names)
            };
            // Only the newest counts, since it may revoke what an older one allows.
            let newest = self.collaterals.iter().filter(is_its).max_by_key(|own| issued(own));
            dcap::check(report, newest, now, &mut result)
        };
        result.close(false);
        let guest = claims.and_then(|claims| guest(report, claims));
        if let Err(why) = &guest {
            result.check(Topic::Evidence, Err(why.clone()));
        }
        if !result.verified && result.checks.iter().all(|check| check.status != Status::Failed) {
            result.check(Topic::Signature, Err("it was not checked".into()));
        }
        result.checks.retain(|check| check.status == Status::Failed);
        (guest.ok(), result.checks)
    }
}

/// Intel's dates all have one form, so they sort as text.
fn issued(collateral: &QuoteCollateralV3) -> Option<String> {
    let info: serde_json::Value = serde_json::from_str(&collateral.tcb_info).ok()?;
    info["issueDate"].as_str().map(String::from)
}

fn guest(raw: &[u8], claims: Claims) -> Result<Guest, String> {
    let launch_data = match claims.kind {
        Kind::Sgx => return Err("it is an SGX enclave's, and not a guest's".into()),
        Kind::Snp => Some(snp::parse(raw)?.host_data),
        Kind::Tdx => Quote::parse(raw)
            .ok()
            .and_then(|quote| quote.report.as_td10()?.mr_config_id.first_chunk().copied()),
    };
    Ok(Guest {
        launch_data: launch_data.ok_or("it holds no launch data")?,
        debug: claims.debug,
        measurement: claims.measurement,
        report_data: claims.report_data,
    })
}
