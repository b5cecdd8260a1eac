//! Comparing what evidence claims with the receipt, and with what the user expects.

use teesched_bundle::keys::PublicKey;
use teesched_common::receipt::Receipt;
use teesched_common::site::Tee;

use crate::boot::BootFiles;
use crate::chip::Chip;
use crate::verification::{Topic, Verification};

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
pub enum Kind {
    #[strum(to_string = "SEV-SNP guest")]
    Snp,
    #[strum(to_string = "SGX enclave")]
    Sgx,
    #[strum(to_string = "TDX guest")]
    Tdx,
}

impl Kind {
    fn of(tee: Tee) -> Option<Self> {
        match tee {
            Tee::SevSnp => Some(Self::Snp),
            Tee::Sgx1 | Tee::Sgx2 => Some(Self::Sgx),
            Tee::Tdx => Some(Self::Tdx),
            Tee::Sev | Tee::SevEs | Tee::Custom => None,
        }
    }
}

/// What every kind of evidence says.
#[derive(Debug)]
pub struct Claims {
    pub kind: Kind,
    pub debug: bool,
    pub measurement: Vec<u8>,
    /// What the host gave a guest at launch: HOST_DATA, or the first 32 bytes of MRCONFIGID.
    pub launch_data: [u8; 32],
    pub report_data: [u8; 64],
    pub chip: Option<Chip>,
    /// Whether the host masked the chip's id in the report.
    pub hides_chip: bool,
    /// In words. Only collateral tells Intel's.
    pub firmware: String,
}

/// Values that the user worked out independently.
#[derive(Debug, Clone, Default)]
pub struct Expected {
    pub measurement: Option<Vec<u8>>,
    /// What a receipt's measurement is computed from, in place of `measurement`.
    pub boot: Option<BootFiles>,
    pub report_data: Option<Vec<u8>>,
    pub script_sha256: Option<String>,
    /// Whether that script is a bundle's.
    pub is_sealed: bool,
    /// If there are any, the job must be sealed for one of these.
    pub brokers: Vec<PublicKey>,
    /// Whether the caller compares a sealed job's script with a record of its own.
    pub caller_checks_script: bool,
}

impl Expected {
    /// The host writes a receipt, so the user's word that the job is sealed counts too.
    pub fn needs_release(&self, receipt: &Receipt) -> bool {
        let says_so = receipt.decision.is_sealed() || receipt.sealed.is_some();
        says_so || self.is_sealed || !self.brokers.is_empty()
    }
}

fn either(good: bool, passed: &str, failed: &str) -> Result<String, String> {
    if good { Ok(passed.into()) } else { Err(failed.into()) }
}

/// `takes_image` tells whether the measurement of this evidence can be computed from boot files.
pub fn claims(claims: &Claims, expected: &Expected, takes_image: bool, result: &mut Verification) {
    let (measurement, data) = (hex::encode(&claims.measurement), hex::encode(claims.report_data));
    result.check(Topic::Debug, either(!claims.debug, "off", "on, so the host can read all memory"));
    let kind = claims.kind;
    result.proved.push(format!("A genuine {kind}, with debugging off, made this report."));
    if let Some(wanted) = &expected.measurement {
        let other = format!("it is {measurement}, so other software was launched");
        result.check(
            Topic::Measurement,
            either(*wanted == claims.measurement, "as expected", &other),
        );
        result.proved.push("It was launched with the expected measurement.".into());
    } else {
        let or_files =
            if takes_image && kind == Kind::Snp { ", or --image and --firmware" } else { "" };
        result.not_proved.push(format!(
            "Which software ran in it: give --measurement a value that you computed{or_files}."
        ));
    }
    if let Some(wanted) = &expected.report_data {
        let (start, padding) = claims.report_data.split_at(wanted.len().min(64));
        let same = start == wanted && padding.iter().all(|&byte| byte == 0);
        result.check(Topic::ReportData, either(same, "as expected", &format!("it is {data}")));
        result.proved.push("It carries the expected report data.".into());
    }
    result.claims.extend([("measurement", measurement), ("report_data", data)]);
    result.claims.insert("firmware", claims.firmware.clone());
    result.claims.extend(claims.chip.as_ref().map(|chip| ("chip", chip.to_string())));
}

/// `claims` are those of the receipt's evidence, and `is_bound` tells whether they name its job.
pub fn receipt(
    receipt: &Receipt,
    is_bound: impl FnOnce(&Claims) -> bool,
    claims: Option<&Claims>,
    expected: &Expected,
    result: &mut Verification,
) {
    let decision = &receipt.decision;
    let (tee, is_sealed) = (decision.tee.name(), expected.needs_release(receipt));
    if decision.emulated {
        let reason = "the platform is emulated: it protects nothing, so it can never verify";
        result.check(Topic::Platform, Err(reason.into()));
    } else if receipt.evidence.is_none() && !is_sealed {
        let reason = match Kind::of(decision.tee) {
            Some(_) => "the job left no hardware report; its error output may say why".into(),
            None => format!("a {tee} platform gives no hardware report; use sev-snp, tdx or SGX"),
        };
        result.check(Topic::Evidence, Err(reason));
    }
    if let Some(claims) = claims {
        if Kind::of(decision.tee) != Some(claims.kind) {
            let kind = claims.kind;
            result.check(Topic::Platform, Err(format!("the report is of an {kind}, not of {tee}")));
        }
        let bound = either(
            is_bound(claims),
            "the report was made for this job and decision",
            "the report was made for another job, or the receipt was changed",
        );
        result.check(Topic::Binding, bound);
    }
    if let Some(digest) = &expected.script_sha256 {
        let same = decision.script_sha256.as_ref() == Some(digest);
        let outcome = either(same, "the decision names this script", "the decision names another");
        result.check(Topic::Script, outcome);
    }
    let is_named = expected.script_sha256.is_some() || !expected.brokers.is_empty();
    if is_sealed && claims.is_some() && !is_named && !expected.caller_checks_script {
        let reason = "a host could make this receipt with a job and a broker of its own; give \
            --script your own job.sbatch, or --broker";
        result.check(Topic::Owner, Err(reason.into()));
    }
    result.proved.push(format!(
        "The report was made for job {} and its decision, at level {}.",
        receipt.job_id, decision.level
    ));
    if let Some(roster) = &receipt.roster {
        let names: Vec<_> = roster.guests.iter().map(|guest| guest.node.as_str()).collect();
        result.claims.insert("nodes", names.join(","));
        result.proved.push("Each key that it was linked to has such a report too.".into());
    }
    let doubts: &[&str] = if !is_sealed {
        &[
            "That files or programs were secret or intact: the host supplies them in plaintext.",
            "That the node's administrator is honest: they could make such a report themselves.",
        ]
    } else if expected.script_sha256.is_none() {
        &["That it is the job you mean: compare its id with the one that `seal` printed."]
    } else {
        &[]
    };
    let outside = "The exit status, times and settings: the launcher wrote them, outside the TEE.";
    result.not_proved.extend([outside].iter().chain(doubts).map(|doubt| String::from(*doubt)));
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = include_str!("../../tests/receipts/data/receipt-1.json");

    /// Judges `text` as if genuine evidence had been made for `made_for`.
    fn verifies(text: &str, made_for: &str, kind: Kind, debug: bool) -> bool {
        let (mut sample, binding) = Receipt::from_json(text).unwrap();
        sample.evidence = serde_json::from_str(r#"{"report": "00"}"#).unwrap();
        let report_data = Receipt::from_json(made_for).unwrap().1;
        let said = Claims {
            kind,
            debug,
            measurement: vec![7; 32],
            launch_data: [0; 32],
            report_data,
            chip: None,
            hides_chip: false,
            firmware: String::new(),
        };
        let mut result = Verification::default();
        result.check(Topic::Signature, Ok(String::new()));
        claims(&said, &Expected::default(), true, &mut result);
        receipt(
            &sample,
            |said| said.report_data == binding,
            Some(&said),
            &Expected::default(),
            &mut result,
        );
        result.close(false);
        result.verified
    }

    fn on_hardware() -> String {
        SAMPLE.replace(r#""emulated": true"#, r#""emulated": false"#)
    }

    #[test]
    fn bound_evidence_of_the_right_kind_verifies() {
        let text = on_hardware();
        assert!(verifies(&text, &text, Kind::Sgx, false));
        assert!(!verifies(&text, &text, Kind::Tdx, false));
        assert!(!verifies(&text, &text, Kind::Sgx, true));
    }

    #[test]
    fn an_emulated_receipt_fails_even_with_bound_evidence() {
        assert!(!verifies(SAMPLE, SAMPLE, Kind::Sgx, false));
    }

    #[test]
    fn a_changed_id_or_decision_breaks_the_binding() {
        let text = on_hardware();
        for (old, new) in [
            (r#""job_id": 4021"#, r#""job_id": 4022"#),
            (r#""step_id": null"#, r#""step_id": 0"#),
            (r#""task": 0"#, r#""task": 1"#),
            (r#""level": "enclave""#, r#""level": "other""#),
            (r#""level":"#, r#""added": 1, "level":"#),
        ] {
            assert!(!verifies(&text.replace(old, new), &text, Kind::Sgx, false), "{new}");
        }
    }
}
