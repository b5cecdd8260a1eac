//! A hardware report, through configfs-tsm (Documentation/ABI/testing/configfs-tsm in Linux).

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::mount::MsFlags;

use crate::system;

const CONFIGFS: &str = "/sys/kernel/config";

/// The report, and the certificates that the host attached.
pub fn report(driver: &str, report_data: &[u8]) -> Result<[Vec<u8>; 2]> {
    system::load_modules(driver)?;
    let (root, flags) = (Path::new(CONFIGFS), MsFlags::empty());
    // Another task may have mounted it.
    system::mount("configfs", root, "configfs", flags, "")
        .or_else(|error| if root.join("tsm").exists() { Ok(()) } else { Err(error) })?;
    let request = root.join(format!("tsm/report/teesched-{}", std::process::id()));
    fs::create_dir(&request).context("the guest's kernel offers no hardware reports")?;
    let fetched = fetch(&request, report_data);
    let _ = fs::remove_dir(&request);
    fetched
}

fn fetch(request: &Path, report_data: &[u8]) -> Result<[Vec<u8>; 2]> {
    fs::write(request.join("inblob"), report_data).context("the report data was refused")?;
    let report = fs::read(request.join("outblob")).context("the hardware gave no report")?;
    ensure!(!report.is_empty(), "the hardware gave an empty report");
    // TDX has no such file.
    Ok([report, fs::read(request.join("auxblob")).unwrap_or_default()])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_is_asked_for_and_read_by_the_kernels_file_names() {
        let request = tempfile::tempdir().unwrap();
        let (path, file) = (request.path(), |name| request.path().join(name));
        assert!(fetch(path, &[7; 64]).unwrap_err().to_string().contains("no report"));
        assert_eq!(fs::read(file("inblob")).unwrap(), [7; 64]);
        fs::write(file("outblob"), []).unwrap();
        assert!(fetch(path, &[7; 64]).unwrap_err().to_string().contains("empty report"));
        fs::write(file("outblob"), [1, 2]).unwrap();
        assert_eq!(fetch(path, &[7; 64]).unwrap(), [vec![1, 2], vec![]]);
        fs::write(file("auxblob"), [3]).unwrap();
        assert_eq!(fetch(path, &[7; 64]).unwrap()[1], [3]);
    }
}
