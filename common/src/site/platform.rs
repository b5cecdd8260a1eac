//! `[platform.NAME]`: one way of running a protected job, on one set of nodes.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{GramineSettings, HugePages, Owner, Ports, Property, QemuSettings, Tee, qemu};

const SEV_DEVICE: &str = "/dev/sev";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Launcher {
    Qemu,
    Gramine,
    Command,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum NumaPolicy {
    #[default]
    Interleave,
    /// The kernel's own placement.
    Default,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Network {
    #[default]
    None,
    User,
}

/// The keys are documented in docs/configuration.md.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Platform {
    /// The table's own name; filled in on loading.
    pub name: String,
    pub tee: Tee,
    pub launcher: Option<Launcher>,
    pub command: Vec<String>,
    pub provides: Vec<Property>,
    pub emulated: bool,

    pub partition: Option<String>,
    pub constraint: Option<String>,
    pub key_slot_gres: Option<String>,
    pub epc_gres: Option<String>,

    pub runtime: Option<String>,
    pub can_fork: Option<bool>,
    pub epc_mib: Option<u64>,
    pub edmm: bool,
    pub idle_poll: Option<bool>,
    pub numa_nodes: Option<u32>,
    pub numa_policy: NumaPolicy,
    pub cores_per_socket: Option<u32>,
    pub llc_mib: Option<f64>,
    pub cpu: Option<String>,

    pub max_time_min: Option<u32>,
    pub max_mem_mib: Option<u64>,
    pub max_cpus: Option<u32>,
    pub max_mem_per_cpu_mib: Option<u64>,
    pub default_time_min: Option<u32>,
    pub default_mem_mib: Option<u64>,
    pub default_mem_per_cpu_mib: Option<u64>,
    pub mem_overhead_mib: Option<u64>,
    pub allow_users: Vec<String>,
    pub allow_groups: Vec<String>,
    pub allow_accounts: Vec<String>,

    pub shared_paths: Vec<PathBuf>,
    pub network: Network,
    pub qemu: QemuSettings,
    pub gramine: GramineSettings,
}

impl Platform {
    /// A typical machine of this kind, named after it. Most published guests did not poll.
    pub fn reference(tee: Tee) -> Self {
        Self { name: tee.name().into(), tee, idle_poll: Some(false), ..Self::default() }
    }

    pub fn launcher(&self) -> Launcher {
        self.launcher.unwrap_or(match self.tee {
            Tee::Custom => Launcher::Command,
            Tee::Sgx1 | Tee::Sgx2 => Launcher::Gramine,
            _ => Launcher::Qemu,
        })
    }

    pub fn partition(&self) -> &str {
        self.partition.as_deref().unwrap_or(&self.name)
    }

    /// The runtime, as the measurements name it.
    pub fn runtime(&self) -> &str {
        let usual = if self.tee.is_enclave() {
            "gramine"
        } else if self.tee.is_vm() {
            "linux-vm"
        } else {
            "custom"
        };
        self.runtime.as_deref().unwrap_or(usual)
    }

    pub fn default_mem_mib(&self) -> u64 {
        self.default_mem_mib.unwrap_or(1024)
    }

    /// Occlum has no fork.
    pub fn can_fork(&self) -> bool {
        self.can_fork.unwrap_or(self.runtime() != "occlum")
    }

    /// The usable EPC of one node.
    pub fn epc_mib(&self) -> Option<u64> {
        self.epc_mib.or(self.tee.usual_epc_mib())
    }

    pub fn provides(&self, property: &Property) -> bool {
        if *property == Property::SealedJobs {
            return self.launcher() == Launcher::Qemu && matches!(self.tee, Tee::SevSnp | Tee::Tdx);
        }
        let is_off = *property == Property::Attestation && !self.fetches_reports();
        (self.tee.properties().contains(property) && !is_off) || self.provides.contains(property)
    }

    /// Whether the launcher asks the hardware for a report. An emulated platform plays the part.
    fn fetches_reports(&self) -> bool {
        match self.launcher() {
            Launcher::Qemu => true,
            Launcher::Gramine => self.gramine.attestation,
            Launcher::Command => self.emulated,
        }
    }

    /// A platform without access lists is open to all.
    pub fn admits(&self, owner: &Owner) -> bool {
        let lists = [&self.allow_users, &self.allow_groups, &self.allow_accounts];
        lists.iter().all(|list| list.is_empty()) || owner.is_in(lists[0], lists[1], lists[2])
    }

    /// The memory that one launcher needs beside a job of `job_mib`. Enclaves are sized apart.
    pub fn overhead_mib(&self, job_mib: u64) -> u64 {
        self.mem_overhead_mib.unwrap_or(if self.tee.is_vm() {
            qemu::overhead_mib(job_mib)
        } else {
            0
        })
    }

    /// Whether its jobs run in teesched's own guests, on TEE hardware.
    fn has_real_guests(&self) -> bool {
        self.launcher() == Launcher::Qemu && !self.emulated
    }

    /// Whether a guest's idle vCPUs spin before they halt.
    pub fn idle_poll(&self) -> bool {
        self.idle_poll.unwrap_or(self.has_real_guests())
    }

    pub fn pin_vcpus(&self) -> bool {
        self.qemu.pin_vcpus.unwrap_or(self.has_real_guests())
    }

    /// Linux gives the private memory of SNP and TDX small pages only.
    pub fn allows_huge_pages(&self) -> bool {
        self.emulated || !matches!(self.tee, Tee::SevSnp | Tee::Tdx)
    }

    pub fn huge_pages(&self) -> HugePages {
        let usual = if self.allows_huge_pages() { HugePages::Transparent } else { HugePages::Off };
        self.qemu.huge_pages.unwrap_or(usual)
    }

    /// How long the node takes to free a guest of this size, after its job has ended.
    pub fn teardown_s(&self, mib: u64) -> f64 {
        let gib = mib as f64 / 1024.0;
        match self.qemu.teardown_s_per_gib {
            Some(rate) => rate * gib,
            None if self.tee == Tee::Tdx && self.has_real_guests() => qemu::tdx_teardown_s(gib),
            None => 0.0,
        }
    }

    /// Whether a job can have several of its nodes. An emulated `command` plays a guest's part.
    pub fn links_nodes(&self) -> bool {
        self.launcher() == Launcher::Qemu || (self.emulated && self.tee.is_vm())
    }

    /// The ports that a job may ask for. Only a guest has any of its own.
    pub fn ports(&self) -> Option<Ports> {
        self.qemu.ports.filter(|_| self.launcher() == Launcher::Qemu)
    }

    /// The device files that the privileged hook opens for the launcher. Gramine opens
    /// /dev/sgx_enclave by name in every process, so it cannot be handed a descriptor.
    pub fn devices(&self) -> Vec<PathBuf> {
        match self.tee {
            _ if !self.has_real_guests() => Vec::new(),
            Tee::Sev | Tee::SevEs | Tee::SevSnp => vec!["/dev/kvm".into(), SEV_DEVICE.into()],
            _ => vec!["/dev/kvm".into()],
        }
    }

    /// The name as messages give it: an emulated platform always says so.
    pub fn label(&self) -> String {
        label(&self.name, self.emulated)
    }
}

/// Whether one of [`Platform::devices`] is opened for writing. A launch needs only to read /dev/sev,
/// and whoever can write to it can reset the security processor and replace its keys.
pub fn is_written(device: &Path) -> bool {
    device != Path::new(SEV_DEVICE)
}

pub fn label(name: &str, emulated: bool) -> String {
    if emulated { format!("{name} (emulated: no protection)") } else { name.into() }
}
