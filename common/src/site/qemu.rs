//! `[platform.NAME.qemu]`: settings of the `qemu` launcher.

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::QuoteSocket;

/// The keys are documented in docs/guests.md.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct QemuSettings {
    /// The directory that `teesched image build` wrote.
    pub image: Option<PathBuf>,
    pub binary: Option<PathBuf>,
    pub firmware: Option<PathBuf>,
    pub cpu_model: Option<String>,
    pub quote_socket: Option<QuoteSocket>,
    pub private_tmp: bool,
    pub boot_timeout_s: Option<u32>,
    pub teardown_s_per_gib: Option<f64>,
    pub pin_vcpus: Option<bool>,
    pub huge_pages: Option<HugePages>,
    /// Only "virtiofs" is accepted. Stored site files and verdicts have the key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file_sharing: Option<String>,
    /// Makes an emulated guest copy its I/O, as a confidential one must.
    pub bounce_buffers: bool,
    pub ports: Option<Ports>,
    /// Skipped, so that a launcher from before this key can still read an order without it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub link_ports: Option<PortRange>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum HugePages {
    /// Those that the node's kernel finds as it goes.
    Transparent,
    /// Those that the node has set aside.
    Pool,
    Off,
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

/// The ports on which a job's nodes listen for each other.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PortRange {
    pub first: u16,
    pub last: u16,
}

fn loopback() -> IpAddr {
    Ipv4Addr::LOCALHOST.into()
}

impl QemuSettings {
    /// The part of a launcher's memory that is left for the guest, in MiB. Linux needs the floor.
    pub fn guest_mib(total_mib: u64) -> u64 {
        // The node charges the job for several tables with a word for each 4 KiB of the guest, which
        // come to 0.85% under TDX. Memory comes in huge pages of 2 MiB.
        total_mib.saturating_sub(QEMU_MIB + total_mib / 80).max(224) & !1
    }

    /// The hardware prepares each page, at up to 1.3 s for each GiB in the shipped model.
    pub fn boot_timeout_s(&self, guest_mib: u64) -> u32 {
        self.boot_timeout_s.unwrap_or((600 + guest_mib / 256) as u32)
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
    QEMU_MIB + KERNEL_MIB + bounce_buffers + job_mib / 30
}

/// How long Linux takes to reclaim a TDX guest's pages. The curve is on or above the times in Intel's
/// patch series "Decrease TDX VM shutdown time": 72 s for 18 GB, 517 s for 107 and 5,539 s for 400.
pub(super) fn tdx_teardown_s(gib: f64) -> f64 {
    gib * (4.0 + gib / 34.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reserve_and_the_timeout_grow_with_the_guest() {
        let guest = QemuSettings::guest_mib(1 << 20);
        assert!((1 << 20) - guest > QEMU_MIB + guest / 100);
        assert!(QemuSettings::default().boot_timeout_s(guest) > 3 * 1024);
    }

    #[test]
    fn a_job_keeps_its_memory_after_every_overhead() {
        for job in [1, 50, 900, 4096, 16_000, 17_000, 65_536, 2 << 20] {
            let guest = QemuSettings::guest_mib(job + overhead_mib(job));
            let bounce_buffers = QemuSettings::bounce_mib(guest);
            assert!(guest - bounce_buffers - guest / 64 >= job + 150, "{job} MiB in {guest}");
        }
    }
}
