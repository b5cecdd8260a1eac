//! SEV-SNP attestation reports. Offsets are from AMD's firmware ABI (56860), object identifiers
//! from its VCEK specification (57230), and the certificate table from the GHCB one (56421).

use std::ops::Range;

use p384::ecdsa::signature::Verifier;
use p384::ecdsa::{Signature, VerifyingKey};
use sev::certs::snp::builtin::{genoa, milan, turin};
use sev::certs::snp::{Certificate as AmdCertificate, Verifiable};
use sev::firmware::guest::AttestationReport;
use sev::firmware::host::TcbVersion;
use sev::parser::ByteParser;
use x509_cert::Certificate;
use x509_cert::der::{Decode, DecodePem};

use crate::judge::{Claims, Kind};
use crate::verification::{Status, Topic, Verification};

pub const REPORT_BYTES: usize = 0x4a0;
const SIGNED_BYTES: usize = 0x2a0;
const CHIP_ID: Range<usize> = 0x1a0..0x1e0;
const AMD_OID: &str = "1.3.6.1.4.1.3704.1";
const ROOTS: [(&str, &[u8], &[u8]); 3] = [
    ("Milan", milan::ARK, milan::ASK),
    ("Genoa", genoa::ARK, genoa::ASK),
    ("Turin", turin::ARK, turin::ASK),
];

/// In version 2, `sev` tells Turin from earlier chips by the chip's id, which a host may mask. Such a
/// report is read as an earlier chip's: were it Turin's, no key would be certified for its TCB.
pub fn parse(raw: &[u8]) -> Result<AttestationReport, String> {
    let mut bytes = raw.to_vec();
    let masked = bytes.get_mut(CHIP_ID).filter(|id| **id == [0; 64]).map(|id| id.fill(1));
    let mut report = AttestationReport::from_bytes(&bytes)
        .map_err(|e| format!("the SEV-SNP report is damaged ({e}); fetch it again"))?;
    if masked.is_some() {
        report.chip_id = [0; 64];
    }
    Ok(report)
}

/// Checks a report. `certificates` are only candidates: trust comes from the built-in roots.
pub fn check(
    raw: &[u8],
    certificates: &[Certificate],
    min_tcb: Option<&[u8]>,
    now: u64,
    result: &mut Verification,
) -> Result<Claims, String> {
    let report = parse(raw)?;
    // A site has a key for each chip, and each attempt takes a millisecond.
    let mut likeliest_first: Vec<&Certificate> = certificates.iter().collect();
    likeliest_first.sort_by_cached_key(|key| certified(&report, key).is_err());
    let signer = signer(raw, &likeliest_first);
    result
        .check(Topic::Signature, signer.clone().map(|_| "made by a chip's endorsement key".into()));
    if let Ok(signer) = signer {
        result.check(Topic::Chain, chain(signer, certificates, now));
        match (certified(&report, signer), min_tcb) {
            (Ok(()), None) => result.note(
                Topic::Tcb,
                Status::Warning,
                format!(
                    "{} is certified, but AMD's status cannot be known offline; set --min-tcb",
                    show(&levels(report.reported_tcb))
                ),
            ),
            (Ok(()), Some(minimum)) => result.check(Topic::Tcb, at_least(&report, minimum)),
            (Err(mismatch), _) => result.check(Topic::Tcb, Err(mismatch)),
        }
    }
    if report.policy.migrate_ma_allowed() {
        result.check(Topic::Policy, Err("a migration agent may export the guest's memory".into()));
    }
    if report.vmpl > 3 {
        result.check(Topic::Policy, Err("the host asked for this report, not the guest".into()));
    }
    result.not_proved.push("That AMD has not revoked the chip's certificate chain.".into());
    Ok(Claims {
        kind: Kind::Snp,
        debug: report.policy.debug_allowed(),
        measurement: report.measurement.into(),
        report_data: report.report_data,
    })
}

/// The certificate whose key signed the report. The check is on the bytes as given: `sev` would
/// encode the parsed report again, which loses changes to its reserved fields.
fn signer<'a>(raw: &[u8], certificates: &[&'a Certificate]) -> Result<&'a Certificate, String> {
    let key = |certificate: &'a Certificate| {
        let bits = &certificate.tbs_certificate.subject_public_key_info.subject_public_key;
        Some((certificate, VerifyingKey::from_sec1_bytes(bits.raw_bytes()).ok()?))
    };
    let mut keys = certificates.iter().copied().filter_map(key).peekable();
    if keys.peek().is_none() {
        return Err("no VCEK certificate was found; give the chip's with --certs".into());
    }
    let (signed, trailer) = raw.split_at(SIGNED_BYTES);
    signature(trailer)
        .and_then(|signature| keys.find(|(_, key)| key.verify(signed, &signature).is_ok()))
        .map(|(certificate, _)| certificate)
        .ok_or_else(|| "the report was changed, or the VCEK is of another chip or TCB".into())
}

/// R and S are little-endian, each padded with zeros to 72 bytes, and zeros follow.
fn signature(trailer: &[u8]) -> Option<Signature> {
    let padded = trailer[48..72].iter().chain(&trailer[120..]).all(|&byte| byte == 0);
    let big_endian = trailer[..48].iter().rev().chain(trailer[72..120].iter().rev());
    Signature::from_slice(&big_endian.copied().collect::<Vec<u8>>()).ok().filter(|_| padded)
}

fn chain(leaf: &Certificate, others: &[Certificate], now: u64) -> Result<String, String> {
    let signs = |issuer: &Certificate, subject: &Certificate| {
        issuer.tbs_certificate.subject == subject.tbs_certificate.issuer
            && (&AmdCertificate::from(issuer.clone()), &AmdCertificate::from(subject.clone()))
                .verify()
                .is_ok()
    };
    for (product, root, usual) in ROOTS {
        let [root, usual] = [root, usual].map(|pem| Certificate::from_pem(pem.trim_ascii()));
        let (Ok(root), Ok(usual)) = (root, usual) else { continue };
        // A cloud provider's VLEK has an intermediate of its own, which must be among `others`.
        let mut middles = std::iter::once(&usual).chain(others);
        let Some(middle) = middles.find(|middle| signs(middle, leaf) && signs(&root, middle))
        else {
            continue;
        };
        for certificate in [leaf, middle, &root] {
            let validity = certificate.tbs_certificate.validity;
            let (from, to) = (validity.not_before, validity.not_after);
            if !(from.to_unix_duration().as_secs()..=to.to_unix_duration().as_secs()).contains(&now)
            {
                return Err(format!(
                    "a certificate is valid only from {from} to {to}; fetch it again, or set --at"
                ));
            }
        }
        return Ok(format!("leads to AMD's {product} root"));
    }
    let issuer = &leaf.tbs_certificate.issuer;
    let has_issuer = others.iter().any(|other| other.tbs_certificate.subject == *issuer);
    if issuer.to_string().contains("SEV-VLEK") && !has_issuer {
        return Err("the key is a cloud provider's VLEK; add AMD's intermediate certificate for \
                    VLEKs (the ASVK, in its key service's vlek/v1/PRODUCT/cert_chain) with --certs"
            .into());
    }
    Err("the signing key does not lead to AMD's Milan, Genoa or Turin root".into())
}

/// A key is issued for one chip at one TCB, and the report must claim no other.
fn certified(report: &AttestationReport, signer: &Certificate) -> Result<(), String> {
    let extension = |suffix: &str| {
        let wanted = format!("{AMD_OID}.{suffix}");
        let mut all = signer.tbs_certificate.extensions.iter().flatten();
        all.find(|e| e.extn_id.to_string() == wanted).map(|e| e.extn_value.as_bytes())
    };
    let level = |suffix| u8::from_der(extension(suffix)?).ok();
    let tcb = report.reported_tcb;
    let certified = ["3.1", "3.2", "3.3", "3.8", "3.9"].into_iter().map_while(level);
    if !certified.eq(levels(tcb)) {
        return Err(format!("the key is not certified for {}", show(&levels(tcb))));
    }
    let masked = report.chip_id == [0; 64];
    if !masked && extension("4").is_some_and(|chip| !report.chip_id.starts_with(chip)) {
        return Err("the key is certified for another chip".into());
    }
    Ok(())
}

/// The guest must have been launched at the minimum too: an update does not undo an exploit.
fn at_least(report: &AttestationReport, minimum: &[u8]) -> Result<String, String> {
    for actual in [levels(report.reported_tcb), levels(report.launch_tcb)] {
        if actual.len() < minimum.len() {
            return Err("chips before Turin have no FMC level; give --min-tcb four levels".into());
        }
        if actual.iter().zip(minimum).any(|(has, needs)| has < needs) {
            return Err(format!(
                "{} is below {}; update the firmware",
                show(&actual),
                show(minimum)
            ));
        }
    }
    Ok(format!("{} meets the minimum", show(&levels(report.reported_tcb))))
}

/// In the order of `--min-tcb`. Chips from Turin on also have a level for their first mutable code.
fn levels(tcb: TcbVersion) -> Vec<u8> {
    [tcb.bootloader, tcb.tee, tcb.snp, tcb.microcode].into_iter().chain(tcb.fmc).collect()
}

fn show(levels: &[u8]) -> String {
    let list = levels.iter().map(u8::to_string).collect::<Vec<_>>().join(",");
    format!("TCB {list}{}", levels.get(4).map(|fmc| format!(" (FMC {fmc})")).unwrap_or_default())
}

/// The certificates in a host's table: entries of GUID, offset and length, ended by a zero one.
/// `sev`'s parser follows those offsets unchecked, so it cannot be given a user's file.
pub fn table(blob: &[u8]) -> Vec<Certificate> {
    let entries = blob.chunks_exact(24).take_while(|entry| *entry != [0; 24]);
    let certificate = |entry: &[u8]| {
        let word = |at: usize| Some(u32::from_le_bytes(*entry[at..].first_chunk()?) as usize);
        let (offset, length) = (word(16)?, word(20)?);
        let bytes = blob.get(offset..)?.get(..length)?;
        Certificate::from_der(bytes).or_else(|_| Certificate::from_pem(bytes.trim_ascii())).ok()
    };
    entries.take(16).filter_map(certificate).collect()
}

#[cfg(test)]
mod tests {
    use x509_cert::der::Encode;

    use super::*;

    /// The roots' own certificates are the only ones that AMD signed and that need no chip.
    #[test]
    fn a_chain_must_be_signed_by_amd_and_in_date() {
        for (product, root, signed) in ROOTS {
            let [root, signed] =
                [root, signed].map(|pem| Certificate::from_pem(pem.trim_ascii()).unwrap());
            let from = signed.tbs_certificate.validity.not_before.to_unix_duration().as_secs();
            let mut forged = signed.to_der().unwrap();
            *forged.last_mut().unwrap() ^= 1;
            let (forged, others) = (Certificate::from_der(&forged).unwrap(), [root]);
            assert!(chain(&signed, &others, from + 60).unwrap().contains(product));
            assert!(chain(&signed, &others, from - 1).unwrap_err().contains("valid only from"));
            assert!(chain(&forged, &others, from + 60).unwrap_err().contains("does not lead"));
        }
    }
}
