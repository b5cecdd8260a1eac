//! What a sealed guest boots, and its measurements under our own firmware.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use teesched_bundle::broker::Guest;
use teesched_bundle::bytes::{Digest, digest};
use teesched_bundle::manifest::{self as bundle, CommandLines, Manifest};
use teesched_common::receipt::launch::{SNP_FEATURES, VcpuType};
use teesched_image::Image;
use teesched_image::firmware::Firmware;
use teesched_image::manifest::file;
use teesched_image::options::Tables;
use teesched_image::table::{MAX_CPUS, OwnFirmware, Table};
use teesched_verify::hexadecimal::REGISTER_BYTES;
use teesched_verify::measurement::{SnpLaunch, snp_measurement};
use teesched_verify::mrtd::mrtd;

/// The measurement covers the vCPU's family, model and stepping, and the job may get any node.
/// These are Milan, Genoa, Bergamo and Turin, and QEMU's EPYC-v4, EPYC-Genoa and EPYC-Turin.
const VCPU_TYPES: &str = "25,1,1 25,1,2 25,17,1 25,17,2 25,160,1 25,160,2 26,2,1 26,17,0 \
    23,1,2 25,17,0 26,0,0";

#[derive(Clone, Default, clap::Args)]
#[group(skip)]
pub struct Options {
    /// What `teesched image build` wrote [default: this machine's image, else the package's]
    #[arg(long, value_name = "DIR")]
    image: Option<PathBuf>,
    /// The family, model and stepping of the nodes [default: Milan to Turin]
    #[arg(long, value_name = "F,M,S", value_parser = vcpu_type)]
    vcpu_type: Vec<VcpuType>,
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

pub fn check_cpus(cpus: u32) -> Result<()> {
    ensure!(
        (1..=MAX_CPUS).contains(&cpus),
        "a sealed job cannot have {cpus} CPUs; ask for 1 to {MAX_CPUS}"
    );
    Ok(())
}

pub struct Boot {
    pub kernel: Vec<u8>,
    pub initramfs: Vec<u8>,
    pub options: CommandLines,
    /// `None` if there is none, or if it is not our own.
    pub firmware: Option<OwnFirmware>,
}

impl Boot {
    pub fn of_image(image: &Image) -> Result<Self> {
        let has_own = image.manifest.sha256.contains_key(file::SEALED_FIRMWARE);
        let firmware = has_own.then(|| {
            let firmware = OwnFirmware::new(image.read(file::SEALED_FIRMWARE)?);
            firmware.ok_or_else(|| image.fault(teesched_image::OTHER_VERSION))
        });
        Ok(Self {
            kernel: image.read(file::KERNEL)?,
            initramfs: image.read(file::SEALED_INITRAMFS)?,
            options: image.manifest.kernel_options.sealed(Tables::Own),
            firmware: firmware.transpose()?,
        })
    }

    /// The same, from an image that can boot on hardware.
    pub fn with_firmware(image: &Image) -> Result<Self> {
        Some(Self::of_image(image)?).filter(|boot| boot.firmware.is_some()).with_context(|| {
            format!(
                "the guest image in {} has no firmware for sealed jobs; take the image of the \
                 teesched-client package, or run `make` in teesched's source",
                image.folder.display()
            )
        })
    }

    pub fn of_bundle(folder: &Path, manifest: &Manifest) -> Result<Self> {
        let read = |name, expected| teesched_image::read_copy(&folder.join(name), expected);
        let firmware = manifest.firmware.map(|own| read(bundle::file::FIRMWARE, own));
        Ok(Self {
            kernel: read(bundle::file::KERNEL, manifest.kernel)?,
            initramfs: read(bundle::file::INITRAMFS, manifest.initramfs)?,
            options: manifest.kernel_options.clone().context("the job has no kernel options")?,
            firmware: firmware.transpose()?.and_then(OwnFirmware::new),
        })
    }

    /// Makes the firmware boot these files alone, on so many CPUs.
    fn fill(&mut self, cpus: u32) -> Option<&[u8]> {
        let (Self { kernel, initramfs, options, .. }, firmware) = (&*self, &self.firmware);
        let mut filled = firmware.clone()?;
        let (options, tdx_options) = (&options.sev_snp, &options.tdx);
        filled.fill(&Table { cpus, kernel, initramfs, options, tdx_options });
        Some(self.firmware.insert(filled).bytes())
    }

    /// The same for every bundle of one image, and for no other guest.
    pub fn identity(&mut self) -> Digest {
        let firmware = digest(self.fill(1).unwrap_or_default());
        digest(&[firmware.0, digest(&self.kernel).0, digest(&self.initramfs).0].concat())
    }

    /// TDX's, then SEV-SNP's. It leaves the firmware as the guest must have it.
    pub fn measurements(&mut self, cpus: u32, vcpu_types: &[VcpuType]) -> Result<Vec<String>> {
        check_cpus(cpus)?;
        let Some(firmware) = self.fill(cpus) else { return Ok(Vec::new()) };
        // The `sev` crate reads a firmware only from a file.
        let copy = tempfile::NamedTempFile::new()?;
        fs::write(&copy, firmware)?;
        let snp = vcpu_types.iter().map(|&vcpu_type| {
            snp_measurement(&SnpLaunch {
                firmware: copy.path(),
                hashed: None,
                vcpus: cpus,
                vcpu_type,
                guest_features: SNP_FEATURES,
            })
        });
        // The firmware extends no RTMR.
        let tdx = mrtd(&Firmware::read(copy.path())?)?;
        let tdx = hex::encode(tdx) + &hex::encode([0; 3 * REGISTER_BYTES]);
        std::iter::once(Ok(tdx)).chain(snp.map(|digest| digest.map(hex::encode))).collect()
    }
}

impl Options {
    pub fn image(&self) -> Result<Image> {
        let folder = teesched_image::folder(self.image.as_deref());
        ensure!(
            folder.join(file::SEALED_INITRAMFS).exists(),
            "{} has no sealed guest; run `teesched image build -o DIR`, and give --image DIR",
            folder.display()
        );
        Ok(Image::open(&folder)?)
    }

    pub fn vcpu_types(&self) -> Vec<VcpuType> {
        let usual = || VCPU_TYPES.split(' ').filter_map(|text| vcpu_type(text).ok()).collect();
        if self.vcpu_type.is_empty() { usual() } else { self.vcpu_type.clone() }
    }

    pub fn identity(&self) -> Result<Digest> {
        Ok(Boot::of_image(&self.image()?)?.identity())
    }

    /// Only what was given, so that a data set outlives the image of its day.
    pub fn wishes(&self) -> Result<Guest> {
        let image = self.image.as_ref().map(|_| self.identity()).transpose()?;
        Ok(Guest { image, vcpu_types: self.vcpu_type.clone() })
    }

    /// Prints lines for a broker's `measurements`.
    pub fn print(&self, counts: &[u32]) -> Result<()> {
        counts.iter().copied().try_for_each(check_cpus)?;
        let (mut boot, types) = (Boot::with_firmware(&self.image()?)?, self.vcpu_types());
        for &cpus in counts {
            let snp = types.iter().map(|VcpuType { family, model, stepping }| {
                format!("sev-snp vcpu-type={family},{model},{stepping}")
            });
            let names = std::iter::once("tdx".into()).chain(snp);
            for (measurement, name) in boot.measurements(cpus, &types)?.iter().zip(names) {
                let registers = measurement.as_bytes().chunks(2 * REGISTER_BYTES);
                let registers: Vec<_> = registers.map(String::from_utf8_lossy).collect();
                println!("{} {name} cpus={cpus}", registers.join(","));
            }
        }
        Ok(())
    }
}
