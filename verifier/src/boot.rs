//! Checking what a receipt's guest booted, against an image and a firmware that the user trusts.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use teesched_common::decision::sha256_hex;
use teesched_common::files;
use teesched_common::receipt::Receipt;
use teesched_common::receipt::launch::SnpSettings;
use teesched_common::site::Tee;
use teesched_image::firmware::{AMDSEV, Firmware};
use teesched_image::manifest::file::{INITRAMFS, KERNEL, MANIFEST};
use teesched_image::options::KernelOptions;
use teesched_image::{Image, MAX_FILE_BYTES};

use crate::measurement::{Hashed, Measurement, SnpLaunch, snp_measurement};
use crate::verification::{Status, Topic, Verification};

/// The user's own copies of what a guest boots.
#[derive(Debug, Clone)]
pub struct BootFiles {
    /// The directory that `teesched image build` wrote.
    pub image: PathBuf,
    /// `None` for the image's own.
    pub firmware: Option<PathBuf>,
}

impl BootFiles {
    /// The measurement that the receipt's guest has if it booted these files.
    pub fn measurement(&self, receipt: &Receipt, result: &mut Verification) -> Result<Measurement> {
        let (job, tee) = (receipt.job_id, receipt.decision.tee);
        ensure!(
            tee == Tee::SevSnp,
            "job {job} ran under {}, and --image serves only sev-snp; give --measurement",
            tee.name()
        );
        let recorded = Value::from_iter(receipt.settings.clone());
        let settings: SnpSettings =
            serde_json::from_value(recorded.clone()).with_context(|| {
                format!(
                    "job {job}'s receipt does not say how its guest started; give --measurement"
                )
            })?;
        // The two boot files alone are an image of format 1.
        let image =
            self.image.join(MANIFEST).exists().then(|| Image::open_any(&self.image)).transpose()?;
        let firmware_file = self.firmware.clone().or_else(|| image.as_ref()?.firmware(tee));
        let firmware_file =
            firmware_file.context("the image holds no firmware; give --firmware")?;
        let allowed =
            image.map_or_else(KernelOptions::of_format_1, |own| own.manifest.kernel_options);
        let (kernel, initrd) = (self.image.join(KERNEL), self.image.join(INITRAMFS));
        let measurement = snp_measurement(&SnpLaunch {
            firmware: &firmware_file,
            hashed: Some(Hashed {
                kernel: &kernel,
                initrd: &initrd,
                command_line: &settings.kernel_options,
            }),
            vcpus: settings.cpus,
            vcpu_type: settings.vcpu_type,
            guest_features: settings.guest_features,
        })?;

        let firmware = Firmware::read(&firmware_file)?;
        if !firmware.checks_kernel() {
            let detail =
                format!("this firmware boots any kernel under one measurement; use {AMDSEV}");
            result.note(Topic::Boot, Status::Failed, detail);
        } else if let Some(bypass) = firmware.bypass() {
            let detail = format!(
                "this firmware {bypass}, so other code may have this measurement; build AmdSev \
                 with no shim, disk drivers or shell"
            );
            result.note(Topic::Boot, Status::Warning, detail);
        }
        let digests = &recorded["image"]["sha256"];
        compare(&firmware_file, &recorded["firmware_sha256"], result)?;
        compare(&kernel, &digests[KERNEL], result)?;
        compare(&initrd, &digests[INITRAMFS], result)?;
        // The host wrote the receipt, and options such as rdinit= change what the same files do.
        if ![false, true].map(|polls| allowed.ordinary(polls)).contains(&settings.kernel_options) {
            let options = &settings.kernel_options;
            let detail = format!("this image never gives its kernel the options {options:?}");
            result.note(Topic::Boot, Status::Failed, detail);
        }
        result.claims.insert("kernel_options", settings.kernel_options);
        Ok(measurement)
    }
}

/// Names the file that is to blame for another measurement.
fn compare(file: &Path, recorded: &Value, result: &mut Verification) -> Result<()> {
    let digest = sha256_hex(&files::read_bytes(file, MAX_FILE_BYTES)?);
    if let Some(other) = recorded.as_str().filter(|recorded| *recorded != digest) {
        let detail = format!("{} is not the job's, whose SHA-256 is {other}", file.display());
        result.note(Topic::Boot, Status::Failed, detail);
    }
    Ok(())
}
