//! What the TEE says of this guest.

use std::fs::File;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use teesched_bundle::broker::{EMULATED_MEASUREMENT, Evidence};
use teesched_bundle::bytes::{Bytes, Digest};
use teesched_guest::{attest, system};
use teesched_image::options::Kind;

/// HOST_DATA in an SEV-SNP report (AMD's firmware ABI, 56860).
const HOST_DATA: usize = 0xc0;
/// MRCONFIGID in a TDREPORT: TDINFO starts at 512, with ATTRIBUTES, XFAM and MRTD before it.
const MRCONFIGID: usize = 512 + 8 + 8 + 48;

/// `tdx_report_req` in Linux's include/uapi/linux/tdx-guest.h.
#[repr(C)]
struct TdReport {
    data: [u8; 64],
    report: [u8; 1024],
}

nix::ioctl_readwrite!(get_td_report, b'T', 1, TdReport);

/// The digest that the host gave at launch, and that every report of this guest will carry.
///
/// It must not come through the host. A guest that was misled here would run the host's own job,
/// which could then ask for reports in another job's name. So TDX's is read from the TDX module,
/// and not from a quote. SEV-SNP's firmware answers over a channel that the host cannot forge.
pub fn launch_data(kind: Kind) -> Result<Digest> {
    let field = |report: &[u8], at: usize| {
        let bytes = report.get(at..).and_then(<[u8]>::first_chunk);
        bytes.copied().map(Bytes).context("the hardware's report is too short")
    };
    match kind {
        Kind::Emulated(digest) => Ok(digest),
        Kind::Snp => field(&attest::report("sev-snp", &[0; 64])?[0], HOST_DATA),
        Kind::Tdx => {
            system::load_modules("tdx")?;
            let device = File::open("/dev/tdx_guest").context("this is not a TDX guest")?;
            let mut request = TdReport { data: [0; 64], report: [0; 1024] };
            // SAFETY: the request has the layout that the driver reads and writes.
            unsafe { get_td_report(device.as_raw_fd(), &raw mut request) }
                .context("the TDX module gave no report")?;
            field(&request.report, MRCONFIGID)
        }
    }
}

pub fn evidence(kind: Kind, report_data: Bytes<64>) -> Result<Evidence> {
    let [report, certificates] = match kind {
        Kind::Snp => attest::report("sev-snp", &report_data.0)?,
        Kind::Tdx => attest::report("tdx", &report_data.0)?,
        Kind::Emulated(launch_data) => {
            let measurement = Bytes(EMULATED_MEASUREMENT);
            return Ok(Evidence::Emulated { debug: false, measurement, launch_data, report_data });
        }
    };
    Ok(Evidence::Hardware { report, certificates })
}
