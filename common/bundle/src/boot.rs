//! How a sealed guest is started. The kernel's command line is measured, so `seal` and the launcher
//! must agree on every byte of it.

use crate::bytes::Digest;

/// The serial numbers by which init tells the disks apart.
pub mod disk {
    pub const ROOT: &str = "root";
    pub const PAYLOAD: &str = "job";
    pub const SCRATCH: &str = "scratch";
}

/// Nothing that the kernel prints or dumps reaches the host: there is no console, serial port or
/// store for crash logs. No key gives it an order, and a fault stops it.
const SILENT: &str = "console=null loglevel=0 8250.nr_uarts=0 pstore.backend=none erst_disable \
    efi=noruntime i8042.nopnp i8042.nokbd i8042.noaux sysctl.kernel.sysrq=0 oops=panic panic=-1";
/// Randomness comes from the CPU. The host's clock, machine checks and 32-bit system calls, which
/// it can inject, are not used (Documentation/admin-guide/kernel-parameters.txt in Linux).
const WARY: &str = "random.trust_cpu=on random.trust_bootloader=off no-kvmclock tsc=reliable \
    no_timer_check mce=off ia32_emulation=off";
/// The host writes the ACPI tables, and their code (AML) could read the guest's memory. Only
/// `acpi_init` loads it. Without that, Linux scans for PCI devices itself if `lastbus` is above 0.
/// It must not restart by writing to an address from those tables either.
const NO_AML: &str = "initcall_blacklist=acpi_init pci=noearly,nommconf,lastbus=1 reboot=triple";
const KIND: &str = "teesched.guest=";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Snp,
    Tdx,
    /// There is no hardware to hold the launch data, so the command line does.
    Emulated(Digest),
}

impl Kind {
    pub fn kernel_options(self, cpus: u32) -> String {
        // Linux needs ACPI's data tables to find a second CPU. TDX measures them; SEV-SNP does not.
        let tables = if self != Self::Tdx && cpus == 1 { " acpi=off" } else { "" };
        let name = match self {
            Self::Snp => "sev-snp".into(),
            Self::Tdx => "tdx".into(),
            Self::Emulated(launch_data) => format!("emulated:{launch_data}"),
        };
        format!("{SILENT} {WARY} {NO_AML}{tables} {KIND}{name}")
    }

    pub fn from_kernel_options(options: &str) -> Option<Self> {
        match options.split_whitespace().find_map(|word| word.strip_prefix(KIND))? {
            "sev-snp" => Some(Self::Snp),
            "tdx" => Some(Self::Tdx),
            name => name.strip_prefix("emulated:")?.parse().ok().map(Self::Emulated),
        }
    }
}
