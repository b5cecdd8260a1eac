//! `teesched verify`: checks receipts and attestation evidence, offline.

mod dcap;
mod input;
mod judge;
mod snp;
mod verdict;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use dcap_qvl::QuoteCollateralV3;
use serde_json::json;
use teesched_core::decision::sha256_hex;
use teesched_core::receipt::{Evidence, Receipt};
use teesched_core::site::label;
use x509_cert::Certificate;

use input::Input;
use judge::{Claims, Expected};
use verdict::Verdict;

/// Slurm's own upper limit for max_script_size.
const MAX_SCRIPT_BYTES: u64 = 512 << 20;

/// Check receipts and attestation evidence; `teesched verify --help` describes the options.
#[derive(Parser)]
#[command(version)]
struct Options {
    #[arg(required = true)]
    targets: Vec<PathBuf>,
    #[arg(long)]
    certs: Vec<PathBuf>,
    #[arg(long)]
    collateral: Option<PathBuf>,
    #[arg(long, value_name = "UNIX_TIME")]
    at: Option<u64>,
    #[arg(long, value_parser = hexadecimal)]
    measurement: Option<Box<[u8]>>,
    #[arg(long, value_parser = hexadecimal)]
    report_data: Option<Box<[u8]>>,
    #[arg(long)]
    script: Option<PathBuf>,
    #[arg(long, value_parser = tcb_levels)]
    min_tcb: Option<Box<[u8]>>,
    #[arg(long)]
    strict: bool,
    #[arg(long)]
    json: bool,
}

fn hexadecimal(text: &str) -> Result<Box<[u8]>> {
    let bytes = hex::decode(text.trim().trim_start_matches("0x")).ok();
    Ok(bytes.filter(|b| !b.is_empty()).context("give pairs of hexadecimal digits")?.into())
}

fn tcb_levels(text: &str) -> Result<Box<[u8]>> {
    let levels: Option<Box<[u8]>> = text.split(',').map(|n| n.trim().parse().ok()).collect();
    levels
        .filter(|levels| (4..=5).contains(&levels.len()))
        .context("give BOOTLOADER,TEE,SNP,MICROCODE, as 3,0,8,115; from Turin on, ,FMC may follow")
}

/// Everything that evidence is checked against.
struct Verifier {
    certificates: Vec<Certificate>,
    collateral: Option<QuoteCollateralV3>,
    expected: Expected,
    min_tcb: Option<Box<[u8]>>,
    now: u64,
}

impl Verifier {
    fn new(options: &Options) -> Result<Self> {
        let mut certificates = Vec::new();
        for path in &options.certs {
            if path.is_dir() {
                certificates.extend(input::certificates_in(path));
            } else if let Input::Certificates(found) = input::read(path)? {
                certificates.extend(found);
            } else {
                bail!("{} holds no certificate; give a PEM or DER file", path.display());
            }
        }
        Ok(Self {
            certificates,
            collateral: options.collateral.as_deref().map(input::collateral).transpose()?,
            expected: Expected {
                measurement: options.measurement.as_deref().map(Vec::from),
                report_data: options.report_data.as_deref().map(Vec::from),
                script_sha256: options.script.as_deref().map(script_digest).transpose()?,
            },
            min_tcb: options.min_tcb.clone(),
            now: options.at.unwrap_or(SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs()),
        })
    }

    fn bare(&self, file: &Path, report: Vec<u8>) -> Result<Verdict> {
        ensure!(self.expected.script_sha256.is_none(), "--script needs a receipt; leave it out");
        let mut verdict = Verdict::default();
        let evidence = Evidence { report, certificates: Vec::new() };
        let claims = self.evidence(file, &evidence, &mut verdict)?;
        verdict.subject =
            claims.map_or("evidence".into(), |claims| format!("{}'s report", claims.kind.name()));
        verdict.not_proved.push("That it belongs to any job: only a receipt shows that.".into());
        Ok(verdict)
    }

    fn receipt(&self, file: &Path, receipt: &Receipt, binding: &[u8; 64]) -> Result<Verdict> {
        let platform = label(&receipt.decision.platform, receipt.decision.emulated);
        let subject = format!("job {} on {platform}", receipt.job_id);
        let mut verdict = Verdict { subject, ..Verdict::default() };
        let claims = match &receipt.evidence {
            Some(evidence) => self.evidence(file, evidence, &mut verdict)?,
            None => None,
        };
        judge::receipt(receipt, binding, claims.as_ref(), &self.expected, &mut verdict);
        Ok(verdict)
    }

    fn evidence(
        &self,
        file: &Path,
        evidence: &Evidence,
        verdict: &mut Verdict,
    ) -> Result<Option<Claims>> {
        let claims = if evidence.report.len() == snp::REPORT_BYTES {
            let mut certificates = self.certificates.clone();
            if certificates.is_empty() {
                certificates = input::certificates_in(input::folder_of(file));
            }
            certificates.extend(snp::table(&evidence.certificates));
            snp::check(&evidence.report, &certificates, self.min_tcb.as_deref(), self.now, verdict)
        } else {
            let collateral = match &self.collateral {
                Some(given) => Some(given.clone()),
                None => input::collateral_beside(file)?,
            };
            dcap::check(&evidence.report, collateral.as_ref(), self.now, verdict)
        };
        match &claims {
            Ok(claims) => judge::claims(claims, &self.expected, verdict),
            Err(unreadable) => verdict.check("evidence", Err(unreadable.clone())),
        }
        Ok(claims.ok())
    }
}

fn script_digest(path: &Path) -> Result<String> {
    let usable = path.metadata().is_ok_and(|meta| meta.is_file() && meta.len() <= MAX_SCRIPT_BYTES);
    let bytes = usable.then(|| std::fs::read(path).ok()).flatten();
    let context = || format!("cannot read the script {}; check the path", path.display());
    Ok(sha256_hex(&bytes.with_context(context)?))
}

fn run(options: &Options) -> Result<bool> {
    let mut verifier = Verifier::new(options)?;
    let (mut subjects, mut gaps) = (Vec::new(), Vec::new());
    for target in &options.targets {
        let found = input::resolve(target)?;
        if found.missing_tasks > 0 {
            let subject = format!("job array {}", target.display());
            let file = input::folder_of(&found.receipts[0]).display().to_string();
            let mut verdict = Verdict { file, subject, ..Verdict::default() };
            let why = "have not ended, were cancelled or were killed; `sacct` shows which";
            let fault = format!("{} of its tasks have no receipt: they {why}", found.missing_tasks);
            verdict.check("tasks", Err(fault));
            gaps.push(verdict);
        }
        for file in found.receipts {
            match input::read(&file)? {
                Input::Certificates(found) => verifier.certificates.extend(found),
                Input::Collateral(collateral) => {
                    let unique = verifier.collateral.replace(*collateral).is_none();
                    ensure!(unique, "{} is a second collateral; give one", file.display());
                }
                subject => subjects.push((file, subject)),
            }
        }
    }
    ensure!(!subjects.is_empty(), "nothing to check; give a job id, receipt, report or quote");

    let mut verdicts = Vec::new();
    for (file, subject) in subjects {
        let mut verdict = match subject {
            Input::Receipt(receipt, binding) => verifier.receipt(&file, &receipt, &binding)?,
            Input::Evidence(report) => verifier.bare(&file, report)?,
            Input::Certificates(_) | Input::Collateral(_) => continue,
        };
        verdict.file = file.display().to_string();
        verdict.close(options.strict);
        verdicts.push(verdict);
    }
    verdicts.extend(gaps);
    let all_good = verdicts.iter().all(|verdict| verdict.verified);
    let text = if options.json {
        format!("{:#}\n", json!({"verified": all_good, "at": verifier.now, "results": verdicts}))
    } else {
        verdicts.iter().map(Verdict::to_string).collect::<Vec<_>>().join("\n")
    };
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(all_good),
    }
}

fn main() -> ExitCode {
    match run(&Options::parse()) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("teesched: {error:#}");
            ExitCode::FAILURE
        }
    }
}
