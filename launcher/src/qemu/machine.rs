//! The virtual machine for a job, and the QEMU command line that makes it.
//!
//! Sources: docs/system/i386/{amd-memory-encryption,tdx}.rst and qapi/qom.json in QEMU.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::fd::RawFd;
use std::path::PathBuf;

use anyhow::Result;
use serde_json::{Value, json};
use teesched_common::decision::sha256_hex;
use teesched_common::firmware::Firmware;
use teesched_common::receipt::launch::{self, SNP_FEATURES};
use teesched_common::site::{
    FileSharing, HugePages, Network, NumaPolicy, Platform, QemuSettings, Tee,
};

use super::files::{self, Directories, ninep, virtiofs};
use super::memory::Backing;
use super::quotes;
use super::runtime::Runtime;
use super::vcpus::Vcpus;
use crate::job::Job;
use crate::node::clock::TSC_KHZ;
use crate::node::cpus::Cpus;
use crate::node::hardware::Hardware;
use crate::node::numa;

/// The id of the object that makes the guest confidential.
pub const PROTECTION: &str = "cg";
/// Bit 0 forbids debugging, and bit 2 demands encrypted state.
const SEV_POLICY: u32 = 0x1;
const SEV_ES_POLICY: u32 = 0x5;
/// Bit 16 allows SMT and bit 17 must be set. Bit 19, which would allow debugging, is clear.
const SNP_POLICY: u32 = 0x3_0000;
/// Where CPUID gives none: that of every EPYC since the third generation. QEMU refuses a wrong one.
const USUAL_C_BIT: u32 = 51;

/// An emulated guest protects nothing, so it need not pay for hardening and self-tests.
/// The blacklist holds the slowest steps of a profiled boot that no job needs.
///
/// It must clear each new page, though. QEMU does not see the file server fill a page, and would go
/// on running its translation of the code that was there before.
const EMULATED_KERNEL_OPTIONS: &str = "mitigations=off init_on_alloc=1 rodata=off noreplace-smp \
    cryptomgr.notests tsc=reliable initcall_blacklist=jent_mod_init,bpf_tcp_ca_kfunc_init,\
    bpf_dummy_struct_ops_init,trace_eval_init,tracer_init_tracefs,load_system_certificate_list,\
    param_sysfs_builtin_init,slab_sysfs_init,init_encrypted,crypto_kdf108_init,\
    ftrace_check_for_weak_functions,blake2s_mod_init";

/// What QEMU inherits: sockets to init, to its monitor and to the file server, and the guest's memory.
#[derive(Clone, Copy)]
pub struct Descriptors {
    pub guest: RawFd,
    pub monitor: RawFd,
    /// `None` for 9p.
    pub files: Option<RawFd>,
    pub memory: Option<RawFd>,
}

/// What a sealed guest boots in place of the node's image, and its disks in place of shared files.
pub struct Sealed {
    pub kernel: PathBuf,
    pub initramfs: PathBuf,
    pub kernel_options: String,
    /// For HOST_DATA or MRCONFIGID, in base64.
    pub launch_data: String,
    /// Each one's serial number, and its `-blockdev` without a node name.
    pub disks: Vec<(&'static str, Value)>,
}

pub struct Machine {
    pub sealed: Option<Sealed>,
    pub runtime: Runtime,
    pub c_bit: Option<u32>,
    pub mem_mib: u64,
    pub backing: Backing,
    pub vcpus: Vcpus,
    /// The NUMA nodes to interleave over; empty for the kernel's own placement.
    pub nodes: Vec<u32>,
    pub directories: Directories,
    pub file_sharing: FileSharing,
    pub network: bool,
    bounce_buffers: bool,
    cpu_model: String,
    /// AMD's processors describe their threads in a CPUID leaf that QEMU hides unless it is asked.
    has_topology_leaf: bool,
}

impl Machine {
    pub fn plan(job: &Job, hardware: &Hardware) -> Self {
        let (platform, settings) = (&job.platform, &job.platform.qemu);
        let usual_cpu = if platform.emulated { "max,la57=off" } else { "host" };
        Self {
            sealed: None,
            runtime: Runtime::find(platform),
            c_bit: hardware.c_bit(),
            mem_mib: QemuSettings::guest_mib(job.mem_mib),
            backing: Backing::of(platform),
            vcpus: Vcpus::plan(platform, job.cpus.max(1), &Cpus::own()),
            nodes: interleaved_nodes(platform),
            directories: files::directories(job),
            file_sharing: settings.file_sharing,
            bounce_buffers: !platform.emulated || settings.bounce_buffers,
            network: platform.network == Network::User,
            cpu_model: settings.cpu_model.clone().unwrap_or_else(|| usual_cpu.into()),
            has_topology_leaf: !platform.emulated && hardware.has_flag("topoext"),
        }
    }

    /// Fits the machine to this process's CPUs, after they have changed.
    pub fn follow_affinity(&mut self, platform: &Platform) {
        self.vcpus = Vcpus::plan(platform, self.vcpus.count, &Cpus::own());
        self.nodes = interleaved_nodes(platform);
    }

    pub fn is_amd(&self) -> bool {
        self.runtime.tee.is_some_and(|tee| tee != Tee::Tdx)
    }

    pub fn arguments(&self, fds: Descriptors) -> Result<Vec<OsString>> {
        let mut words: Vec<OsString> =
            ["-nodefaults", "-no-user-config", "-no-reboot"].map(Into::into).into();
        let mut add = |option: &str, value: &dyn AsRef<OsStr>| {
            words.extend([option.into(), value.as_ref().into()]);
        };
        // With a thread for each vCPU, QEMU before 8.1 can panic a kernel that patches its own code.
        let emulator = "tcg,tb-size=64,thread=single";
        add("-accel", &if self.runtime.tee.is_some() { "kvm" } else { emulator });
        add("-machine", &self.board());
        add("-cpu", &self.cpu());
        add("-smp", &self.vcpus.option());
        add("-m", &format!("{}M", self.mem_mib));
        add("-object", &self.backing.object(fds.memory, self.mem_mib, &self.nodes));
        if let Some(tee) = self.runtime.tee {
            add("-object", &self.protection(tee));
        }
        if let Some(firmware) = &self.runtime.firmware {
            add("-bios", firmware);
        }
        let [kernel, initramfs] = self.boot_files();
        add("-kernel", &kernel);
        add("-initrd", &initramfs);
        add("-append", &self.kernel_options());
        add("-display", &"none");
        add("-serial", &"stdio");
        add("-chardev", &format!("socket,id=monitor,fd={}", fds.monitor));
        add("-qmp", &"chardev:monitor");
        add("-chardev", &format!("socket,id=job,fd={}", fds.guest));

        // A confidential guest's devices can reach only the memory that it chooses to share.
        let dma = if self.bounce_buffers { ",iommu_platform=on" } else { "" };
        let virtio = |device: &str| format!("{device},disable-legacy=on{dma}");
        add("-device", &virtio("virtio-serial-pci,max_ports=2"));
        add("-device", &"virtserialport,chardev=job");
        if let Some(sealed) = &self.sealed {
            for (name, mut disk) in sealed.disks.iter().cloned() {
                disk["node-name"] = name.into();
                add("-blockdev", &disk.to_string());
                add("-device", &virtio(&format!("virtio-blk-pci,drive={name},serial={name}")));
            }
        } else if let Some(server) = fds.files {
            let (tag, size) = (&self.directories.shares[0].tag, virtiofs::queue_size(self.mem_mib));
            add("-chardev", &format!("socket,id=files,fd={server}"));
            // This device has no legacy mode to disable.
            add(
                "-device",
                &format!("vhost-user-fs-pci,chardev=files,tag={tag},queue-size={size}{dma}"),
            );
        } else {
            for (export, device) in ninep::options(&self.directories.shares)? {
                add("-fsdev", &export);
                add("-device", &virtio(&device));
            }
        }
        if self.network {
            add("-netdev", &"user,id=net,net=10.0.2.0/24");
            add("-device", &virtio("virtio-net-pci,netdev=net,romfile="));
        }
        Ok(words)
    }

    /// What a receipt records. With what QEMU says of itself, the image and the firmware, it is enough
    /// to compute the launch measurement.
    pub fn settings(&self) -> Result<BTreeMap<String, Value>> {
        let firmware = self.runtime.firmware.as_deref().map(Firmware::read).transpose()?;
        let features = (self.runtime.tee == Some(Tee::SevSnp)).then_some(SNP_FEATURES);
        let huge_pages =
            self.backing.withheld().map_or(self.backing.huge_pages, |_| HugePages::Off);
        let settings = [
            ("accelerator", json!(if self.runtime.tee.is_some() { "kvm" } else { "tcg" })),
            ("protection", json!(self.runtime.tee.map(|tee| self.protection(tee)))),
            ("firmware", json!(self.runtime.firmware.as_ref().map(|path| path.to_string_lossy()))),
            ("kernel_options", json!(self.kernel_options())),
            ("firmware_sha256", json!(firmware.map(|firmware| sha256_hex(&firmware.bytes)))),
            ("image", self.runtime.image.manifest()?),
            ("image_dir", json!(self.runtime.image.folder.to_string_lossy())),
            ("guest_features", json!(features)),
            ("cpu_model", json!(self.cpu())),
            ("cpus", json!(self.vcpus.count)),
            ("topology", json!(self.vcpus.option())),
            ("pinned_cpus", json!(self.vcpus.pinned)),
            ("idle_poll", json!(self.vcpus.idle_poll)),
            ("huge_pages", json!(huge_pages)),
            ("guest_mib", json!(self.mem_mib)),
            ("interleave_nodes", json!(self.nodes)),
            ("file_sharing", json!(self.file_sharing)),
            ("network", json!(if self.network { "user" } else { "none" })),
        ];
        Ok(settings.map(|(key, value)| (key.into(), value)).into())
    }

    fn cpu(&self) -> String {
        let shows_threads = self.has_topology_leaf && self.vcpus.threads > 1;
        format!("{}{}", self.cpu_model, if shows_threads { ",topoext=on" } else { "" })
    }

    fn boot_files(&self) -> [PathBuf; 2] {
        let Runtime { tee, firmware, image, .. } = &self.runtime;
        match &self.sealed {
            Some(sealed) => [sealed.kernel.clone(), sealed.initramfs.clone()],
            None => [image.kernel(tee.is_none() && firmware.is_none()), image.initramfs()],
        }
    }

    fn board(&self) -> String {
        let board =
            "q35,memory-backend=ram,dump-guest-core=off,smm=off,vmport=off,sata=off,smbus=off";
        // Only with its own IOAPIC does QEMU offer interrupts that reach every vCPU of a large guest.
        let splits = self.runtime.tee == Some(Tee::Tdx) || self.vcpus.need_extended_interrupts();
        let irqchip = if splits { ",kernel-irqchip=split" } else { "" };
        match self.runtime.tee {
            Some(_) => format!("{board},confidential-guest-support={PROTECTION}{irqchip}"),
            None => board.into(),
        }
    }

    fn protection(&self, tee: Tee) -> String {
        let launch_data = self.sealed.as_ref().map(|sealed| sealed.launch_data.as_str());
        let as_key = |key| launch_data.map(|data| format!(",{key}={data}")).unwrap_or_default();
        let (kind, policy) = match (tee, &self.runtime.quote_socket) {
            // Only the JSON form can hold a socket address. TDX debugging is off by default.
            (Tee::Tdx, Some(socket)) => {
                let socket = quotes::address(socket);
                let mut object = json!({
                    "qom-type": "tdx-guest", "id": PROTECTION, "quote-generation-socket": socket,
                });
                if let Some(data) = launch_data {
                    object["mrconfigid"] = data.into();
                }
                return object.to_string();
            }
            (Tee::Tdx, None) => {
                return format!("tdx-guest,id={PROTECTION}{}", as_key("mrconfigid"));
            }
            (Tee::SevSnp, _) => ("sev-snp-guest", SNP_POLICY),
            (Tee::SevEs, _) => ("sev-guest", SEV_ES_POLICY),
            _ => ("sev-guest", SEV_POLICY),
        };
        let c_bit = self.c_bit.unwrap_or(USUAL_C_BIT);
        format!(
            "{kind},id={PROTECTION},cbitpos={c_bit},reduced-phys-bits=1,policy={policy:#x},\
             kernel-hashes=on{}",
            as_key("host-data")
        )
    }

    fn kernel_options(&self) -> String {
        let options = match &self.sealed {
            Some(sealed) => sealed.kernel_options.clone(),
            None => launch::kernel_options(self.vcpus.idle_poll),
        };
        // An emulated guest reads the node's counter. Left to time it on a busy node, Linux can get
        // a clock that runs many times too fast.
        let emulated = || format!("{EMULATED_KERNEL_OPTIONS} tsc_early_khz={}", *TSC_KHZ);
        match self.runtime.tee {
            Some(_) => options,
            None if self.bounce_buffers => {
                let slabs_of_2_kib = QemuSettings::bounce_mib(self.mem_mib) * 512;
                format!("{options} {} swiotlb={slabs_of_2_kib},force", emulated())
            }
            None => format!("{options} {}", emulated()),
        }
    }
}

fn interleaved_nodes(platform: &Platform) -> Vec<u32> {
    if platform.numa_policy == NumaPolicy::Interleave { numa::own_nodes() } else { Vec::new() }
}
