//! The guest that a job is sealed for: its boot files, which travel in the bundle, and their
//! measurements.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use teesched_bundle::bytes::{Digest, digest};
use teesched_bundle::manifest::{CommandLines, file};
use teesched_common::receipt::launch::{SNP_FEATURES, VcpuType};
use teesched_image::Image;
use teesched_image::firmware::Firmware;
use teesched_image::manifest::{self as image, Driver};
use teesched_image::options::Tables;
use teesched_image::table::{MAX_CPUS, OwnFirmware, Table};
use teesched_verify::measurement::{SnpLaunch, snp_measurement};
use teesched_verify::mrtd::mrtd;

/// The measurement covers the vCPU's family, model and stepping, and the job may get any node.
/// These are Milan, Genoa, Bergamo and Turin, and QEMU's EPYC-v4, EPYC-Genoa and EPYC-Turin.
const VCPU_TYPES: &str = "25,1,1 25,1,2 25,17,1 25,17,2 25,160,1 25,160,2 26,2,1 26,17,0 \
    23,1,2 25,17,0 26,0,0";

#[derive(clap::Args)]
pub struct Options {
    /// What `teesched image build` wrote [default: this machine's image, else the package's]
    #[arg(long, value_name = "DIR")]
    image: Option<PathBuf>,
    /// For SEV-SNP, another firmware than teesched's own. It needs --measurement
    #[arg(long, value_name = "FILE")]
    firmware: Option<PathBuf>,
    /// The family, model and stepping of the nodes [default: Milan to Turin]
    #[arg(long, value_name = "F,M,S", value_parser = vcpu_type)]
    #[arg(default_values = VCPU_TYPES.split(' '), hide_default_value = true)]
    vcpu_type: Vec<VcpuType>,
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

fn vcpu_type(text: &str) -> Result<VcpuType> {
    let parse = || {
        let [family, model, stepping] = text.split(',').map(str::trim).collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let (family, model) = (family.parse().ok()?, model.parse().ok()?);
        Some(VcpuType { family, model, stepping: stepping.parse().ok()? })
    };
    parse().context("give FAMILY,MODEL,STEPPING as in a node's /proc/cpuinfo, such as 25,17,1")
}

impl Options {
    pub fn image(&self, has_scratch: bool) -> Result<Image> {
        let folder = teesched_image::folder(self.image.as_deref());
        let remedy = "run `teesched image build -o DIR`, and give --image DIR";
        let lacks = |what| format!("{} has no {what}; {remedy}", folder.display());
        ensure!(folder.join(image::file::SEALED_INITRAMFS).exists(), lacks("sealed guest"));
        let image = Image::open(&folder)?;
        ensure!(!has_scratch || image.has(Driver::Scratch), lacks("driver for --scratch"));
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
        ensure!(
            cpus <= MAX_CPUS,
            "the script asks for {cpus} CPUs; a sealed job has up to {MAX_CPUS}"
        );
        let is_named = !self.measurement.is_empty();
        if let Some(path) = self.firmware.as_ref().filter(|_| !is_named) {
            bail!(
                "the firmware {} may let a host boot its own code; leave out --firmware to take \
                 teesched's own, or vouch for yours with --measurement",
                path.display()
            );
        }
        let has_own = image.manifest.sha256.contains_key(image::file::SEALED_FIRMWARE);
        ensure!(
            has_own || is_named || is_trial,
            "the guest image in {} has no firmware for sealed jobs; take the image of the \
             teesched-client package, or run `make` in teesched's source",
            image.folder.display()
        );
        let own = (has_own && self.firmware.is_none()).then(|| self.own(image, bundle, cpus));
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
            kernel: copy(&image.read(image::file::KERNEL)?, file::KERNEL)?,
            initramfs: copy(&image.read(image::file::SEALED_INITRAMFS)?, file::INITRAMFS)?,
            kernel_options: image.manifest.kernel_options.sealed(tables),
            firmware: firmware.map(|bytes| copy(&bytes, file::FIRMWARE)).transpose()?,
            measurements: if is_named { self.measurement.clone() } else { computed },
        })
    }

    /// Our firmware as it boots this image alone, and its measurements: TDX's, then SEV-SNP's.
    fn own(&self, image: &Image, scratch: &Path, cpus: u32) -> Result<(OwnFirmware, Vec<String>)> {
        let firmware = OwnFirmware::new(image.read(image::file::SEALED_FIRMWARE)?);
        let mut firmware = firmware.ok_or_else(|| image.fault(teesched_image::OTHER_VERSION))?;
        let options = image.manifest.kernel_options.sealed(Tables::Own);
        firmware.fill(&Table {
            cpus,
            kernel: &image.read(image::file::KERNEL)?,
            initramfs: &image.read(image::file::SEALED_INITRAMFS)?,
            options: &options.sev_snp,
            tdx_options: &options.tdx,
        });
        let file = tempfile::NamedTempFile::new_in(scratch)?;
        fs::write(&file, firmware.bytes())?;
        let snp = self.vcpu_type.iter().map(|&vcpu_type| {
            snp_measurement(&SnpLaunch {
                firmware: file.path(),
                hashed: None,
                vcpus: cpus,
                vcpu_type,
                guest_features: SNP_FEATURES,
            })
        });
        let all = std::iter::once(mrtd(&Firmware::read(file.path())?)).chain(snp);
        Ok((firmware, all.map(|measurement| measurement.map(hex::encode)).collect::<Result<_>>()?))
    }
}
