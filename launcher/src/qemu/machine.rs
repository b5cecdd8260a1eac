//! The virtual machine for a job, and the QEMU command line that makes it.
//!
//! Sources: docs/system/i386/{amd-memory-encryption,tdx}.rst and qapi/qom.json in QEMU.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fmt::Write;
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use teesched_core::site::{Network, NumaPolicy, QemuSettings, Tee};
use teesched_guest::Share;

use super::image::Image;
use super::{BINARY, spec};
use crate::command::system_program;
use crate::host::Host;
use crate::job::Job;
use crate::numa;

/// The id of the object that makes the guest confidential.
pub const PROTECTION: &str = "cg";
/// Bit 0 forbids debugging, and bit 2 demands encrypted state.
const SEV_POLICY: u32 = 0x1;
const SEV_ES_POLICY: u32 = 0x5;
/// Bit 16 allows SMT and bit 17 must be set. Bit 19, which would allow debugging, is clear.
const SNP_POLICY: u32 = 0x3_0000;

/// Where Debian, then Fedora and its relatives, keep firmware for confidential guests.
const FIRMWARE_FOLDERS: [&str; 2] = ["/usr/share/ovmf", "/usr/share/edk2/ovmf"];
const QUOTE_SOCKET: &str = "/var/run/tdx-qgs/qgs.socket";

/// A panic ends QEMU. The rest skips probing for hardware that the guest never has.
const KERNEL_OPTIONS: &str = "console=ttyS0 quiet loglevel=3 panic=-1 no_timer_check \
    8250.nr_uarts=1 i8042.nopnp i8042.nokbd i8042.noaux pci=lastbus=0";
/// An emulated guest protects nothing, so it need not pay for hardening and self-tests.
/// The blacklist holds the slowest steps of a profiled boot that no job needs.
const EMULATED_KERNEL_OPTIONS: &str = "mitigations=off init_on_alloc=0 rodata=off noreplace-smp \
    cryptomgr.notests tsc=reliable initcall_blacklist=jent_mod_init,bpf_tcp_ca_kfunc_init,\
    bpf_dummy_struct_ops_init,trace_eval_init,tracer_init_tracefs,load_system_certificate_list,\
    param_sysfs_builtin_init,slab_sysfs_init,init_encrypted,crypto_kdf108_init";

/// The sockets to init and to QEMU's monitor, as QEMU inherits them.
#[derive(Clone, Copy)]
pub struct Lines {
    pub guest: RawFd,
    pub monitor: RawFd,
}

pub struct Machine {
    /// `None` if emulated.
    pub tee: Option<Tee>,
    pub c_bit: Option<u32>,
    pub binary: PathBuf,
    pub firmware: Option<PathBuf>,
    pub image: Image,
    pub mem_mib: u64,
    /// The NUMA nodes to interleave over; empty for the kernel's own placement.
    pub nodes: Vec<u32>,
    pub directories: spec::Directories,
    pub network: bool,
    cpus: u32,
    cpu_model: String,
    quote_socket: Option<PathBuf>,
}

impl Machine {
    pub fn plan(job: &Job, host: &Host) -> Result<Self> {
        let (platform, settings) = (&job.platform, &job.platform.qemu);
        let tee = Some(platform.tee).filter(|_| !platform.emulated);
        if let Some(tee) = tee.filter(|tee| !tee.is_vm()) {
            bail!("QEMU has no {} guests; change `tee` or `launcher` in teesched.toml", tee.name());
        }
        let binary = settings.binary.as_deref().unwrap_or(Path::new(BINARY));
        let usual_cpu = if platform.emulated { "max,la57=off" } else { "host" };
        let usual_socket = || Some(PathBuf::from(QUOTE_SOCKET)).filter(|path| path.exists());
        let interleave = platform.numa_policy == NumaPolicy::Interleave;
        Ok(Self {
            tee,
            c_bit: host.c_bit(),
            binary: system_program(binary).unwrap_or_else(|_| binary.into()),
            firmware: settings.firmware.clone().or_else(|| tee.map(usual_firmware)),
            image: Image::find(settings.image.as_deref()),
            mem_mib: QemuSettings::guest_mib(job.mem_mib),
            nodes: if interleave { numa::own_nodes() } else { Vec::new() },
            directories: spec::directories(job)?,
            network: platform.network == Network::User,
            cpus: job.cpus.max(1),
            cpu_model: settings.cpu_model.clone().unwrap_or_else(|| usual_cpu.into()),
            quote_socket: settings.quote_socket.clone().or_else(usual_socket),
        })
    }

    pub fn is_amd(&self) -> bool {
        self.tee.is_some_and(|tee| tee != Tee::Tdx)
    }

    pub fn arguments(&self, lines: Lines) -> Result<Vec<OsString>> {
        let mut words: Vec<OsString> =
            ["-nodefaults", "-no-user-config", "-no-reboot"].map(Into::into).into();
        let mut add = |option: &str, value: &dyn AsRef<OsStr>| {
            words.extend([option.into(), value.as_ref().into()]);
        };
        let accelerator = if self.tee.is_some() { "kvm" } else { "tcg,tb-size=64" };
        add("-accel", &accelerator);
        add("-machine", &self.board());
        add("-cpu", &self.cpu_model);
        add("-smp", &self.cpus.to_string());
        add("-m", &format!("{}M", self.mem_mib));
        add("-object", &self.memory());
        if let Some(tee) = self.tee {
            add("-object", &self.protection(tee)?);
        }
        if let Some(firmware) = &self.firmware {
            add("-bios", firmware);
        }
        add("-kernel", &self.image.kernel(self.tee.is_none() && self.firmware.is_none()));
        add("-initrd", &self.image.initramfs());
        add("-append", &self.kernel_options());
        add("-display", &"none");
        add("-serial", &"stdio");
        add("-chardev", &format!("socket,id=monitor,fd={}", lines.monitor));
        add("-mon", &"chardev=monitor,mode=control");
        add("-chardev", &format!("socket,id=job,fd={}", lines.guest));

        // A confidential guest's devices can reach only the memory that it chooses to share.
        let dma = if self.tee.is_some() { ",iommu_platform=on" } else { "" };
        let virtio = |device: &str| format!("{device},disable-legacy=on{dma}");
        add("-device", &virtio("virtio-serial-pci,max_ports=2"));
        add("-device", &"virtserialport,chardev=job");
        for (index, share) in self.directories.shares.iter().enumerate() {
            add("-fsdev", &export(index, share));
            add(
                "-device",
                &virtio(&format!("virtio-9p-pci,fsdev=share{index},mount_tag=share{index}")),
            );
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
            ("accelerator", json!(if self.tee.is_some() { "kvm" } else { "tcg" })),
            ("protection", json!(self.tee.and_then(|tee| self.protection(tee).ok()))),
            ("firmware", json!(self.firmware.as_ref().map(|path| path.to_string_lossy()))),
            ("kernel_options", json!(self.kernel_options())),
            ("cpu_model", json!(self.cpu_model)),
            ("cpus", json!(self.cpus)),
            ("guest_mib", json!(self.mem_mib)),
            ("interleave_nodes", json!(self.nodes)),
            ("network", json!(if self.network { "user" } else { "none" })),
        ];
        settings.map(|(key, value)| (key.into(), value)).into()
    }

    fn board(&self) -> String {
        let board =
            "q35,memory-backend=ram,dump-guest-core=off,smm=off,vmport=off,sata=off,smbus=off";
        let irqchip = if self.tee == Some(Tee::Tdx) { ",kernel-irqchip=split" } else { "" };
        match self.tee {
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
        match self.tee {
            Some(_) => KERNEL_OPTIONS.into(),
            None => format!("{KERNEL_OPTIONS} {EMULATED_KERNEL_OPTIONS}"),
        }
    }
}

fn usual_firmware(tee: Tee) -> PathBuf {
    let name = if tee == Tee::Tdx { "OVMF.inteltdx.fd" } else { "OVMF.amdsev.fd" };
    let paths = FIRMWARE_FOLDERS.map(|folder| Path::new(folder).join(name));
    paths.iter().find(|path| path.exists()).unwrap_or(&paths[0]).clone()
}

/// QEMU reaches files as the job's user, so the host's own permissions apply.
fn export(index: usize, share: &Share) -> OsString {
    let access = if share.writable { "" } else { ",readonly=on" };
    let mut option =
        format!("local,id=share{index},security_model=none,multidevs=remap{access},path=")
            .into_bytes();
    for byte in share.path.as_encoded_bytes() {
        // A comma would start another option.
        option.extend(std::iter::repeat_n(byte, if *byte == b',' { 2 } else { 1 }));
    }
    OsString::from_vec(option)
}
