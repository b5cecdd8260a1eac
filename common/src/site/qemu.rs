//! `[platform.NAME.qemu]`: settings of the `qemu` launcher.

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The keys are documented in docs/guests.md.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct QemuSettings {
    /// The directory that `teesched image build` wrote.
    pub image: Option<PathBuf>,
    pub binary: Option<PathBuf>,
    pub firmware: Option<PathBuf>,
    pub cpu_model: Option<String>,
    /// The Unix socket of Intel's quote generation service.
    pub quote_socket: Option<PathBuf>,
    pub private_tmp: bool,
    pub boot_timeout_s: Option<u32>,
    pub file_sharing: FileSharing,
    /// Makes an emulated guest copy its I/O, as a confidential one must.
    pub bounce_buffers: bool,
    pub ports: Option<Ports>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum FileSharing {
    #[default]
    Virtiofs,
    #[serde(rename = "9p")]
    NineP,
}

/// The ports that `--tee-port` may name, and where the node listens on them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Ports {
    pub first: u16,
    pub last: u16,
    #[serde(default = "loopback")]
    pub address: IpAddr,
}

fn loopback() -> IpAddr {
    Ipv4Addr::LOCALHOST.into()
}

impl QemuSettings {
    /// The part of a launcher's memory that is left for the guest, in MiB. Linux needs the floor.
    pub fn guest_mib(total_mib: u64) -> u64 {
        // Page tables grow with the guest. Memory comes in huge pages of 2 MiB.
        total_mib.saturating_sub(QEMU_MIB + total_mib / 200).max(224) & !1
    }

    /// What Linux takes from a confidential guest for bounce buffers (arch/x86/mm/mem_encrypt.c).
    pub fn bounce_mib(guest_mib: u64) -> u64 {
        (guest_mib * 6 / 100).clamp(64, 1024)
    }
}

/// QEMU's own code, heap and translation cache.
const QEMU_MIB: u64 = 160;
/// The guest's kernel and init, and a little page cache.
const KERNEL_MIB: u64 = 224;

/// Memory beyond the job's own for QEMU, the guest's kernel and its bounce buffers, in MiB.
pub(super) fn overhead_mib(job_mib: u64) -> u64 {
    // The bounce buffers are a part of the larger guest. Linux takes 1.6% to describe its pages.
    let bounce_buffers = (job_mib.saturating_mul(7) / 100).clamp(64, 1024);
    QEMU_MIB + KERNEL_MIB + bounce_buffers + job_mib / 40
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_keeps_its_memory_after_every_overhead() {
        for job in [1, 50, 900, 4096, 16_000, 17_000, 65_536, 2 << 20] {
            let guest = QemuSettings::guest_mib(job + overhead_mib(job));
            let bounce_buffers = QemuSettings::bounce_mib(guest);
            assert!(guest - bounce_buffers - guest / 64 >= job + 150, "{job} MiB in {guest}");
        }
    }
}
