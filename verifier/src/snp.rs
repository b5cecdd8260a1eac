//! SEV-SNP attestation reports. Offsets are from AMD's firmware ABI (56860), object identifiers
//! from its VCEK specification (57230), and the certificate table from the GHCB one (56421).

use std::ops::Range;

use p384::ecdsa::signature::Verifier;
use p384::ecdsa::{Signature, VerifyingKey};
use sev::firmware::guest::AttestationReport;
use sev::firmware::host::TcbVersion;
use sev::parser::ByteParser;
use x509_cert::Certificate;
use x509_cert::der::asn1::Ia5StringRef;
use x509_cert::der::{Decode, DecodePem};

use crate::amd::{self, Certificates, extension};
use crate::chip::Chip;
use crate::floor::{self, Level, Reading};
use crate::judge::{Claims, Kind};
use crate::standard::Standard;
use crate::verification::{Status, Topic, Verification};

pub const REPORT_BYTES: usize = 0x4a0;
const SIGNED_BYTES: usize = 0x2a0;
const CHIP_ID: Range<usize> = 0x1a0..0x1e0;
/// A key's extensions that name its chip, and a cloud provider.
const HARDWARE_ID: &str = "4";
const PROVIDER_ID: &str = "5";

/// In version 2, `sev` tells Turin from earlier chips by the chip's id, which a host may mask. Such a
/// report is read as an earlier chip's: were it Turin's, no key would be certified for its TCB.
fn parse(raw: &[u8]) -> Result<AttestationReport, String> {
    let mut bytes = raw.to_vec();
    let masked = bytes.get_mut(CHIP_ID).filter(|id| **id == [0; 64]).map(|id| id.fill(1));
    let mut report = AttestationReport::from_bytes(&bytes)
        .map_err(|e| format!("the SEV-SNP report is damaged ({e}); fetch it again"))?;
    if masked.is_some() {
        report.chip_id = [0; 64];
    }
    Ok(report)
}

/// Checks a report, with the host's `table` of certificates and those that are `known`.
pub fn check(
    raw: &[u8],
    table: &[u8],
    known: &Certificates,
    standard: &Standard,
    result: &mut Verification,
) -> Result<Claims, String> {
    let report = parse(raw)?;
    let mut certificates = known.clone();
    certificates.keys.extend(in_table(table));
    // A site has a key for each chip, and each attempt takes a millisecond.
    let mut likeliest_first: Vec<&Certificate> = certificates.keys.iter().collect();
    likeliest_first.sort_by_cached_key(|key| certified(&report, key).is_err());
    let signer = signer(raw, &likeliest_first);
    result
        .check(Topic::Signature, signer.clone().map(|_| "made by a chip's endorsement key".into()));
    if let Ok(signer) = signer {
        let chain = amd::chain(signer, &certificates, &standard.roots, standard.now);
        if !chain.as_ref().is_ok_and(|chain| chain.has_list) {
            let doubt = "That AMD has not revoked the chain: add its current list to --certs.";
            result.not_proved.push(doubt.into());
        }
        result.check(Topic::Chain, chain.map(|c| format!("leads to AMD's {} root", c.product)));
        let (status, detail) =
            firmware(&report, signer, standard).unwrap_or_else(|fault| (Status::Failed, fault));
        result.note(Topic::Tcb, status, detail);
    }
    if report.policy.migrate_ma_allowed() {
        result.check(Topic::Policy, Err("a migration agent may export the guest's memory".into()));
    }
    if report.vmpl > 3 {
        result.check(Topic::Policy, Err("the host asked for this report, not the guest".into()));
    }
    result.not_proved.push(format!(
        "That the firmware has the fixes that AMD published after {}: give --floor.",
        floor::DATE
    ));
    let hides_chip = report.chip_id == [0; 64];
    let claimed = || (!hides_chip).then(|| Chip::with_id(&report.chip_id));
    Ok(Claims {
        kind: Kind::Snp,
        debug: report.policy.debug_allowed(),
        measurement: report.measurement.into(),
        launch_data: report.host_data,
        report_data: report.report_data,
        chip: signer.map_or_else(|_| claimed(), holder),
        hides_chip,
        firmware: show(&levels(report.reported_tcb)),
    })
}

/// Whom AMD certified the key for.
fn holder(key: &Certificate) -> Option<Chip> {
    match extension(key, PROVIDER_ID) {
        Some(name) => Some(Chip::of_provider(Ia5StringRef::from_der(name).ok()?.as_str())),
        None => extension(key, HARDWARE_ID).map(Chip::with_id),
    }
}

/// Whether the firmware is as recent as `standard` asks of this kind of chip.
fn firmware(
    report: &AttestationReport,
    signer: &Certificate,
    standard: &Standard,
) -> Result<(Status, String), String> {
    certified(report, signer)?;
    let chip = kind_of_chip(report, amd::product(signer))?;
    let (now, then) = (report.reported_tcb, report.launch_tcb);
    // The guest must have been launched at the floor too: an update does not undo an exploit.
    let tcb = |of: fn(TcbVersion) -> u8| u64::from(of(now).min(of(then)));
    let mitigations = report.launch_mit_vector.zip(report.current_mit_vector);
    let readings = [
        (Level::Bootloader, tcb(|tcb| tcb.bootloader), 0),
        (Level::Tee, tcb(|tcb| tcb.tee), 0),
        (Level::Snp, tcb(|tcb| tcb.snp), chip.snp.into()),
        (Level::Microcode, tcb(|tcb| tcb.microcode), chip.microcode.into()),
        (Level::Fmc, tcb(|tcb| tcb.fmc.unwrap_or(0)), 0),
        (Level::Report, report.version.into(), floor::REPORT_VERSION),
        (
            Level::AliasCheck,
            report.plat_info.alias_check_complete().into(),
            chip.alias_check.into(),
        ),
        (Level::Mitigations, mitigations.map_or(0, |(then, now)| then & now), chip.mitigations),
        (Level::Vmpl, report.vmpl.into(), 0),
    ];
    let readings = readings.map(|(level, has, needs)| Reading { level, has, needs });
    let (status, detail) = floor::judge(chip.name, &readings, &standard.floors);
    if let Some(minimum) = standard.min_tcb.as_deref().filter(|_| status != Status::Failed) {
        at_least(report, minimum)?;
    }
    Ok((status, format!("{} {detail}", show(&levels(now)))))
}

/// A report of version 2 names no chip, so it is held to the first of its key's `product`.
fn kind_of_chip(
    report: &AttestationReport,
    product: Option<&str>,
) -> Result<&'static floor::AmdChip, String> {
    let (Some(family), Some(model), Some(stepping)) =
        (report.cpuid_fam_id, report.cpuid_mod_id, report.cpuid_step)
    else {
        let first = floor::AMD.iter().find(|chip| Some(chip.product) == product);
        return first.ok_or("the report is too old to name its chip; update the firmware".into());
    };
    let chip = floor::AMD.iter().find(|chip| chip.cpu == [family, model, stepping]).ok_or(format!(
        "no floor is known for family {family}, model {model}, stepping {stepping}; upgrade teesched"
    ))?;
    match product.filter(|product| *product != chip.product) {
        Some(other) => Err(format!("the report is of a {}, but its key is a {other}'s", chip.name)),
        None => Ok(chip),
    }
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

/// A key is issued for one chip at one TCB, and the report must claim no other.
fn certified(report: &AttestationReport, signer: &Certificate) -> Result<(), String> {
    let level = |suffix| u8::from_der(extension(signer, suffix)?).ok();
    let tcb = report.reported_tcb;
    let certified = ["3.1", "3.2", "3.3", "3.8", "3.9"].into_iter().map_while(level);
    if !certified.eq(levels(tcb)) {
        return Err(format!("the key is not certified for {}", show(&levels(tcb))));
    }
    let masked = report.chip_id == [0; 64];
    if !masked
        && extension(signer, HARDWARE_ID).is_some_and(|chip| !report.chip_id.starts_with(chip))
    {
        return Err("the key is certified for another chip".into());
    }
    Ok(())
}

fn at_least(report: &AttestationReport, minimum: &[u8]) -> Result<(), String> {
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
    Ok(())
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
fn in_table(blob: &[u8]) -> Vec<Certificate> {
    let entries = blob.chunks_exact(24).take_while(|entry| *entry != [0; 24]);
    let certificate = |entry: &[u8]| {
        let word = |at: usize| Some(u32::from_le_bytes(*entry[at..].first_chunk()?) as usize);
        let (offset, length) = (word(16)?, word(20)?);
        let bytes = blob.get(offset..)?.get(..length)?;
        Certificate::from_der(bytes).or_else(|_| Certificate::from_pem(bytes.trim_ascii())).ok()
    };
    entries.take(16).filter_map(certificate).collect()
}
