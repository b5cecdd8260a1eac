//! A hardware report, through configfs-tsm (Documentation/ABI/testing/configfs-tsm in Linux).

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::mount::MsFlags;
use teesched_guest::{Attest, Report};

use crate::system;

const CONFIGFS: &str = "/sys/kernel/config";

pub fn report(ask: &Attest) -> Result<Report> {
    system::load_modules(&ask.driver)?;
    system::mount("configfs", Path::new(CONFIGFS), "configfs", MsFlags::empty(), "")?;
    let request = Path::new(CONFIGFS).join("tsm/report/teesched");
    fs::create_dir(&request).context("the guest's kernel offers no hardware reports")?;
    fetch(&request, &ask.report_data)
}

fn fetch(request: &Path, report_data: &[u8]) -> Result<Report> {
    fs::write(request.join("inblob"), report_data).context("the report data was refused")?;
    let report = fs::read(request.join("outblob")).context("the hardware gave no report")?;
    ensure!(!report.is_empty(), "the hardware gave an empty report");
    Ok(Report {
        report,
        // TDX has no such file.
        aux: fs::read(request.join("auxblob")).unwrap_or_default(),
    })
}
