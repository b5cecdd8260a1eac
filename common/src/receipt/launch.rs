//! What decides a confidential guest's launch measurement, beside the bytes of its image and
//! firmware. The launcher records it among a receipt's settings, and the verifier reads it back.

use serde::{Deserialize, Serialize};

/// The SEV features that KVM gives an SNP guest of which QEMU asks none: only "SNP is active".
pub const SNP_FEATURES: u64 = 0x1;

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
