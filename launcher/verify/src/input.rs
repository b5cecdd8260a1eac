//! Finding files, and telling from their content what they are.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use dcap_qvl::QuoteCollateralV3;
use serde_json::Value;
use teesched_core::files;
use teesched_core::receipt::{self, MAX_BYTES, Receipt};
use x509_cert::Certificate;
use x509_cert::der::Decode;

pub enum Input {
    /// With the report data that its evidence must carry.
    Receipt(Box<Receipt>, [u8; 64]),
    Evidence(Vec<u8>),
    Certificates(Vec<Certificate>),
    Collateral(Box<QuoteCollateralV3>),
}

/// Reads JSON, PEM, or bytes that are raw, in hexadecimal or in base64.
pub fn read(path: &Path) -> Result<Input> {
    let shown = path.display();
    let meta =
        fs::metadata(path).map_err(|e| anyhow!("cannot read {shown}: {e}; check the path"))?;
    ensure!(meta.is_file(), "{shown} is not a regular file; give the path of a file");
    ensure!(
        meta.len() <= MAX_BYTES,
        "{shown} is larger than the limit of {} KiB; check that it is the right file",
        MAX_BYTES >> 10
    );
    match files::read_text(path, MAX_BYTES) {
        Ok(text) if !text.contains('\0') => from_text(text.trim()),
        _ => fs::read(path).map(from_bytes).map_err(Into::into),
    }
    .with_context(|| shown.to_string())
}

fn from_text(text: &str) -> Result<Input> {
    if text.starts_with('{') {
        if serde_json::from_str::<Value>(text).is_ok_and(|json| json.get("tcb_info").is_some()) {
            return Ok(Input::Collateral(
                serde_json::from_str(text).context("the collateral is damaged; fetch it again")?,
            ));
        }
        let (receipt, binding) = Receipt::from_json(text)?;
        return Ok(Input::Receipt(Box::new(receipt), binding));
    }
    let pem_blocks: Vec<&str> = text.split("-----BEGIN CERTIFICATE-----").skip(1).collect();
    if !pem_blocks.is_empty() {
        let parse = |block: &str| {
            let body: String = block.split("-----").next()?.split_whitespace().collect();
            Certificate::from_der(&BASE64_STANDARD.decode(body).ok()?).ok()
        };
        let certificates: Option<Vec<_>> = pem_blocks.into_iter().map(parse).collect();
        return certificates
            .map(Input::Certificates)
            .context("a certificate is damaged; fetch it again");
    }
    let packed: String = text.split_whitespace().collect();
    hex::decode(packed.trim_start_matches("0x"))
        .or_else(|_| BASE64_STANDARD.decode(&packed))
        .ok()
        .filter(|bytes| !bytes.is_empty())
        .map(from_bytes)
        .context("not a receipt, report, quote, certificate or collateral; check the path")
}

fn from_bytes(bytes: Vec<u8>) -> Input {
    Certificate::from_der(&bytes).map_or(Input::Evidence(bytes), |c| Input::Certificates(vec![c]))
}

/// The files that an argument stands for: itself, or the receipts of `JOBID[.STEP[.TASK]]`.
pub fn resolve(argument: &Path) -> Result<Vec<PathBuf>> {
    let id = argument.to_string_lossy();
    if argument.exists() || !is_job_id(&id.replacen('_', ".", 1)) {
        return Ok(vec![argument.into()]);
    }
    ensure!(
        !id.contains('_'),
        "Slurm does not know the job id of array task {id}; give the path of its receipt"
    );
    let folder = receipt::directory()?;
    let mut clusters = BTreeSet::new();
    let mut found = Vec::new();
    for path in list(&folder) {
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let Some((cluster, own)) = name.strip_suffix(".json").and_then(|n| n.rsplit_once('-'))
        else {
            continue;
        };
        let wanted = is_job_id(own) && (own == id || own.starts_with(&format!("{id}.")));
        if wanted && !cluster.ends_with(".earlier") {
            clusters.insert(cluster.to_owned());
            found.push(path);
        }
    }
    let folder = folder.display();
    match clusters.len() {
        0 => bail!("job {id} has no receipt in {folder}; a tagged job leaves one when it ends"),
        1 => Ok(found),
        _ => bail!("job {id} ran on clusters {clusters:?}; give the path of a receipt in {folder}"),
    }
}

fn is_job_id(text: &str) -> bool {
    text.split('.').all(|part| !part.is_empty() && part.bytes().all(|b| b.is_ascii_digit()))
}

fn list(folder: &Path) -> BTreeSet<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

/// The certificates in a directory's files that are named like certificates.
pub fn certificates_in(folder: &Path) -> Vec<Certificate> {
    let likely = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        ["vcek", "vlek", "cert", ".pem", ".der", ".crt", ".cer"].iter().any(|s| name.contains(s))
    };
    let certificates = |path: PathBuf| match read(&path) {
        Ok(Input::Certificates(found)) => found,
        _ => Vec::new(),
    };
    list(folder).into_iter().filter(likely).flat_map(certificates).collect()
}

pub fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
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
        _ => bail!("{} is not DCAP collateral; give the JSON that dcap-qvl saves", path.display()),
    }
}
