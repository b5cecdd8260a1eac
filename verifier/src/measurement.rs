//! The launch measurement of an SEV-SNP guest that QEMU boots.
//!
//! The digest is defined by SNP_LAUNCH_UPDATE in AMD's firmware ABI (56860). The order of the pages
//! is that of `sev_snp_launch_finish` in QEMU's target/i386/sev.c. The `sev` crate lays the pages
//! out. Its own digest is not used, since it knows only QEMU's named CPU types, and not `-cpu host`.

use std::panic::catch_unwind;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use sev::launch::PageType;
use sev::measurement::ovmf::{OVMF, SectionType};
use sev::measurement::sev_hashes::SevHashes;
use sev::measurement::vcpu_types::{CpuType, cpu_sig};
use sev::measurement::vmsa::{GuestFeatures, VMMType, VMSA};
use sha2::{Digest, Sha384};
use teesched_common::files;
use teesched_common::receipt::launch::VcpuType;
use teesched_image::MAX_FILE_BYTES;
use teesched_image::firmware::{AMDSEV, Firmware};

pub type Measurement = [u8; 48];

const PAGE_BYTES: usize = 4096;
/// Each vCPU's registers are measured at this address, whichever page holds them.
const VMSA_ADDRESS: u64 = 0xffff_ffff_f000;
/// Where a vCPU's save area has RDX, which holds its type after a reset (APM volume 2, B-4).
const RDX_OFFSET: usize = 0x310;
/// KVM's largest configurable number.
const MAX_VCPUS: u32 = 4096;

/// All that the measurement depends on.
#[derive(Debug, Clone, Copy)]
pub struct SnpLaunch<'a> {
    pub firmware: &'a Path,
    /// `None` for our own firmware, which holds the digests of these itself.
    pub hashed: Option<Hashed<'a>>,
    pub vcpus: u32,
    pub vcpu_type: VcpuType,
    /// The SEV_FEATURES of each vCPU; usually [`teesched_common::receipt::launch::SNP_FEATURES`].
    pub guest_features: u64,
}

/// What QEMU hashes for the firmware, with `kernel-hashes=on`.
#[derive(Debug, Clone, Copy)]
pub struct Hashed<'a> {
    pub kernel: &'a Path,
    pub initrd: &'a Path,
    pub command_line: &'a str,
}

/// The measurement that the guest's attestation reports will carry. It vouches for a hashed kernel
/// only if [`Firmware::checks_kernel`].
pub fn snp_measurement(launch: &SnpLaunch) -> Result<Measurement> {
    let firmware = firmware(launch.firmware)?;
    ensure!(
        launch.hashed.is_none()
            || firmware.is_sev_hashes_table_supported()
                && firmware.has_metadata_section(SectionType::SnpKernelHashes),
        "the firmware {} does not measure the kernel; give {AMDSEV}",
        launch.firmware.display()
    );
    let hashes = launch.hashed.as_ref().map(kernel_hashes).transpose()?;
    let mut digest = Chain([0; 48]);
    digest.add_contents(PageType::Normal, firmware.gpa(), firmware.data());
    for section in firmware.metadata_items() {
        let (address, bytes) = (section.gpa.into(), section.size as usize);
        match (section.section_type, &hashes) {
            (SectionType::SnpSecrets, _) => digest.add_blank(PageType::Secrets, address, bytes),
            (SectionType::Cpuid, _) => digest.add_blank(PageType::Cpuid, address, bytes),
            (SectionType::SnpKernelHashes, Some(hashes)) => {
                let offset = firmware.sev_hashes_table_gpa()? as usize % PAGE_BYTES;
                digest.add_contents(PageType::Normal, address, &hashes.construct_page(offset)?);
            }
            _ => digest.add_blank(PageType::Zero, address, bytes),
        }
    }
    for registers in save_areas(launch, &firmware)? {
        digest.add_contents(PageType::Vmsa, VMSA_ADDRESS, &registers);
    }
    Ok(digest.0)
}

fn firmware(path: &Path) -> Result<OVMF> {
    let size = Firmware::read(path)?.bytes.len();
    // The crate follows the offsets in a firmware's tables unchecked.
    let parse = || catch_unwind(|| OVMF::new(path.into()).ok()).ok().flatten();
    let firmware = (size > 0 && size % PAGE_BYTES == 0).then(parse).flatten();
    firmware
        .filter(|firmware| firmware.sev_es_reset_eip().is_ok_and(|address| address != 0))
        .with_context(|| format!("{} is no firmware for SEV-SNP; give {AMDSEV}", path.display()))
}

fn kernel_hashes(launch: &Hashed) -> Result<SevHashes> {
    let line = launch.command_line;
    // QEMU hashes the line as it is, and the crate trims it.
    ensure!(
        line.trim() == line && !line.contains('\0'),
        "the kernel's command line {line:?} has a NUL, or white space at an end; remove that"
    );
    for path in [launch.kernel, launch.initrd] {
        files::read_bytes(path, MAX_FILE_BYTES)?;
    }
    SevHashes::new(launch.kernel.into(), Some(launch.initrd.into()), Some(line))
        .map_err(|error| anyhow!("cannot hash {}: {error}", launch.kernel.display()))
}

/// Each vCPU's registers at launch.
fn save_areas(launch: &SnpLaunch, firmware: &OVMF) -> Result<Vec<Vec<u8>>> {
    let SnpLaunch { vcpus, vcpu_type: VcpuType { family, model, stepping }, .. } = *launch;
    ensure!((1..=MAX_VCPUS).contains(&vcpus), "{vcpus} vCPUs is not from 1 to {MAX_VCPUS}");
    ensure!(stepping < 16, "the CPU stepping {stepping} is not from 0 to 15");
    let (start, features) = (firmware.sev_es_reset_eip()?, GuestFeatures(launch.guest_features));
    let areas = VMSA::new(start.into(), CpuType::Epyc, VMMType::QEMU, None, features);
    let signature = cpu_sig(family.into(), model.into(), stepping.into()) as u64;
    let mut pages = areas.pages(vcpus as usize)?;
    for page in &mut pages {
        page[RDX_OFFSET..][..8].copy_from_slice(&signature.to_le_bytes());
    }
    Ok(pages)
}

/// The digest so far. Each page replaces it with the hash of a PAGE_INFO that starts with it.
struct Chain(Measurement);

impl Chain {
    fn add_contents(&mut self, kind: PageType, address: u64, contents: &[u8]) {
        for (page, address) in contents.chunks(PAGE_BYTES).zip((address..).step_by(PAGE_BYTES)) {
            self.add(kind, address, &Sha384::digest(page).into());
        }
    }

    /// Of these pages only the place and the kind count.
    fn add_blank(&mut self, kind: PageType, address: u64, bytes: usize) {
        for address in (address..address + bytes as u64).step_by(PAGE_BYTES) {
            self.add(kind, address, &[0; 48]);
        }
    }

    fn add(&mut self, kind: PageType, address: u64, contents: &[u8; 48]) {
        const PAGE_INFO_BYTES: u8 = 0x70;
        // The zeros: not a migration image, and no permissions for VMPLs 1 to 3.
        let header = [PAGE_INFO_BYTES, 0, kind as u8, 0, 0, 0, 0, 0];
        let info = [&self.0[..], contents, &header, &address.to_le_bytes()].concat();
        self.0 = Sha384::digest(info).into();
    }
}
