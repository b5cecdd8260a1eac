//! The guest that a job is sealed for: its boot files, which travel in the bundle, and their
//! measurements.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use teesched_bundle::bytes::{Digest, digest};
use teesched_bundle::manifest::{CommandLines, file};
use teesched_image::Image;
use teesched_image::firmware::Firmware;
use teesched_image::manifest::Driver;
use teesched_image::options::Tables;

use super::policy;
use crate::measure::{self, Boot};

#[derive(Clone, clap::Args)]
pub struct Options {
    #[command(flatten)]
    pub own: measure::Options,
    /// For SEV-SNP, another firmware than teesched's own. It needs --measurement
    #[arg(long, value_name = "FILE")]
    firmware: Option<PathBuf>,
}

pub struct Guest {
    pub kernel: Digest,
    pub initramfs: Digest,
    pub kernel_options: CommandLines,
    pub firmware: Option<Digest>,
    pub measurements: Vec<String>,
}

impl Options {
    /// An emulated guest has no use for another firmware.
    pub fn of_trial(&self) -> Self {
        Self { own: self.own.clone(), firmware: None }
    }

    pub fn image(&self, has_scratch: bool, has_data: bool) -> Result<Image> {
        let image = self.own.image()?;
        for (is_needed, driver) in [(has_scratch, Driver::Scratch), (has_data, Driver::Data)] {
            if is_needed && !image.has(driver) {
                bail!(
                    "{} with another --kernel",
                    image.fault(&format!("has no driver for --{driver}"))
                );
            }
        }
        Ok(image)
    }

    /// Copies the boot files into `bundle`, so the cluster needs no image that matches the user's.
    pub fn install(
        &self,
        image: &Image,
        bundle: &Path,
        cpus: u32,
        policy: &policy::Options,
    ) -> Result<Guest> {
        let (named, is_named) = (&policy.measurement, !policy.measurement.is_empty());
        if let Some(path) = self.firmware.as_ref().filter(|_| !is_named) {
            bail!(
                "the firmware {} may let a host boot its own code; leave out --firmware to take \
                 teesched's own, or vouch for yours with --measurement",
                path.display()
            );
        }
        let is_needed = !is_named && !policy.allow_emulated;
        let mut boot = if is_needed { Boot::with_firmware(image) } else { Boot::of_image(image) }?;
        let computed = boot.measurements(cpus, &self.own.vcpu_types())?;
        // A host presents the weakest measurement that is allowed, so none is added to those named.
        let serves = self.firmware.is_none() && named.iter().all(|one| computed.contains(one));
        let (tables, firmware) = if let Some(own) = boot.firmware.filter(|_| serves) {
            (Tables::Own, Some(own.bytes().to_vec()))
        } else {
            let chosen = self.firmware.as_deref().map(Firmware::read).transpose()?;
            (Tables::Hosts { cpus }, chosen.map(|firmware| firmware.bytes))
        };
        let copy =
            |content: &[u8], name| fs::write(bundle.join(name), content).map(|()| digest(content));
        Ok(Guest {
            kernel: copy(&boot.kernel, file::KERNEL)?,
            initramfs: copy(&boot.initramfs, file::INITRAMFS)?,
            kernel_options: image.manifest.kernel_options.sealed(tables),
            firmware: firmware.map(|bytes| copy(&bytes, file::FIRMWARE)).transpose()?,
            measurements: if is_named { named.clone() } else { computed },
        })
    }
}
