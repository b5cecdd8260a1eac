//! `teesched verify`: checks receipts and attestation evidence, offline.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, bail};
use clap::Parser;
use jiff::Timestamp;
use jiff::fmt::temporal::Pieces;
use jiff::tz::Offset;
use serde_json::json;
use teesched_bundle::keys::PublicKey;
use teesched_common::decision::sha256_hex;
use teesched_common::sealed::Header;
use teesched_verify::amd::Certificates;
use teesched_verify::floor::{self, Floor};
use teesched_verify::input::{self, Input};
use teesched_verify::{BootFiles, Expected, Standard, Verifier, hexadecimal};

/// Slurm's own upper limit for max_script_size.
const MAX_SCRIPT_BYTES: u64 = 512 << 20;

const EXAMPLES: &str = "examples:
  teesched verify 4021
  teesched verify receipt.json --script job.sh --certs vcek.der
  teesched verify 4021 --image /var/lib/teesched/guest --firmware OVMF.amdsev.fd
  teesched verify quote.bin --collateral collateral.json --at 2025-06-20T10:00Z";

/// Check a job's receipt, or a bare SEV-SNP report or SGX or TDX quote, without a network. Only
/// AMD's and Intel's built-in roots are trusted. The output says what is and is not proved. The
/// exit code is 0 if everything verifies, and 1 otherwise. An emulated job never verifies.
#[derive(Parser)]
#[command(name = "teesched", bin_name = "teesched verify", after_help = EXAMPLES)]
struct Options {
    /// A receipt, JOBID[.STEP[.TASK]], an array's id, or evidence with its certificates
    #[arg(required = true, value_name = "RECEIPT")]
    targets: Vec<PathBuf>,
    /// A VCEK, a VLEK, AMD's revocation list, or a directory of them [default: those beside the file]
    #[arg(long, value_name = "PATH")]
    certs: Vec<PathBuf>,
    /// Intel's collateral [default: NAME_collateral.json beside the file]
    #[arg(long, value_name = "FILE")]
    collateral: Option<PathBuf>,
    /// Check as of this date or Unix time, not now
    #[arg(long, value_name = "TIME", value_parser = unix_time)]
    at: Option<u64>,
    /// Require this launch measurement
    #[arg(long, value_name = "HEX", value_parser = bytes)]
    measurement: Option<Box<[u8]>>,
    /// Compute an SEV-SNP receipt's measurement from this guest image
    #[arg(long, value_name = "DIR", conflicts_with = "measurement")]
    image: Option<PathBuf>,
    /// The firmware to compute it from, with --image [default: the image's]
    #[arg(long, value_name = "FILE", requires = "image")]
    firmware: Option<PathBuf>,
    /// Require this report data
    #[arg(long, value_name = "HEX", value_parser = bytes)]
    report_data: Option<Box<[u8]>>,
    /// Require that the decision names this batch script
    #[arg(long, value_name = "FILE")]
    script: Option<PathBuf>,
    /// Require a sealed job that got its key from this broker, given by its URL or its key
    #[arg(long, value_name = "URL", value_parser = broker_key)]
    broker: Vec<PublicKey>,
    /// For the audit, which compares a sealed job's script with Slurm's record
    #[arg(long, hide = true)]
    caller_checks_script: bool,
    /// Replace figures of a chip's built-in firmware floor, as in 'milan snp=8 microcode=115'
    #[arg(long, value_name = "FLOOR")]
    floor: Vec<Floor>,
    /// Beside the floor, the lowest SEV-SNP bootloader, TEE, firmware, microcode and FMC levels
    #[arg(long, value_name = "B,T,S,M[,F]", value_parser = input::tcb_levels)]
    min_tcb: Option<Box<[u8]>>,
    /// Count a warning as a failure
    #[arg(long)]
    strict: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// From Unix time or an ISO 8601 date, which is in UTC unless it has an offset.
fn unix_time(text: &str) -> Result<u64> {
    let text = text.trim();
    let from_date = || {
        let date = Pieces::parse(text).ok().filter(|date| date.time_zone_annotation().is_none())?;
        let moment = date.date().to_datetime(date.time().unwrap_or_default());
        date.to_numeric_offset().unwrap_or(Offset::UTC).to_timestamp(moment).ok()
    };
    let seconds = text.trim_start_matches('@').parse().ok();
    let moment = seconds.map_or_else(from_date, |seconds| Timestamp::from_second(seconds).ok());
    moment
        .and_then(|moment| moment.as_second().try_into().ok())
        .context("it is not a time; give Unix seconds or a date such as 2025-06-20T10:00Z")
}

fn bytes(text: &str) -> Result<Box<[u8]>> {
    hexadecimal::bytes(text).map(Into::into)
}

fn broker_key(url: &str) -> Result<PublicKey> {
    let key = url.trim().trim_end_matches('/').rsplit('/').next().and_then(|key| key.parse().ok());
    key.context("give the URL that `broker serve` prints, or the key at its end")
}

fn verifier(options: &Options) -> Result<Verifier> {
    floor::check_agreement(&options.floor).context("--floor")?;
    let mut certificates = Certificates::default();
    for path in &options.certs {
        if path.is_dir() {
            certificates.add(input::certificates_in(path)?);
        } else if let Input::Certificates(found) = input::read(path)? {
            certificates.add(found);
        } else {
            bail!("{} holds no certificate; give a PEM or DER file", path.display());
        }
    }
    let script = options.script.as_deref().map(script).transpose()?;
    let now = options.at.unwrap_or(SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs());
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
            script_sha256: script.as_deref().map(sha256_hex),
            is_sealed: Header::of(script.as_deref()).is_ok(),
            brokers: options.broker.clone(),
            caller_checks_script: options.caller_checks_script,
        },
        standard: Standard {
            floors: options.floor.clone(),
            min_tcb: options.min_tcb.as_deref().map(Vec::from),
            ..Standard::at(now)
        },
    })
}

fn script(path: &Path) -> Result<Vec<u8>> {
    let usable = path.metadata().is_ok_and(|meta| meta.is_file() && meta.len() <= MAX_SCRIPT_BYTES);
    let bytes = usable.then(|| std::fs::read(path).ok()).flatten();
    let context = || format!("cannot read the script {}; check the path", path.display());
    bytes.with_context(context)
}

fn run(options: &Options) -> Result<bool> {
    let mut verifier = verifier(options)?;
    let results = verifier.verify(&options.targets)?;
    let all_good = results.iter().all(|result| result.verified);
    let text = if options.json {
        format!(
            "{:#}\n",
            json!({"verified": all_good, "at": verifier.standard.now, "results": results})
        )
    } else {
        results.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n")
    };
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(all_good),
    }
}

fn main() -> ExitCode {
    match run(&teesched_options::parse()) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("teesched: {error:#}");
            ExitCode::FAILURE
        }
    }
}
