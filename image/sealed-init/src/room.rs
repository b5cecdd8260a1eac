//! Learning that a write failed for want of room, even if its program said nothing and the room came
//! back. Neither tmpfs nor ext4 keeps a count, so a BPF program on two tracepoints sets a flag
//! (include/uapi/linux/bpf.h in Linux).

use std::ffi::CStr;
use std::sync::OnceLock;

use anyhow::{Context, Result};
use nix::errno::Errno;

const MAP_CREATE: i32 = 0;
const MAP_LOOKUP: i32 = 1;
const PROGRAM_LOAD: i32 = 5;
const TRACEPOINT_OPEN: i32 = 17;
const ARRAY: u32 = 2;
const RAW_TRACEPOINT: u32 = 17;

/// Each tracepoint, the number of one of its arguments, and the value of that which sets its flag.
/// A write through a mapping has no system call to fail, and gets a signal.
const WATCHED: [(&CStr, u16, i32); 2] =
    [(c"sys_exit", 1, -libc::ENOSPC), (c"signal_generate", 0, libc::SIGBUS)];

/// The descriptor of the map that holds the flags.
static FLAGS: OnceLock<u32> = OnceLock::new();

/// Starts to watch, for as long as the guest lives.
pub fn watch() -> Result<()> {
    let start = || {
        // One value with a byte for each flag, under a key of 4 bytes.
        let map = bpf(MAP_CREATE, &[pair(ARRAY, 4), pair(WATCHED.len() as u32, 1)])?;
        for (flag, (tracepoint, argument, value)) in (0..).zip(WATCHED) {
            let code = program(map, flag, argument, value);
            let header = pair(RAW_TRACEPOINT, code.len() as u32);
            let loaded =
                bpf(PROGRAM_LOAD, &[header, code.as_ptr() as u64, c"GPL".as_ptr() as u64])?;
            bpf(TRACEPOINT_OPEN, &[tracepoint.as_ptr() as u64, loaded.into()])?;
        }
        nix::Result::Ok(map)
    };
    let map = start()
        .context("this kernel cannot watch for failed writes; build the image from Debian's")?;
    FLAGS.get_or_init(|| map);
    Ok(())
}

/// Whether a system call has failed for want of room, and whether a process has had SIGBUS.
pub fn seen() -> Result<[bool; 2]> {
    let (map, key, mut flags) = (*FLAGS.get().context("nothing watches")?, 0_u32, [0_u8; 2]);
    bpf(MAP_LOOKUP, &[map.into(), &raw const key as u64, &raw mut flags as u64])?;
    Ok(flags.map(|flag| flag != 0))
}

fn program(map: u32, flag: u16, argument: u16, value: i32) -> [u64; 7] {
    let step = |code: u8, registers: u8, offset: u16, constant: u32| {
        pair(u32::from(code) | u32::from(registers) << 8 | u32::from(offset) << 16, constant)
    };
    [
        step(0x79, 0x11, 8 * argument, 0), // r1 = the argument
        step(0x55, 0x01, 3, value as u32), // if r1 != value, skip 3
        step(0x18, 0x21, 0, map),          // r1 = the flags' address,
        0,                                 // which takes two steps
        step(0x72, 0x01, flag, 1),         // r1[flag] = 1
        step(0xb7, 0x00, 0, 0),            // r0 = 0
        step(0x95, 0x00, 0, 0),            // return
    ]
}

fn pair(first: u32, second: u32) -> u64 {
    u64::from(first) | u64::from(second) << 32
}

/// `fields` are the start of a `bpf_attr`. Any descriptor that is returned closes on exec.
fn bpf(command: i32, fields: &[u64]) -> nix::Result<u32> {
    // SAFETY: the kernel reads only `fields`, and each address in them is of a live value of the
    // size that the command takes.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command, fields.as_ptr(), size_of_val(fields)) };
    Errno::result(result).map(|number| number as u32)
}
