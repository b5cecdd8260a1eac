//! The virtual machine for a job, and the QEMU command line that makes it.
//!
//! Sources: docs/system/i386/{amd-memory-encryption,tdx}.rst and qapi/qom.json in QEMU.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use teesched_bundle::bytes::Digest;
use teesched_common::decision::sha256_hex;
use teesched_common::receipt::launch::SNP_FEATURES;
use teesched_common::site::{HugePages, NumaPolicy, QemuSettings, QuoteSocket, Tee};
use teesched_image::firmware::Firmware;
use teesched_image::options;
use teesched_image::table::{OwnFirmware, item};
use teesched_protocol::{FILES_TAG, LINK_MTU, Nodes};

use super::memory::Backing;
use super::runtime::Runtime;
use super::vcpus::Vcpus;
use super::{quotes, virtiofs};
use crate::job::Job;
use crate::node::clock::TSC_KHZ;
use crate::node::hardware::Hardware;
use crate::node::numa;
use crate::process::read_only_copy;

/// The id of the object that makes the guest confidential.
pub const PROTECTION: &str = "cg";
/// Bit 0 forbids debugging, and bit 2 demands encrypted state.
const SEV_POLICY: u32 = 0x1;
const SEV_ES_POLICY: u32 = 0x5;
/// Bit 16 allows SMT and bit 17 must be set. Bit 19, which would allow debugging, is clear.
const SNP_POLICY: u32 = 0x3_0000;
/// Where CPUID gives none: that of every EPYC since the third generation. QEMU refuses a wrong one.
const USUAL_C_BIT: u32 = 51;

/// What QEMU inherits beside its devices: sockets to init and to its monitor, and the guest's memory.
#[derive(Clone, Copy)]
pub struct Descriptors {
    pub guest: RawFd,
    pub monitor: RawFd,
    pub memory: Option<RawFd>,
    /// [`Machine::emulated_firmware`].
    pub firmware: Option<RawFd>,
}

/// All that the hardware measures, or puts in the guest's reports.
pub struct BootFiles {
    pub firmware: Option<PathBuf>,
    /// What that file holds, if it is our own.
    pub own_firmware: Option<OwnFirmware>,
    pub kernel: PathBuf,
    pub initramfs: PathBuf,
    pub kernel_options: String,
    /// For HOST_DATA or MRCONFIGID.
    pub launch_data: Option<Digest>,
}

/// What a guest has beside its serial port.
pub enum Device {
    /// The node's files, over a socket to their server.
    Files(RawFd),
    /// QEMU opens the file through its descriptor, so it needs no name, or none in UTF-8.
    Disk { serial: String, file: RawFd, read_only: bool },
    /// A disk that is read over a socket, by NBD.
    Served { serial: String, socket: RawFd },
    /// Outgoing connections, through QEMU.
    Network,
    /// The job's other guests, over a socket to the keeper. `place` is this guest's among them.
    Link { socket: RawFd, place: usize },
}

pub struct Machine {
    /// `None` if emulated.
    pub tee: Option<Tee>,
    pub binary: PathBuf,
    pub c_bit: Option<u32>,
    pub mem_mib: u64,
    pub backing: Backing,
    pub vcpus: Vcpus,
    /// The NUMA nodes to interleave over; empty for the kernel's own placement.
    pub nodes: Vec<u32>,
    boot: BootFiles,
    devices: Vec<Device>,
    quote_socket: Option<QuoteSocket>,
    bounce_buffers: bool,
    cpu: String,
}

impl Machine {
    pub fn new(
        job: &Job,
        runtime: &Runtime,
        vcpus: Vcpus,
        boot: BootFiles,
        devices: Vec<Device>,
    ) -> Self {
        let (platform, hardware) = (&job.platform, Hardware::at(Path::new("/")));
        let usual_cpu = if platform.emulated { "max,la57=off" } else { "host" };
        let mut cpu = platform.qemu.cpu_model.clone().unwrap_or_else(|| usual_cpu.into());
        // AMD's processors describe their threads in a CPUID leaf that QEMU hides unless it is asked.
        if !platform.emulated && vcpus.threads > 1 && hardware.has_flag("topoext") {
            cpu.push_str(",topoext=on");
        }
        let interleaves = platform.numa_policy == NumaPolicy::Interleave;
        Self {
            tee: runtime.tee,
            binary: runtime.binary.clone(),
            c_bit: hardware.c_bit(),
            mem_mib: QemuSettings::guest_mib(job.mem_mib),
            backing: Backing(platform.huge_pages()),
            vcpus,
            nodes: if interleaves { numa::own_nodes() } else { Vec::new() },
            boot,
            devices,
            quote_socket: runtime.quote_socket.clone(),
            bounce_buffers: !platform.emulated || platform.qemu.bounce_buffers,
            cpu,
        }
    }

    /// The descriptors that its devices name.
    pub fn device_files(&self) -> impl Iterator<Item = RawFd> {
        self.devices.iter().filter_map(|device| match device {
            Device::Files(file) | Device::Disk { file, .. } => Some(*file),
            Device::Served { socket, .. } | Device::Link { socket, .. } => Some(*socket),
            Device::Network => None,
        })
    }

    /// Our firmware, if an emulated guest boots it: a copy that allows the options of this launch.
    pub fn emulated_firmware(&self) -> Result<Option<OwnedFd>> {
        let Some(own) = self.boot.own_firmware.as_ref().filter(|_| self.tee.is_none()) else {
            return Ok(None);
        };
        let mut copy = own.clone();
        copy.replace_options(&self.kernel_options());
        Ok(Some(read_only_copy("firmware", copy.bytes())?.into()))
    }

    pub fn arguments(&self, fds: Descriptors) -> Vec<OsString> {
        let mut words: Vec<OsString> =
            ["-nodefaults", "-no-user-config", "-no-reboot"].map(Into::into).into();
        let mut add = |option: &str, value: &dyn AsRef<OsStr>| {
            words.extend([option.into(), value.as_ref().into()]);
        };
        // With a thread for each vCPU, QEMU before 8.1 can panic a kernel that patches its own code.
        let emulator = "tcg,tb-size=64,thread=single";
        add("-accel", &if self.tee.is_some() { "kvm" } else { emulator });
        add("-machine", &self.board());
        add("-cpu", &self.cpu);
        add("-smp", &self.vcpus.option());
        add("-m", &format!("{}M", self.mem_mib));
        add("-object", &self.backing.object(fds.memory, self.mem_mib, &self.nodes));
        if let Some(tee) = self.tee {
            add("-object", &self.protection(tee));
        }
        let copy = fds.firmware.map(|copy| format!("/proc/self/fd/{copy}").into());
        if let Some(firmware) = copy.as_ref().or(self.boot.firmware.as_ref()) {
            add("-bios", firmware);
        }
        let BootFiles { kernel, initramfs, .. } = &self.boot;
        if self.boot.own_firmware.is_some() {
            // With -kernel, QEMU would alter the kernel's header, or need to hash it.
            add("-fw_cfg", &fw_cfg(item::KERNEL, "file", kernel));
            add("-fw_cfg", &fw_cfg(item::INITRAMFS, "file", initramfs));
            add("-fw_cfg", &fw_cfg(item::OPTIONS, "string", self.kernel_options()));
        } else {
            add("-kernel", kernel);
            add("-initrd", initramfs);
            add("-append", &self.kernel_options());
        }
        add("-display", &"none");
        add("-serial", &"stdio");
        add("-chardev", &format!("socket,id=monitor,fd={}", fds.monitor));
        add("-qmp", &"chardev:monitor");
        add("-chardev", &format!("socket,id=job,fd={}", fds.guest));

        // A confidential guest's devices can reach only the memory that it chooses to share.
        let dma = if self.bounce_buffers { ",iommu_platform=on" } else { "" };
        let virtio = |device: &str| format!("{device},disable-legacy=on{dma}");
        let disk = |serial: &str| virtio(&format!("virtio-blk-pci,drive={serial},serial={serial}"));
        add("-device", &virtio("virtio-serial-pci,max_ports=2"));
        add("-device", &"virtserialport,chardev=job");
        for device in &self.devices {
            match *device {
                Device::Files(server) => {
                    let size = virtiofs::queue_size(self.mem_mib);
                    add("-chardev", &format!("socket,id=files,fd={server}"));
                    // This device has no legacy mode to disable.
                    let device = format!("vhost-user-fs-pci,chardev=files,tag={FILES_TAG}");
                    add("-device", &format!("{device},queue-size={size}{dma}"));
                }
                Device::Disk { ref serial, file, read_only } => {
                    let node =
                        format!("driver=file,node-name={serial},filename=/proc/self/fd/{file}");
                    let access = if read_only { ",read-only=on" } else { "" };
                    add("-blockdev", &format!("{node},locking=off{access}"));
                    add("-device", &disk(serial));
                }
                Device::Served { ref serial, socket } => {
                    let server = format!("server.type=fd,server.str={socket}");
                    add(
                        "-blockdev",
                        &format!("driver=nbd,node-name={serial},{server},read-only=on"),
                    );
                    add("-device", &disk(serial));
                }
                Device::Network => {
                    add("-netdev", &"user,id=net,net=10.0.2.0/24");
                    add("-device", &virtio("virtio-net-pci,netdev=net,romfile="));
                }
                Device::Link { socket, place } => {
                    let mac = Nodes::mac(place).map(|byte| format!("{byte:02x}")).join(":");
                    add("-netdev", &format!("socket,id=link,fd={socket}"));
                    let card = format!("virtio-net-pci,netdev=link,romfile=,mac={mac}");
                    add("-device", &virtio(&format!("{card},host_mtu={LINK_MTU}")));
                }
            }
        }
        words
    }

    /// What a receipt records. With what QEMU says of itself, the image and the firmware, it is enough
    /// to compute the launch measurement.
    pub fn settings(&self) -> Result<BTreeMap<String, Value>> {
        let firmware = self.boot.firmware.as_deref().map(Firmware::read).transpose()?;
        let features = (self.tee == Some(Tee::SevSnp)).then_some(SNP_FEATURES);
        let huge_pages = self.backing.withheld().map_or(self.backing.0, |_| HugePages::Off);
        let has_network = self.devices.iter().any(|device| matches!(device, Device::Network));
        let settings = [
            ("accelerator", json!(if self.tee.is_some() { "kvm" } else { "tcg" })),
            ("protection", json!(self.tee.map(|tee| self.protection(tee)))),
            ("firmware", json!(self.boot.firmware.as_ref().map(|path| path.to_string_lossy()))),
            ("kernel_options", json!(self.kernel_options())),
            ("firmware_sha256", json!(firmware.map(|firmware| sha256_hex(&firmware.bytes)))),
            ("guest_features", json!(features)),
            ("cpu_model", json!(self.cpu)),
            ("cpus", json!(self.vcpus.count)),
            ("topology", json!(self.vcpus.option())),
            ("pinned_cpus", json!(self.vcpus.pinned)),
            ("idle_poll", json!(self.vcpus.idle_poll)),
            ("huge_pages", json!(huge_pages)),
            ("guest_mib", json!(self.mem_mib)),
            ("interleave_nodes", json!(self.nodes)),
            ("network", json!(if has_network { "user" } else { "none" })),
        ];
        Ok(settings.map(|(key, value)| (key.into(), value)).into())
    }

    fn board(&self) -> String {
        let board =
            "q35,memory-backend=ram,dump-guest-core=off,smm=off,vmport=off,sata=off,smbus=off";
        // Only with its own IOAPIC does QEMU offer interrupts that reach every vCPU of a large guest.
        let splits = self.tee == Some(Tee::Tdx) || self.vcpus.need_extended_interrupts();
        let irqchip = if splits { ",kernel-irqchip=split" } else { "" };
        match self.tee {
            Some(_) => format!("{board},confidential-guest-support={PROTECTION}{irqchip}"),
            None => board.into(),
        }
    }

    fn protection(&self, tee: Tee) -> String {
        // MRCONFIGID has 48 bytes.
        let padding: &[u8] = if tee == Tee::Tdx { &[0; 16] } else { &[] };
        let launch_data = self.boot.launch_data.map(|data| [&data.0[..], padding].concat());
        let launch_data = launch_data.map(|data| BASE64_STANDARD.encode(data));
        let launch_data = launch_data.as_deref();
        let as_key = |key| launch_data.map(|data| format!(",{key}={data}")).unwrap_or_default();
        let (kind, policy) = match (tee, &self.quote_socket) {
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
        let hashes = if self.boot.own_firmware.is_some() { "" } else { ",kernel-hashes=on" };
        format!(
            "{kind},id={PROTECTION},cbitpos={c_bit},reduced-phys-bits=1,policy={policy:#x}{hashes}{}",
            as_key("host-data")
        )
    }

    fn kernel_options(&self) -> String {
        let own = &self.boot.kernel_options;
        if self.tee.is_some() {
            return own.clone();
        }
        let bounce_mib = self.bounce_buffers.then(|| QemuSettings::bounce_mib(self.mem_mib));
        format!("{own} {}", options::for_emulation(*TSC_KHZ, bounce_mib))
    }
}

/// An item for the firmware. A comma in a value of QEMU's is written twice.
fn fw_cfg(name: &str, key: &str, value: impl AsRef<OsStr>) -> OsString {
    let parts: Vec<_> = value.as_ref().as_bytes().split(|byte| *byte == b',').collect();
    OsString::from_vec(
        [format!("name={name},{key}=").into_bytes(), parts.join(&b",,"[..])].concat(),
    )
}
