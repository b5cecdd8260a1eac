//! What a build of OVMF can do, told from its bytes. The identifiers are from edk2's OvmfPkg.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};

use teesched_common::site::Tee;
use teesched_common::{Result, files};
use uuid::{Uuid, uuid};

const MAX_BYTES: u64 = 16 << 20;
const MAX_UNPACKED_BYTES: usize = 64 << 20;
/// The table that tells QEMU about the firmware is in its last page.
const FOOTER_BYTES: usize = 4096;
const TDX_METADATA: Uuid = uuid!("e47a6535-984a-4798-865e-4685a7bf8ec2");
/// Marks the section that holds most of the firmware. Four more bytes of header follow it.
const LZMA_SECTION: Uuid = uuid!("ee4e5898-3914-4259-9d6e-dc7bd79403cf");
/// The name under which BlobVerifierLibSevHashes looks up the kernel's hash.
const KERNEL_HASH: Uuid = uuid!("4de79437-abd2-427f-b835-d5b172d2045b");
const FAT_DRIVER: Uuid = uuid!("961578fe-b6b7-44c3-af35-6bc705cd2b1f");

pub const AMDSEV: &str = "OVMF's AmdSev build, which Debian calls OVMF.amdsev.fd";

/// Where Debian, then Fedora and its relatives, keep firmware for confidential guests.
const FOLDERS: [&str; 2] = ["/usr/share/ovmf", "/usr/share/edk2/ovmf"];

/// This machine's firmware for a TEE, or where it would be. Debian's only build for TDX has Secure
/// Boot on, and refuses the image. Its ordinary one serves.
pub fn usual(tee: Tee) -> PathBuf {
    let names: &[&str] =
        if tee == Tee::Tdx { &["OVMF.inteltdx.fd", "OVMF.fd"] } else { &["OVMF.amdsev.fd"] };
    let mut paths = names.iter().flat_map(|name| FOLDERS.map(|f| Path::new(f).join(name)));
    let last_resort = || Path::new(FOLDERS[0]).join(names[names.len() - 1]);
    paths.find(|path| path.exists()).unwrap_or_else(last_resort)
}

pub struct Firmware {
    pub bytes: Vec<u8>,
    unpacked: OnceCell<Vec<u8>>,
}

impl Firmware {
    pub fn read(path: &Path) -> Result<Self> {
        Ok(Self { bytes: files::read_bytes(path, MAX_BYTES)?, unpacked: OnceCell::new() })
    }

    /// The TEEs that it is made for. An AmdSev build has TDX's table too, but not its drivers.
    pub fn serves(&self) -> Vec<Tee> {
        if self.checks_kernel() {
            vec![Tee::Sev, Tee::SevEs, Tee::SevSnp]
        } else {
            Vec::from_iter(self.runs_tdx().then_some(Tee::Tdx))
        }
    }

    pub fn runs_tdx(&self) -> bool {
        self.tdx_metadata().is_some()
    }

    /// The file from TDX's descriptor on. An entry of the footer says how far from the end that is.
    pub fn tdx_metadata(&self) -> Option<&[u8]> {
        let footer = &self.bytes[self.bytes.len().saturating_sub(FOOTER_BYTES)..];
        // The entry's data and its own length come before its name.
        let entry = &footer[find(footer, TDX_METADATA)?.checked_sub(6)?..];
        let from_end = u32::from_le_bytes(*entry.first_chunk()?) as usize;
        self.bytes.get(self.bytes.len().checked_sub(from_end)?..)
    }

    /// Whether it has the code that compares a kernel with the hash in an SEV measurement. Ordinary
    /// builds have room for that hash too, and then boot any kernel under the same measurement.
    pub fn checks_kernel(&self) -> bool {
        self.holds(&KERNEL_HASH.to_bytes_le())
    }

    /// How a host could get past that check, and run its own code under the same measurement.
    pub fn bypass(&self) -> Option<Bypass> {
        let shim: Vec<u8> = "shim\0".encode_utf16().flat_map(u16::to_le_bytes).collect();
        if self.holds(&shim) {
            Some(Bypass::Shim)
        } else {
            self.holds(&FAT_DRIVER.to_bytes_le()).then_some(Bypass::Disk)
        }
    }

    fn holds(&self, needle: &[u8]) -> bool {
        let unpacked = self.unpacked.get_or_init(|| {
            let packed = find(&self.bytes, LZMA_SECTION).and_then(|at| self.bytes.get(at + 20..));
            let mut unpacked = vec![0; MAX_UNPACKED_BYTES];
            if let Some(mut packed) = packed {
                // Other sections follow the stream, which the decoder may count as an error.
                let _ = lzma_rs::lzma_decompress(&mut packed, &mut unpacked.as_mut_slice());
            }
            unpacked
        });
        [&self.bytes, unpacked].iter().any(|bytes| memchr::memmem::find(bytes, needle).is_some())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
pub enum Bypass {
    /// From edk2 202502, GenericQemuLoadImageLib prefers a file called shim, which has no hash.
    #[strum(to_string = "starts any shim that the host offers, unchecked, before the kernel")]
    Shim,
    /// If the kernel cannot be fetched, the boot manager looks for EFI/BOOT/BOOTX64.EFI.
    #[strum(to_string = "can boot from a disk, which a host may be able to force")]
    Disk,
}

fn find(bytes: &[u8], name: Uuid) -> Option<usize> {
    memchr::memmem::find(bytes, &name.to_bytes_le())
}
