//! Device-mapper devices of one target each (include/uapi/linux/dm-ioctl.h in Linux).

use std::fs::File;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use nix::errno::Errno;

const DEV_CREATE: u8 = 3;
const DEV_RESUME: u8 = 6;
const TABLE_LOAD: u8 = 9;
const READ_ONLY: u32 = 1;
/// Has the kernel wipe its copy of a table, which may hold a key.
const SECURE_DATA: u32 = 1 << 15;
const HEADER_BYTES: usize = std::mem::offset_of!(Message, first_sector);

/// `dm_ioctl`, then one `dm_target_spec` and its parameters.
#[repr(C)]
struct Message {
    version: [u32; 3],
    data_size: u32,
    data_start: u32,
    target_count: u32,
    open_count: i32,
    flags: u32,
    event: [u32; 2],
    device: u64,
    name: [u8; 128],
    uuid: [u8; 136],
    first_sector: u64,
    sectors: u64,
    status: i32,
    next: u32,
    target: [u8; 16],
    parameters: [u8; 512],
}

pub struct Device {
    name: String,
    read_only: bool,
    pub path: String,
}

impl Device {
    pub fn create(name: &str, read_only: bool) -> Result<Self> {
        let mut device = Self { name: name.into(), read_only, path: String::new() };
        let number = device.call(DEV_CREATE, None)?.device;
        device.path = format!("/dev/dm-{}", libc::minor(number));
        Ok(device)
    }

    /// A new device that is only read. Returns its path.
    pub fn of(name: &str, sectors: u64, target: &str, parameters: &str) -> Result<String> {
        let device = Self::create(name, true)?;
        device.map(sectors, target, parameters).map(|()| device.path)
    }

    /// Gives the device its table.
    pub fn map(&self, sectors: u64, target: &str, parameters: &str) -> Result<()> {
        self.call(TABLE_LOAD, Some((sectors, target, parameters)))?;
        self.call(DEV_RESUME, None).map(drop)
    }

    fn call(&self, command: u8, table: Option<(u64, &str, &str)>) -> Result<Message> {
        let (sectors, target, parameters) = table.unwrap_or_default();
        let mut message = Message {
            version: [4, 0, 0],
            data_size: size_of::<Message>() as u32,
            data_start: HEADER_BYTES as u32,
            target_count: table.is_some().into(),
            flags: SECURE_DATA | if self.read_only { READ_ONLY } else { 0 },
            name: padded(&self.name),
            sectors,
            target: padded(target),
            parameters: padded(parameters),
            // SAFETY: every field is made of integers.
            ..unsafe { std::mem::zeroed() }
        };
        let control = File::options().read(true).write(true).open("/dev/mapper/control")?;
        let request = nix::request_code_readwrite!(0xfd, command, HEADER_BYTES);
        // SAFETY: the kernel reads and writes at most `data_size` bytes of the message.
        Errno::result(unsafe { libc::ioctl(control.as_raw_fd(), request, &raw mut message) })
            .with_context(|| format!("cannot set up the guest's {} disk", self.name))?;
        Ok(message)
    }
}

fn padded<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(0))
}
