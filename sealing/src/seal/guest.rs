//! The guest that a job is sealed for: its boot files, which travel in the bundle, and their
//! measurements.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use teesched_bundle::bytes::{Digest, digest};
use teesched_bundle::manifest::{CommandLines, file};
use teesched_common::process::warn;
use teesched_common::receipt::launch::{SNP_FEATURES, VcpuType};
use teesched_common::site::Tee;
use teesched_image::Image;
use teesched_image::firmware::{self, Bypass, Firmware};
use teesched_image::manifest::{self as image, Driver};
use teesched_verify::measurement::{SnpLaunch, snp_measurement};

/// The measurement covers the vCPU's family, model and stepping, and the job may get any node.
/// These are Milan, Genoa, Bergamo and Turin, and QEMU's EPYC-v4, EPYC-Genoa and EPYC-Turin.
const VCPU_TYPES: &str = "25,1,1 25,1,2 25,17,1 25,17,2 25,160,1 25,160,2 26,2,1 26,17,0 \
    23,1,2 25,17,0 26,0,0";

#[derive(clap::Args)]
pub struct Options {
    /// What `teesched image build` wrote [default: this machine's image, else the package's]
    #[arg(long, value_name = "DIR")]
    image: Option<PathBuf>,
    /// OVMF's AmdSev build, for SEV-SNP's measurement [default: the image's or this machine's, if
    /// neither the job nor the broker has a measurement]
    #[arg(long, value_name = "FILE")]
    firmware: Option<PathBuf>,
    /// The family, model and stepping of the nodes [default: Milan to Turin]
    #[arg(long, value_name = "F,M,S", value_parser = vcpu_type)]
    #[arg(default_values = VCPU_TYPES.split(' '), hide_default_value = true)]
    vcpu_type: Vec<VcpuType>,
    /// Also allow this measurement, such as TDX's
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

fn measurement(text: &str) -> Result<String> {
    let digits: String = text.trim_start_matches("0x").split([',', ' ', '\n']).collect();
    let bytes = hex::decode(digits).ok().filter(|bytes| [48, 4 * 48].contains(&bytes.len()));
    bytes
        .map(hex::encode)
        .context("give 96 hexadecimal digits for SEV-SNP, or MRTD,RTMR0,RTMR1,RTMR2 for TDX")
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
    /// The broker has `listed` measurements of its own.
    pub fn install(
        &self,
        image: &Image,
        bundle: &Path,
        cpus: u32,
        is_trial: bool,
        listed: usize,
    ) -> Result<Guest> {
        let copy =
            |content: &[u8], name| fs::write(bundle.join(name), content).map(|()| digest(content));
        let mut guest = Guest {
            kernel: copy(&image.read(image::file::KERNEL)?, file::KERNEL)?,
            initramfs: copy(&image.read(image::file::SEALED_INITRAMFS)?, file::INITRAMFS)?,
            kernel_options: image.manifest.kernel_options.sealed(cpus),
            firmware: None,
            measurements: self.measurement.clone(),
        };
        // A host presents the weakest measurement that is allowed, so none is added unasked.
        let has_none = self.measurement.is_empty() && listed == 0;
        let firmware = match (&self.firmware, image.firmware(Tee::SevSnp)) {
            (Some(chosen), _) => Some(chosen.clone()),
            _ if !has_none => None,
            (_, Some(own)) => image.read(image::file::FIRMWARE).map(|_| Some(own))?,
            _ => Some(firmware::usual(Tee::SevSnp)).filter(|path| path.exists()),
        };
        let Some(firmware) = &firmware else { return Ok(guest) };
        let build = Firmware::read(firmware)?;
        guest.firmware = Some(copy(&build.bytes, file::FIRMWARE)?);
        ensure!(
            build.checks_kernel(),
            "the firmware {} does not check the kernel that it boots, so a host could boot its \
             own; give OVMF's AmdSev build",
            firmware.display()
        );
        if let Some(bypass) = build.bypass() {
            let fault = format!(
                "the firmware {} {bypass}, so an SEV-SNP host could take the job's key; give \
                 --firmware an AmdSev build with no shim and no disk drivers",
                firmware.display()
            );
            ensure!(bypass == Bypass::Disk || is_trial, fault);
            warn(format_args!("warning: {fault}"));
        }
        for &vcpu_type in &self.vcpu_type {
            guest.measurements.push(hex::encode(snp_measurement(&SnpLaunch {
                firmware: &bundle.join(file::FIRMWARE),
                kernel: &bundle.join(file::KERNEL),
                initrd: &bundle.join(file::INITRAMFS),
                command_line: &guest.kernel_options.sev_snp,
                vcpus: cpus,
                vcpu_type,
                guest_features: SNP_FEATURES,
            })?));
        }
        Ok(guest)
    }
}
