//! The measurements of a sealed guest that boots our own firmware.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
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

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// What `teesched image build` wrote [default: this machine's image, else the package's]
    #[arg(long, value_name = "DIR")]
    image: Option<PathBuf>,
    /// The family, model and stepping of the nodes [default: Milan to Turin]
    #[arg(long, value_name = "F,M,S", value_parser = vcpu_type)]
    #[arg(default_values = VCPU_TYPES.split(' '), hide_default_value = true)]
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

/// What a sealed guest boots from an image.
pub struct BootFiles {
    pub kernel: Vec<u8>,
    pub initramfs: Vec<u8>,
}

impl BootFiles {
    pub fn read(image: &Image) -> Result<Self> {
        Ok(Self {
            kernel: image.read(file::KERNEL)?,
            initramfs: image.read(file::SEALED_INITRAMFS)?,
        })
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

    /// Our firmware as it boots this image alone, and its measurements: TDX's, then SEV-SNP's.
    pub fn firmware(
        &self,
        image: &Image,
        boot: &BootFiles,
        cpus: u32,
    ) -> Result<(OwnFirmware, Vec<String>)> {
        ensure!(
            image.manifest.sha256.contains_key(file::SEALED_FIRMWARE),
            "the guest image in {} has no firmware for sealed jobs; take the image of the \
             teesched-client package, or run `make` in teesched's source",
            image.folder.display()
        );
        let firmware = OwnFirmware::new(image.read(file::SEALED_FIRMWARE)?);
        let mut firmware = firmware.ok_or_else(|| image.fault(teesched_image::OTHER_VERSION))?;
        let options = image.manifest.kernel_options.sealed(Tables::Own);
        firmware.fill(&Table {
            cpus,
            kernel: &boot.kernel,
            initramfs: &boot.initramfs,
            options: &options.sev_snp,
            tdx_options: &options.tdx,
        });
        // The `sev` crate reads a firmware only from a file.
        let copy = tempfile::NamedTempFile::new()?;
        fs::write(&copy, firmware.bytes())?;
        let snp = self.vcpu_type.iter().map(|&vcpu_type| {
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
        let all = std::iter::once(Ok(tdx)).chain(snp.map(|digest| digest.map(hex::encode)));
        Ok((firmware, all.collect::<Result<_>>()?))
    }

    /// Prints lines for a broker's `measurements`.
    pub fn print(&self, counts: &[u32]) -> Result<()> {
        counts.iter().copied().try_for_each(check_cpus)?;
        let image = self.image()?;
        let boot = BootFiles::read(&image)?;
        for &cpus in counts {
            let snp = self.vcpu_type.iter().map(|VcpuType { family, model, stepping }| {
                format!("sev-snp vcpu-type={family},{model},{stepping}")
            });
            let names = std::iter::once("tdx".into()).chain(snp);
            for (measurement, name) in self.firmware(&image, &boot, cpus)?.1.iter().zip(names) {
                let registers = measurement.as_bytes().chunks(2 * REGISTER_BYTES);
                let registers: Vec<_> = registers.map(String::from_utf8_lossy).collect();
                println!("{} {name} cpus={cpus}", registers.join(","));
            }
        }
        Ok(())
    }
}
