//! Which TEEs a node can run, from its /proc, /sys and /dev.

use std::arch::x86_64::{__cpuid_count, CpuidResult};
use std::fs;
use std::path::{Path, PathBuf};

use teesched_common::site::Tee;

use super::numa;

/// AMD's memory encryption leaf (APM volume 3, E.4.17), and Intel's SGX leaf.
const SEV_LEAF: u32 = 0x8000_001f;
const SGX_LEAF: u32 = 0x12;
/// Only processors with SGX2 have an EPC this large.
const SGX2_EPC_MIB: u64 = 1024;

pub struct Hardware {
    root: PathBuf,
    cpuinfo: String,
}

impl Hardware {
    /// CPUID is consulted only if `root` is this machine's own.
    pub fn at(root: &Path) -> Self {
        let cpuinfo = fs::read_to_string(root.join("proc/cpuinfo")).unwrap_or_default();
        Self { root: root.into(), cpuinfo }
    }

    pub fn read(&self, path: &str) -> Option<String> {
        fs::read_to_string(self.root.join(path)).ok().map(|text| text.trim().into())
    }

    /// Every CPU's value of one /proc/cpuinfo field.
    pub fn cpu_field(&self, name: &str) -> impl Iterator<Item = &str> {
        let fields = self.cpuinfo.lines().filter_map(|line| line.split_once(':'));
        fields.filter(move |(key, _)| key.trim() == name).map(|(_, value)| value.trim())
    }

    pub fn has_flag(&self, flag: &str) -> bool {
        self.cpu_field("flags").next().is_some_and(|all| all.split(' ').any(|f| f == flag))
    }

    fn cpuid(&self, leaf: u32) -> Option<CpuidResult> {
        #[allow(unused_unsafe)] // These became safe in Rust 1.94.
        // SAFETY: every x86-64 processor has CPUID.
        let ask = |leaf| unsafe { __cpuid_count(leaf, 0) };
        (self.root == Path::new("/") && ask(leaf & 0x8000_0000).eax >= leaf).then(|| ask(leaf))
    }

    fn sev_leaf(&self) -> Option<CpuidResult> {
        self.cpuid(SEV_LEAF).filter(|leaf| leaf.eax & 0b10 != 0)
    }

    /// The page-table bit that marks a page as encrypted.
    pub fn c_bit(&self) -> Option<u32> {
        self.sev_leaf().map(|leaf| leaf.ebx & 0x3f)
    }

    pub fn epc_mib(&self) -> u64 {
        numa::nodes(&self.root).iter().map(|node| node.epc_mib).sum()
    }

    /// How many guests of this kind can run at once; `None` if the node does not say.
    pub fn key_slots(&self, tee: Tee) -> Option<u64> {
        let pool = tee.key_slot_pool()?;
        let capacity = ["", "unified/", "misc/"]
            .iter()
            .find_map(|mount| self.read(&format!("sys/fs/cgroup/{mount}misc.capacity")));
        if let Some(capacity) = capacity {
            // The kernel leaves out a pool that is empty.
            let count = |line: &str| line.strip_prefix(pool)?.strip_prefix(' ')?.parse().ok();
            return Some(capacity.lines().find_map(count).unwrap_or(0));
        }
        // Ids below EDX are for guests with encrypted state, and those up to ECX for the others.
        let leaf = self.sev_leaf().filter(|_| tee != Tee::Tdx)?;
        let encrypted_state = leaf.edx.saturating_sub(1).min(leaf.ecx);
        Some(if tee == Tee::Sev { leaf.ecx - encrypted_state } else { encrypted_state }.into())
    }

    /// Why this node cannot run the TEE, and what would help.
    pub fn obstacle(&self, tee: Tee) -> Option<String> {
        match tee {
            Tee::Sev => self.guest_obstacle(tee, "sev", "kvm_amd", "sev"),
            Tee::SevEs => self.guest_obstacle(tee, "sev_es", "kvm_amd", "sev_es"),
            Tee::SevSnp => self.guest_obstacle(tee, "sev_snp", "kvm_amd", "sev_snp"),
            Tee::Tdx => self.guest_obstacle(tee, "tdx_host_platform", "kvm_intel", "tdx"),
            Tee::Sgx1 | Tee::Sgx2 => self.enclave_obstacle(tee),
            Tee::Custom => Some("a custom TEE is no kind of confidential guest".into()),
        }
    }

    fn guest_obstacle(&self, tee: Tee, flag: &str, module: &str, switch: &str) -> Option<String> {
        let enabled = self.read(&format!("sys/module/{module}/parameters/{switch}"));
        let devices: &[&str] = if tee == Tee::Tdx { &["dev/kvm"] } else { &["dev/kvm", "dev/sev"] };
        // KVM's word is enough: older kernels show no flag for some modes that they run.
        if !matches!(enabled.as_deref(), Some("Y" | "1")) {
            return Some(if self.has_flag(flag) {
                format!(
                    "KVM has not enabled it (it needs Linux {} or later, {}with {module}.{switch}=1)",
                    oldest_linux(tee),
                    if tee == Tee::Tdx { "built with CONFIG_INTEL_TDX_HOST, " } else { "" }
                )
            } else {
                format!("the CPU lacks the {flag} flag, or the BIOS has it turned off")
            });
        }
        if let Some(device) = devices.iter().find(|device| !self.root.join(device).exists()) {
            return Some(format!("/{device} is missing (check that its driver is loaded)"));
        }
        (self.key_slots(tee) == Some(0))
            .then(|| "it has no key slots for it (change their split in the BIOS)".into())
    }

    fn enclave_obstacle(&self, tee: Tee) -> Option<String> {
        let sgx2 = self.cpuid(SGX_LEAF).map_or(self.epc_mib() >= SGX2_EPC_MIB, |l| l.eax & 2 != 0);
        let obstacle = if !self.has_flag("sgx") {
            "the CPU lacks the sgx flag, or the BIOS has it turned off"
        } else if !self.root.join("dev/sgx_enclave").exists() {
            "/dev/sgx_enclave is missing (it needs Linux 5.11 and flexible launch control)"
        } else if tee == Tee::Sgx2 && !sgx2 {
            "the CPU has SGX1 only"
        } else {
            return None;
        };
        Some(obstacle.into())
    }
}

fn oldest_linux(tee: Tee) -> &'static str {
    match tee {
        Tee::SevEs => "5.11",
        Tee::SevSnp => "6.11",
        Tee::Tdx => "6.16",
        _ => "4.16",
    }
}
