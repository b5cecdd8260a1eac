//! The virtual machine for a job, and the QEMU command line that makes it.
//!
//! Sources: docs/system/i386/{amd-memory-encryption,tdx}.rst and qapi/qom.json in QEMU.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fmt::Write;
use std::os::fd::RawFd;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use teesched_common::site::{FileSharing, Network, NumaPolicy, QemuSettings, Tee};

use super::files::{self, Directories, ninep, virtiofs};
use super::runtime::Runtime;
use crate::job::Job;
use crate::node::hardware::Hardware;
use crate::node::numa;

/// The id of the object that makes the guest confidential.
pub const PROTECTION: &str = "cg";
/// Bit 0 forbids debugging, and bit 2 demands encrypted state.
const SEV_POLICY: u32 = 0x1;
const SEV_ES_POLICY: u32 = 0x5;
/// Bit 16 allows SMT and bit 17 must be set. Bit 19, which would allow debugging, is clear.
const SNP_POLICY: u32 = 0x3_0000;

const QUOTE_SOCKET: &str = "/var/run/tdx-qgs/qgs.socket";

/// A panic ends QEMU. The rest skips probing for hardware that the guest never has.
const KERNEL_OPTIONS: &str = "console=ttyS0 quiet loglevel=3 panic=-1 no_timer_check \
    8250.nr_uarts=1 i8042.nopnp i8042.nokbd i8042.noaux pci=lastbus=0";
/// An emulated guest protects nothing, so it need not pay for hardening and self-tests.
/// The blacklist holds the slowest steps of a profiled boot that no job needs.
const EMULATED_KERNEL_OPTIONS: &str = "mitigations=off init_on_alloc=0 rodata=off noreplace-smp \
    cryptomgr.notests tsc=reliable initcall_blacklist=jent_mod_init,bpf_tcp_ca_kfunc_init,\
    bpf_dummy_struct_ops_init,trace_eval_init,tracer_init_tracefs,load_system_certificate_list,\
    param_sysfs_builtin_init,slab_sysfs_init,init_encrypted,crypto_kdf108_init,\
    ftrace_check_for_weak_functions,blake2s_mod_init";

/// The sockets to init, to QEMU's monitor and to the file server, as QEMU inherits them.
#[derive(Clone, Copy)]
pub struct Sockets {
    pub guest: RawFd,
    pub monitor: RawFd,
    /// `None` for 9p.
    pub files: Option<RawFd>,
}

pub struct Machine {
    pub runtime: Runtime,
    pub c_bit: Option<u32>,
    pub mem_mib: u64,
    /// The NUMA nodes to interleave over; empty for the kernel's own placement.
    pub nodes: Vec<u32>,
    pub directories: Directories,
    pub file_sharing: FileSharing,
    pub network: bool,
    bounce_buffers: bool,
    cpus: u32,
    cpu_model: String,
    quote_socket: Option<PathBuf>,
}

impl Machine {
    pub fn plan(job: &Job, hardware: &Hardware) -> Self {
        let (platform, settings) = (&job.platform, &job.platform.qemu);
        let usual_cpu = if platform.emulated { "max,la57=off" } else { "host" };
        let usual_socket = || Some(PathBuf::from(QUOTE_SOCKET)).filter(|path| path.exists());
        let interleave = platform.numa_policy == NumaPolicy::Interleave;
        Self {
            runtime: Runtime::find(platform),
            c_bit: hardware.c_bit(),
            mem_mib: QemuSettings::guest_mib(job.mem_mib),
            nodes: if interleave { numa::own_nodes() } else { Vec::new() },
            directories: files::directories(job),
            file_sharing: settings.file_sharing,
            bounce_buffers: !platform.emulated || settings.bounce_buffers,
            network: platform.network == Network::User,
            cpus: job.cpus.max(1),
            cpu_model: settings.cpu_model.clone().unwrap_or_else(|| usual_cpu.into()),
            quote_socket: settings.quote_socket.clone().or_else(usual_socket),
        }
    }

    pub fn is_amd(&self) -> bool {
        self.runtime.tee.is_some_and(|tee| tee != Tee::Tdx)
    }

    pub fn arguments(&self, sockets: Sockets) -> Result<Vec<OsString>> {
        let mut words: Vec<OsString> =
            ["-nodefaults", "-no-user-config", "-no-reboot"].map(Into::into).into();
        let mut add = |option: &str, value: &dyn AsRef<OsStr>| {
            words.extend([option.into(), value.as_ref().into()]);
        };
        let accelerator = if self.runtime.tee.is_some() { "kvm" } else { "tcg,tb-size=64" };
        add("-accel", &accelerator);
        add("-machine", &self.board());
        add("-cpu", &self.cpu_model);
        add("-smp", &self.cpus.to_string());
        add("-m", &format!("{}M", self.mem_mib));
        add("-object", &self.memory());
        if let Some(tee) = self.runtime.tee {
            add("-object", &self.protection(tee)?);
        }
        if let Some(firmware) = &self.runtime.firmware {
            add("-bios", firmware);
        }
        add(
            "-kernel",
            &self
                .runtime
                .image
                .kernel(self.runtime.tee.is_none() && self.runtime.firmware.is_none()),
        );
        add("-initrd", &self.runtime.image.initramfs());
        add("-append", &self.kernel_options());
        add("-display", &"none");
        add("-serial", &"stdio");
        add("-chardev", &format!("socket,id=monitor,fd={}", sockets.monitor));
        add("-mon", &"chardev=monitor,mode=control");
        add("-chardev", &format!("socket,id=job,fd={}", sockets.guest));

        // A confidential guest's devices can reach only the memory that it chooses to share.
        let dma = if self.bounce_buffers { ",iommu_platform=on" } else { "" };
        let virtio = |device: &str| format!("{device},disable-legacy=on{dma}");
        add("-device", &virtio("virtio-serial-pci,max_ports=2"));
        add("-device", &"virtserialport,chardev=job");
        if let Some(server) = sockets.files {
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

    /// What a receipt records: with the image, enough to compute the launch measurement.
    pub fn settings(&self) -> BTreeMap<String, Value> {
        let settings = [
            ("accelerator", json!(if self.runtime.tee.is_some() { "kvm" } else { "tcg" })),
            ("protection", json!(self.runtime.tee.and_then(|tee| self.protection(tee).ok()))),
            ("firmware", json!(self.runtime.firmware.as_ref().map(|path| path.to_string_lossy()))),
            ("kernel_options", json!(self.kernel_options())),
            ("cpu_model", json!(self.cpu_model)),
            ("cpus", json!(self.cpus)),
            ("guest_mib", json!(self.mem_mib)),
            ("interleave_nodes", json!(self.nodes)),
            ("file_sharing", json!(self.file_sharing)),
            ("network", json!(if self.network { "user" } else { "none" })),
        ];
        settings.map(|(key, value)| (key.into(), value)).into()
    }

    fn board(&self) -> String {
        let board =
            "q35,memory-backend=ram,dump-guest-core=off,smm=off,vmport=off,sata=off,smbus=off";
        let irqchip = if self.runtime.tee == Some(Tee::Tdx) { ",kernel-irqchip=split" } else { "" };
        match self.runtime.tee {
            Some(_) => format!("{board},confidential-guest-support={PROTECTION}{irqchip}"),
            None => board.into(),
        }
    }

    fn memory(&self) -> String {
        let mut object = format!("memory-backend-memfd,id=ram,size={}M,share=on", self.mem_mib);
        if !self.nodes.is_empty() {
            object.push_str(",policy=interleave");
        }
        for node in &self.nodes {
            let _ = write!(object, ",host-nodes={node}");
        }
        object
    }

    fn protection(&self, tee: Tee) -> Result<String> {
        let (kind, policy) = match (tee, &self.quote_socket) {
            // Only the JSON form can hold a socket address. TDX debugging is off by default.
            (Tee::Tdx, Some(path)) => {
                let socket = json!({"type": "unix", "path": path.to_string_lossy()});
                let object = json!({
                    "qom-type": "tdx-guest", "id": PROTECTION, "quote-generation-socket": socket,
                });
                return Ok(object.to_string());
            }
            (Tee::Tdx, None) => return Ok(format!("tdx-guest,id={PROTECTION}")),
            (Tee::SevSnp, _) => ("sev-snp-guest", SNP_POLICY),
            (Tee::SevEs, _) => ("sev-guest", SEV_ES_POLICY),
            _ => ("sev-guest", SEV_POLICY),
        };
        let c_bit = self.c_bit.context("CPUID gives no C-bit, so this CPU has no SEV")?;
        Ok(format!(
            "{kind},id={PROTECTION},cbitpos={c_bit},reduced-phys-bits=1,policy={policy:#x},\
             kernel-hashes=on"
        ))
    }

    fn kernel_options(&self) -> String {
        match self.runtime.tee {
            Some(_) => KERNEL_OPTIONS.into(),
            None if self.bounce_buffers => {
                let slabs_of_2_kib = QemuSettings::bounce_mib(self.mem_mib) * 512;
                format!("{KERNEL_OPTIONS} {EMULATED_KERNEL_OPTIONS} swiotlb={slabs_of_2_kib},force")
            }
            None => format!("{KERNEL_OPTIONS} {EMULATED_KERNEL_OPTIONS}"),
        }
    }
}
