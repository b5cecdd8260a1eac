//! What decides a confidential guest's launch measurement, beside the bytes of its image and
//! firmware. The launcher records it among a receipt's settings, and the verifier reads it back.

use serde::{Deserialize, Serialize};

/// The files of a guest image that are measured.
pub const KERNEL: &str = "vmlinuz";
pub const INITRAMFS: &str = "initramfs.cpio";

/// A panic ends QEMU. The rest skips probing for hardware that the guest never has.
const KERNEL_OPTIONS: &str = "console=ttyS0 quiet loglevel=3 panic=-1 no_timer_check \
    8250.nr_uarts=1 i8042.nopnp i8042.nokbd i8042.noaux pci=lastbus=0";
/// An idle vCPU spins for a moment before it halts, since waking it is dear in a TEE.
const IDLE_POLL_OPTION: &str = "cpuidle_haltpoll.force=1";

/// The SEV features that KVM gives an SNP guest of which QEMU asks none: only "SNP is active".
pub const SNP_FEATURES: u64 = 0x1;

/// The command line of a guest's kernel.
pub fn kernel_options(idle_poll: bool) -> String {
    if idle_poll { format!("{KERNEL_OPTIONS} {IDLE_POLL_OPTION}") } else { KERNEL_OPTIONS.into() }
}

/// A vCPU's type, numbered as in /proc/cpuinfo.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct VcpuType {
    pub family: u8,
    pub model: u8,
    pub stepping: u8,
}

/// The keys of a receipt's settings that an SEV-SNP measurement is computed from.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SnpSettings {
    pub kernel_options: String,
    pub cpus: u32,
    pub vcpu_type: VcpuType,
    pub guest_features: u64,
}
