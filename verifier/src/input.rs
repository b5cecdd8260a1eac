//! Finding files, and telling from their content what they are.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use dcap_qvl::QuoteCollateralV3;
use serde_json::Value;
use teesched_common::files;
use teesched_common::receipt::{self, Found, MAX_BYTES, Receipt};
use x509_cert::Certificate;
use x509_cert::crl::CertificateList;
use x509_cert::der::Decode;

use crate::amd::Certificates;
use crate::nodes;
use crate::snp::REPORT_BYTES;

const COLLATERAL: &str = "the one JSON file that the dcap-qvl library saves, which has the TCB \
    info, the quoting enclave's identity, the revocation lists and their certificate chains";
const PEM_TAGS: [&str; 2] = ["CERTIFICATE", "X509 CRL"];
/// The first byte of a TDREPORT. An SEV-SNP report starts with its small version number.
const TDX_REPORT: u8 = 0x81;

pub enum Input {
    /// With the report data that its evidence must carry.
    Receipt(Box<Receipt>, [u8; 64]),
    Evidence(Vec<u8>),
    Certificates(Certificates),
    Collateral(Box<QuoteCollateralV3>),
}

impl Input {
    pub fn receipt(&self) -> Option<&Receipt> {
        if let Self::Receipt(receipt, _) = self { Some(receipt) } else { None }
    }
}

/// Reads JSON, PEM, or bytes that are raw, in hexadecimal or in base64.
pub fn read(path: &Path) -> Result<Input> {
    let bytes = files::read_bytes(path, MAX_BYTES)?;
    files::decode(&bytes)
        .map_or_else(|| from_bytes(&bytes), |text| from_text(text.trim()))
        .with_context(|| path.display().to_string())
}

fn from_text(text: &str) -> Result<Input> {
    if text.starts_with('{') {
        let json: Value = serde_json::from_str(text).unwrap_or_default();
        for (key, part) in
            [("tcbInfo", "TCB info"), ("enclaveIdentity", "quoting enclave identity")]
        {
            ensure!(
                json.get(key).is_none(),
                "this is Intel's {part}, which is only one part of the collateral; --collateral \
                 takes {COLLATERAL}"
            );
        }
        if json.get("tcb_info").is_some() {
            return Ok(Input::Collateral(
                serde_json::from_str(text).context("the collateral is damaged; fetch it again")?,
            ));
        }
        let (receipt, binding) = Receipt::from_json(text)?;
        return Ok(Input::Receipt(Box::new(receipt), binding));
    }
    if PEM_TAGS.iter().any(|tag| text.contains(&format!("-----BEGIN {tag}-----"))) {
        let damaged = "a certificate is damaged; fetch it again";
        let blocks = pem::parse_many(text).ok().filter(|all| !all.is_empty()).context(damaged)?;
        let mut found = Certificates::default();
        for block in blocks.iter().filter(|block| PEM_TAGS.contains(&block.tag())) {
            found.add(from_der(block.contents()).context(damaged)?);
        }
        return Ok(Input::Certificates(found));
    }
    let packed: String = text.split_whitespace().collect();
    hex::decode(packed.trim_start_matches("0x"))
        .or_else(|_| BASE64_STANDARD.decode(&packed))
        .ok()
        .filter(|bytes| !bytes.is_empty())
        .context("not a receipt, report, quote, certificate or collateral; check the path")
        .and_then(|bytes| from_bytes(&bytes))
}

fn from_bytes(bytes: &[u8]) -> Result<Input> {
    // Azure's paravisor puts a 32-byte header before the hardware's report, and its own claims after.
    if let Some(wrapped) = bytes.strip_prefix(b"HCLA") {
        let report = wrapped.get(28..28 + REPORT_BYTES).filter(|report| report[0] != TDX_REPORT);
        return Ok(Input::Evidence(report.map(Vec::from).context(
            "this is Azure's HCL wrapper, but it holds no SEV-SNP report; for TDX, give the quote",
        )?));
    }
    Ok(from_der(bytes).map_or_else(|| Input::Evidence(bytes.into()), Input::Certificates))
}

fn from_der(bytes: &[u8]) -> Option<Certificates> {
    let keys = Vec::from_iter(Certificate::from_der(bytes).ok());
    let revocations = Vec::from_iter(CertificateList::from_der(bytes).ok());
    (keys.len() + revocations.len() > 0).then_some(Certificates { keys, revocations })
}

/// The value of `--min-tcb`.
pub fn tcb_levels(text: &str) -> Result<Box<[u8]>> {
    let levels: Option<Box<[u8]>> = text.split(',').map(|n| n.trim().parse().ok()).collect();
    levels
        .filter(|levels| (4..=5).contains(&levels.len()))
        .context("give BOOTLOADER,TEE,SNP,MICROCODE, as 3,0,8,115; from Turin on, ,FMC may follow")
}

/// The files that an argument stands for: itself, or the receipts of a job or of a whole array.
pub fn resolve(argument: &Path) -> Result<Found> {
    let id = argument.to_string_lossy();
    if argument.exists() || !receipt::is_job_id(&id) {
        return Ok(Found { receipts: vec![argument.into()], missing_tasks: 0 });
    }
    let folder = receipt::Folder::open()?;
    let found = folder.of_job_or_array(&id)?;
    ensure!(
        !found.receipts.is_empty(),
        "job {id} has no receipt in {}; a tagged job leaves one when it ends",
        folder.path.display()
    );
    Ok(found)
}

/// Reads an argument's files, but for what a requeued job on several nodes has left over.
pub fn read_latest(files: Vec<PathBuf>) -> Result<Vec<(PathBuf, Input)>> {
    let mut all: Vec<(PathBuf, Input)> = Vec::new();
    // A batch script's receipt comes before those of the job's steps.
    let mut batch: Option<usize> = None;
    for file in files {
        let input = read(&file)?;
        match (input.receipt(), batch.and_then(|index| all[index].1.receipt())) {
            (Some(receipt), _) if receipt.step_id.is_none() => batch = Some(all.len()),
            (Some(receipt), Some(batch)) if nodes::is_of_earlier_run(receipt, batch) => continue,
            _ => {}
        }
        all.push((file, input));
    }
    Ok(all)
}

/// The other receipts of the jobs on several nodes among `given`, from the folders of those.
/// One that cannot be read is left out, and so counts as missing.
pub fn receipts_beside(given: &[(PathBuf, Input)]) -> Vec<(PathBuf, Input)> {
    let (mut jobs, mut seen) = (BTreeMap::<_, BTreeSet<_>>::new(), BTreeSet::new());
    for (file, input) in given {
        if let Some(receipt) = input.receipt().filter(|receipt| nodes::concern(receipt)) {
            jobs.entry(files::folder_of(file)).or_default().insert(receipt.job_id);
            seen.insert(fs::canonicalize(file).ok());
        }
    }
    let mut found = Vec::new();
    for (folder, ids) in jobs {
        let folder = receipt::Folder::at(folder.into());
        for file in ids.into_iter().flat_map(|id| folder.of_every_run(id)) {
            if seen.insert(fs::canonicalize(file).ok()) {
                let input = read(file).ok().filter(|input| input.receipt().is_some());
                found.extend(input.map(|input| (file.into(), input)));
            }
        }
    }
    found
}

/// The certificates and revocation lists in a directory's files that are named like them.
pub fn certificates_in(folder: &Path) -> Result<Certificates> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut all = Certificates::default();
    for path in entries.map(|entry| entry.path()).collect::<BTreeSet<_>>() {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let marks = ["vcek", "vlek", "cert", "crl", ".pem", ".der", ".crt", ".cer"];
        match marks.iter().any(|mark| name.contains(mark)).then(|| read(&path)) {
            Some(Ok(Input::Certificates(found))) => all.add(found),
            // To pass over a certificate can only refuse a report. To pass over a list may let one in.
            _ => ensure!(
                name.rsplit('.').next() != Some("crl") || path.is_dir(),
                "{} is no revocation list that can be read; fetch it again, or remove it",
                path.display()
            ),
        }
    }
    Ok(all)
}

/// `NAME_collateral.json` beside `NAME` or `NAME.EXT`, else `collateral.json`.
pub fn collateral_beside(file: &Path) -> Result<Option<QuoteCollateralV3>> {
    let own = format!("{}_collateral.json", file.file_stem().unwrap_or_default().to_string_lossy());
    let candidates = [own.as_str(), "collateral.json"].map(|name| file.with_file_name(name));
    candidates.iter().find(|path| path.exists()).map(|path| collateral(path)).transpose()
}

pub fn collateral(path: &Path) -> Result<QuoteCollateralV3> {
    match read(path)? {
        Input::Collateral(collateral) => Ok(*collateral),
        _ => bail!("{} is not DCAP collateral; give {COLLATERAL}", path.display()),
    }
}
