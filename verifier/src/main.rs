//! `teesched verify`: checks receipts and attestation evidence, offline.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, bail};
use clap::Parser;
use serde_json::json;
use teesched_common::decision::sha256_hex;
use teesched_verify::input::{self, Input};
use teesched_verify::{BootFiles, Expected, Verifier};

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
    #[arg(long, conflicts_with = "measurement")]
    image: Option<PathBuf>,
    #[arg(long, requires = "image")]
    firmware: Option<PathBuf>,
    #[arg(long, value_parser = hexadecimal)]
    report_data: Option<Box<[u8]>>,
    #[arg(long)]
    script: Option<PathBuf>,
    #[arg(long, value_parser = input::tcb_levels)]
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

fn verifier(options: &Options) -> Result<Verifier> {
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
    Ok(Verifier {
        strict: options.strict,
        certificates,
        collateral: options.collateral.as_deref().map(input::collateral).transpose()?,
        expected: Expected {
            measurement: options.measurement.as_deref().map(Vec::from),
            boot: options
                .image
                .clone()
                .map(|image| BootFiles { image, firmware: options.firmware.clone() }),
            report_data: options.report_data.as_deref().map(Vec::from),
            script_sha256: options.script.as_deref().map(script_digest).transpose()?,
        },
        min_tcb: options.min_tcb.clone(),
        now: options.at.unwrap_or(SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs()),
    })
}

fn script_digest(path: &Path) -> Result<String> {
    let usable = path.metadata().is_ok_and(|meta| meta.is_file() && meta.len() <= MAX_SCRIPT_BYTES);
    let bytes = usable.then(|| std::fs::read(path).ok()).flatten();
    let context = || format!("cannot read the script {}; check the path", path.display());
    Ok(sha256_hex(&bytes.with_context(context)?))
}

fn run(options: &Options) -> Result<bool> {
    let mut verifier = verifier(options)?;
    let results = verifier.verify(&options.targets)?;
    let all_good = results.iter().all(|result| result.verified);
    let text = if options.json {
        format!("{:#}\n", json!({"verified": all_good, "at": verifier.now, "results": results}))
    } else {
        results.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n")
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
