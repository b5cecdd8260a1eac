//! SGX and TDX quotes.

use std::time::Duration;

use dcap_qvl::QuoteCollateralV3;
use dcap_qvl::intel::{extract_cert_chain, parse_pck_extension};
use dcap_qvl::quote::Quote;
use dcap_qvl::verify::{QuoteVerifier, VerifiedReport};
use x509_cert::der::DateTime;

use crate::chip::Chip;
use crate::floor::{self, Level, Reading};
use crate::judge::{Claims, Kind};
use crate::standard::Standard;
use crate::verification::{Status, Topic, Verification};

/// Checks a quote against Intel's root, which is built into `dcap-qvl`.
pub fn check(
    raw: &[u8],
    collateral: Option<&QuoteCollateralV3>,
    standard: &Standard,
    result: &mut Verification,
) -> Result<Claims, String> {
    let mut claims = Quote::parse(raw).ok().as_ref().and_then(claims).ok_or_else(|| {
        format!(
            "these {} bytes are not an SEV-SNP report or an SGX or TDX quote; fetch it again",
            raw.len()
        )
    })?;
    let Some(collateral) = collateral else {
        result.check(
            Topic::Signature,
            Err("no collateral was found; give it with --collateral".into()),
        );
        return Ok(claims);
    };
    // Debugging is judged with the other claims, as it is for SEV-SNP.
    match QuoteVerifier::new_prod().allow_debug(true).verify(raw, collateral, standard.now) {
        Ok(verified) => {
            result.check(Topic::Signature, Ok("made by Intel's quoting enclave".into()));
            result.check(
                Topic::Chain,
                Ok("leads to Intel's root, and nothing in it is revoked".into()),
            );
            let evaluation = evaluation(collateral);
            claims.chip = Some(Chip::with_id(&verified.ppid));
            claims.firmware = format!("{} at evaluation {evaluation}", verified.status);
            let (status, detail) = firmware(&verified, evaluation, standard);
            result.note(Topic::Tcb, status, format!("{}{detail}", claims.firmware));
        }
        Err(error) => {
            let reason = with_dates(&format!("{error:#}"));
            // dcap-qvl reports these faults only as text.
            let says = |words: &[&str]| words.iter().any(|w| reason.to_lowercase().contains(w));
            let (name, remedy) = if says(&["tcb level", "tcb status"]) {
                (Topic::Tcb, "the node's firmware or microcode needs an update")
            } else if says(&["expired", "future", "notvalidyet"]) {
                (Topic::Chain, "fetch new collateral, or set --at to a time when this was current")
            } else {
                (Topic::Signature, "the quote was changed, or the collateral is another machine's")
            };
            result.check(name, Err(format!("{reason}; {remedy}")));
        }
    }
    Ok(claims)
}

/// The lower TCB evaluation number of the collateral's two signed parts.
fn evaluation(collateral: &QuoteCollateralV3) -> u64 {
    let number = |text: &str| {
        serde_json::from_str::<serde_json::Value>(text).ok()?["tcbEvaluationDataNumber"].as_u64()
    };
    number(&collateral.tcb_info).min(number(&collateral.qe_identity)).unwrap_or(0)
}

/// The verdict, and the words that follow the status.
fn firmware(verified: &VerifiedReport, evaluation: u64, standard: &Standard) -> (Status, String) {
    let is_configured = !verified.status.contains("Configuration");
    let readings = [
        (Level::Evaluation, evaluation, floor::least_evaluation(standard.now)),
        (Level::Configured, is_configured.into(), 1),
    ];
    let readings = readings.map(|(level, has, needs)| Reading { level, has, needs });
    let (status, detail) =
        match (standing(&verified.status), floor::judge(floor::INTEL, &readings, &standard.floors))
        {
            (Status::Failed, _) => {
                (Status::Failed, "is too old; update the node's firmware".into())
            }
            (own, (Status::Passed, detail)) => (own, detail),
            (_, judged) => judged,
        };
    match verified.advisory_ids.join(", ").as_str() {
        "" => (status, format!(" {detail}")),
        advisories => (status, format!(" (see {advisories}) {detail}")),
    }
}

/// Spells out the times in a certificate error, so that they can be given to `--at`.
fn with_dates(error: &str) -> String {
    let dated = |part: &str| {
        let (seconds, rest) = part.split_once(')')?;
        let date = DateTime::from_unix_duration(Duration::from_secs(seconds.parse().ok()?)).ok()?;
        Some(format!("{date}{rest}"))
    };
    error.split("UnixTime(").map(|part| dated(part).unwrap_or_else(|| part.into())).collect()
}

/// Whether the microcode is current, with a warning if Intel advises further measures.
fn standing(status: &str) -> Status {
    match status {
        "UpToDate" => Status::Passed,
        "SWHardeningNeeded" | "ConfigurationNeeded" | "ConfigurationAndSWHardeningNeeded" => {
            Status::Warning
        }
        _ => Status::Failed,
    }
}

fn claims(quote: &Quote) -> Option<Claims> {
    let key = extract_cert_chain(quote).ok().and_then(|all| parse_pck_extension(all.first()?).ok());
    let chip = key.map(|key| Chip::with_id(&key.ppid));
    if let Some(enclave) = quote.report.as_sgx() {
        return Some(Claims {
            kind: Kind::Sgx,
            debug: enclave.attributes[0] & 0x02 != 0,
            measurement: enclave.mr_enclave.into(),
            launch_data: [0; 32],
            report_data: enclave.report_data,
            chip,
            hides_chip: false,
            firmware: String::new(),
        });
    }
    let guest = quote.report.as_td10()?;
    Some(Claims {
        kind: Kind::Tdx,
        // Any bit of the "TD under debug" byte lets the host look inside.
        debug: guest.td_attributes[0] != 0,
        // MRTD covers only the firmware. Stock firmware puts what it boots in the RTMRs.
        measurement: [guest.mr_td, guest.rt_mr0, guest.rt_mr1, guest.rt_mr2].concat(),
        launch_data: *guest.mr_config_id.first_chunk()?,
        report_data: guest.report_data,
        chip,
        hides_chip: false,
        firmware: String::new(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_shown_as_dates() {
        let shown = with_dates("CrlExpired { next_update: UnixTime(1775215317) } (twice)");
        assert_eq!(shown, "CrlExpired { next_update: 2026-04-03T11:21:57Z } (twice)");
    }

    #[test]
    fn outdated_and_unknown_statuses_fail() {
        for status in ["OutOfDate", "OutOfDateConfigurationNeeded", "TDRelaunchAdvised", "New"] {
            assert_eq!(standing(status), Status::Failed, "{status}");
        }
    }
}
