//! Every command line of a guest's kernel. The hardware measures it, so an image, a bundle and a
//! receipt each carry their own, and a change here reaches only images that are built afterwards.

use serde::{Deserialize, Serialize};
use teesched_bundle::bytes::Digest;
use teesched_bundle::manifest::{self as bundle, CommandLines};

/// A panic ends QEMU. The rest skips probing for hardware that the guest never has.
const ORDINARY: &str = "console=ttyS0 quiet loglevel=3 panic=-1 no_timer_check \
    8250.nr_uarts=1 i8042.nopnp i8042.nokbd i8042.noaux pci=lastbus=0";

/// Nothing that the kernel prints or dumps reaches the host: there is no console, serial port or
/// store for crash logs. No key gives it an order, and a fault stops it.
const SILENT: &str = "console=null loglevel=0 8250.nr_uarts=0 pstore.backend=none erst_disable \
    efi=noruntime i8042.nopnp i8042.nokbd i8042.noaux sysctl.kernel.sysrq=0 oops=panic panic=-1";
/// Randomness comes from the CPU. The host's clock, machine checks and 32-bit system calls, which
/// it can inject, are not used (Documentation/admin-guide/kernel-parameters.txt in Linux). Nor is
/// its word on which hypervisor it is: as Hyper-V it could choose which pages count as shared.
/// Linux then does not pick by itself the one way of addressing CPUs that needs no IOMMU.
/// New pages are cleared, since the host sees what a page held before a disk is read into it.
const WARY: &str = "random.trust_cpu=on random.trust_bootloader=off no-kvmclock tsc=reliable \
    no_timer_check mce=off ia32_emulation=off nopv x2apic_phys init_on_alloc=1";
/// Any firmware but ours hands on the host's ACPI code (AML), which could read the guest's memory.
/// Only `acpi_init` loads it. Without that, Linux scans for PCI devices itself if `lastbus` is above 0.
/// It must not restart by writing to an address from those tables either.
const NO_AML: &str = "initcall_blacklist=acpi_init pci=noearly,nommconf,lastbus=1 reboot=triple";
const KIND: &str = "teesched.guest=";

/// An emulated guest protects nothing, so it need not pay for hardening and self-tests.
/// The blacklist holds the slowest steps of a profiled boot that no job needs.
///
/// It must clear each new page, though. QEMU does not see the file server fill a page, and would go
/// on running its translation of the code that was there before.
const EMULATED: &str = "mitigations=off init_on_alloc=1 rodata=off noreplace-smp \
    cryptomgr.notests tsc=reliable initcall_blacklist=jent_mod_init,bpf_tcp_ca_kfunc_init,\
    bpf_dummy_struct_ops_init,trace_eval_init,tracer_init_tracefs,load_system_certificate_list,\
    param_sysfs_builtin_init,slab_sysfs_init,init_encrypted,crypto_kdf108_init,\
    ftrace_check_for_weak_functions,blake2s_mod_init";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct KernelOptions {
    ordinary: String,
    /// An idle vCPU spins for a moment before it halts, since waking it is dear in a TEE.
    idle_poll: String,
    sealed: String,
    /// For a sealed guest that can do without ACPI's data tables.
    no_tables: String,
}

impl KernelOptions {
    pub fn current() -> Self {
        Self {
            ordinary: ORDINARY.into(),
            idle_poll: "cpuidle_haltpoll.force=1".into(),
            sealed: format!("{SILENT} {WARY} {NO_AML}"),
            no_tables: "acpi=off".into(),
        }
    }

    /// Those of images and bundles of format 1, which name none. The file must never change.
    #[expect(clippy::missing_panics_doc, reason = "the text is fixed, and tested")]
    pub fn of_format_1() -> Self {
        serde_json::from_str(include_str!("options-1.json")).expect("it is valid")
    }

    pub fn ordinary(&self, polls: bool) -> String {
        let Self { ordinary, idle_poll, .. } = self;
        if polls { format!("{ordinary} {idle_poll}") } else { ordinary.clone() }
    }

    /// What a bundle carries.
    pub fn sealed(&self, tables: Tables) -> CommandLines {
        // Linux needs ACPI's data tables to find a second CPU. TDX measures them; SEV-SNP does not.
        let Self { sealed, no_tables, .. } = self;
        let unmeasured = match tables {
            Tables::Hosts { cpus: 1 } => &format!("{sealed} {no_tables}"),
            _ => sealed,
        };
        CommandLines {
            sev_snp: format!("{unmeasured} {KIND}sev-snp"),
            tdx: format!("{sealed} {KIND}tdx"),
            emulated: format!("{unmeasured} {KIND}emulated:"),
        }
    }
}

/// Whose ACPI tables a sealed guest finds.
#[derive(Clone, Copy)]
pub enum Tables {
    /// Those that our own firmware writes.
    Own,
    Hosts {
        cpus: u32,
    },
}

/// What an emulated guest gets after its own options. Nothing measures them.
pub fn for_emulation(tsc_khz: u64, bounce_mib: Option<u64>) -> String {
    // It reads the node's counter. Left to time that on a busy node, Linux can get a clock that
    // runs many times too fast.
    let options = format!("{EMULATED} tsc_early_khz={tsc_khz}");
    match bounce_mib.map(|mib| mib * 512) {
        Some(slabs_of_2_kib) => format!("{options} swiotlb={slabs_of_2_kib},force"),
        None => options,
    }
}

/// What a sealed guest runs on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Snp,
    Tdx,
    /// There is no hardware to hold the launch data, so the command line does.
    Emulated(Digest),
}

impl Kind {
    pub fn kernel_options(self, bundle: &bundle::Manifest) -> String {
        let of_format_1 =
            || KernelOptions::of_format_1().sealed(Tables::Hosts { cpus: bundle.cpus });
        let lines = bundle.kernel_options.clone().unwrap_or_else(of_format_1);
        match self {
            Self::Snp => lines.sev_snp,
            Self::Tdx => lines.tdx,
            Self::Emulated(launch_data) => format!("{}{launch_data}", lines.emulated),
        }
    }

    pub fn from_kernel_options(options: &str) -> Option<Self> {
        match options.split_whitespace().find_map(|word| word.strip_prefix(KIND))? {
            "sev-snp" => Some(Self::Snp),
            "tdx" => Some(Self::Tdx),
            name => name.strip_prefix("emulated:")?.parse().ok().map(Self::Emulated),
        }
    }
}
