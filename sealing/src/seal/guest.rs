//! The guest that a job is sealed for: its boot files, which travel in the bundle, and their
//! measurements.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use teesched_bundle::bytes::{Digest, digest};
use teesched_bundle::manifest::{CommandLines, file};
use teesched_image::Image;
use teesched_image::firmware::Firmware;
use teesched_image::manifest::{self as image, Driver};
use teesched_image::options::Tables;
use teesched_image::table::OwnFirmware;
use teesched_verify::hexadecimal::measurement;

use crate::measure::{self, BootFiles};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    own: measure::Options,
    /// For SEV-SNP, another firmware than teesched's own. It needs --measurement
    #[arg(long, value_name = "FILE")]
    firmware: Option<PathBuf>,
    /// Allow only the measurements given, which you vouch for [default: those of teesched's own
    /// firmware, under SEV-SNP and TDX]
    #[arg(long, value_name = "HEX", value_parser = measurement)]
    measurement: Vec<String>,
}

pub struct Guest {
    pub kernel: Digest,
    pub initramfs: Digest,
    pub kernel_options: CommandLines,
    pub firmware: Option<Digest>,
    pub measurements: Vec<String>,
}

impl Options {
    pub fn image(&self, has_scratch: bool) -> Result<Image> {
        let image = self.own.image()?;
        if has_scratch && !image.has(Driver::Scratch) {
            bail!("{} with another --kernel", image.fault("has no driver for --scratch"));
        }
        Ok(image)
    }

    /// Copies the boot files into `bundle`, so the cluster needs no image that matches the user's.
    pub fn install(
        &self,
        image: &Image,
        bundle: &Path,
        cpus: u32,
        is_trial: bool,
    ) -> Result<Guest> {
        let is_named = !self.measurement.is_empty();
        if let Some(path) = self.firmware.as_ref().filter(|_| !is_named) {
            bail!(
                "the firmware {} may let a host boot its own code; leave out --firmware to take \
                 teesched's own, or vouch for yours with --measurement",
                path.display()
            );
        }
        let boot = BootFiles::read(image)?;
        let has_own = image.manifest.sha256.contains_key(image::file::SEALED_FIRMWARE);
        let is_needed = !is_named && !is_trial;
        let own = (is_needed || has_own && self.firmware.is_none())
            .then(|| self.own.firmware(image, &boot, cpus));
        // A host presents the weakest measurement that is allowed, so none is added to those named.
        let serves = |(_, computed): &(OwnFirmware, Vec<String>)| {
            self.measurement.iter().all(|named| computed.contains(named))
        };
        let (tables, firmware, computed) =
            if let Some((own, computed)) = own.transpose()?.filter(serves) {
                (Tables::Own, Some(own.bytes().to_vec()), computed)
            } else {
                let chosen = self.firmware.as_deref().map(Firmware::read).transpose()?;
                (Tables::Hosts { cpus }, chosen.map(|firmware| firmware.bytes), Vec::new())
            };
        let copy =
            |content: &[u8], name| fs::write(bundle.join(name), content).map(|()| digest(content));
        Ok(Guest {
            kernel: copy(&boot.kernel, file::KERNEL)?,
            initramfs: copy(&boot.initramfs, file::INITRAMFS)?,
            kernel_options: image.manifest.kernel_options.sealed(tables),
            firmware: firmware.map(|bytes| copy(&bytes, file::FIRMWARE)).transpose()?,
            measurements: if is_named { self.measurement.clone() } else { computed },
        })
    }
}
