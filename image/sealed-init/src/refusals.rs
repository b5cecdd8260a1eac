//! Counting the system calls that fail with ENOSPC, and each SIGBUS. Neither tmpfs nor ext4 keeps a
//! count, so BPF programs on two tracepoints do (include/uapi/linux/bpf.h in Linux).

use std::sync::OnceLock;

use anyhow::{Context, Result};
use nix::errno::Errno;

const MAP_CREATE: i32 = 0;
const MAP_LOOKUP: i32 = 1;
const PROGRAM_LOAD: i32 = 5;
const TRACEPOINT_OPEN: i32 = 17;
const ARRAY: u32 = 2;
const RAW_TRACEPOINT: u32 = 17;

const READ_KERNEL: u32 = 113;
/// Where `pt_regs` has the call's number. After `rt_sigreturn`, which has no result, that is -1.
const ORIG_AX: u32 = 120;

/// The place after those of the system calls. A write through a mapping has no call to fail.
pub const BUS_ERROR: i64 = 512;
/// By the call's number.
pub type Counts = [u32; BUS_ERROR as usize + 1];

/// The descriptor of the map that holds the counts.
static COUNTS: OnceLock<u32> = OnceLock::new();

/// Starts to watch, for as long as the guest lives.
pub fn watch() -> Result<()> {
    let start = || {
        // One value, under a key of 4 bytes.
        let map = bpf(MAP_CREATE, &[pair(ARRAY, 4), pair(size_of::<Counts>() as u32, 1)])?;
        for (tracepoint, choice) in [(c"sys_exit", REFUSED), (c"signal_generate", SIGNALLED)] {
            let code = [choice, &count(map)].concat();
            let header = pair(RAW_TRACEPOINT, code.len() as u32);
            let loaded =
                bpf(PROGRAM_LOAD, &[header, code.as_ptr() as u64, c"GPL".as_ptr() as u64])?;
            bpf(TRACEPOINT_OPEN, &[tracepoint.as_ptr() as u64, loaded.into()])?;
        }
        nix::Result::Ok(map)
    };
    let map = start()
        .context("this kernel cannot watch for failed writes; build the image from Debian's")?;
    COUNTS.get_or_init(|| map);
    Ok(())
}

pub fn counts() -> Result<Counts> {
    let (map, key) = (*COUNTS.get().context("nothing watches")?, 0_u32);
    let mut counts: Counts = [0; BUS_ERROR as usize + 1];
    bpf(MAP_LOOKUP, &[map.into(), &raw const key as u64, &raw mut counts as u64])?;
    Ok(counts)
}

/// A program's first half puts a place in r2, or skips the 6 steps that count.
const REFUSED: &[u64] = &[
    step(0x79, 0x12, 8, 0),                     // r2 = the call's result
    step(0x55, 0x02, 14, -libc::ENOSPC as u32), // if r2 != -ENOSPC, skip
    step(0x79, 0x13, 0, 0),                     // r3 = the caller's registers
    step(0x07, 0x03, 0, ORIG_AX),               // r3 += ORIG_AX
    step(0xbf, 0xa1, 0, 0),                     // r1 = the stack's top
    step(0x07, 0x01, 0, -8_i32 as u32),         // r1 -= 8
    step(0xb7, 0x02, 0, 8),                     // r2 = 8
    step(0x85, 0x00, 0, READ_KERNEL),           // copy r2 bytes from r3 to r1
    step(0x79, 0xa2, -8, 0),                    // r2 = that copy
    step(0x35, 0x02, 6, BUS_ERROR as u32),      // if r2 is no call's number, skip
];
const SIGNALLED: &[u64] = &[
    step(0x79, 0x12, 0, 0),                   // r2 = the signal
    step(0x55, 0x02, 7, libc::SIGBUS as u32), // if r2 != SIGBUS, skip
    step(0xb7, 0x02, 0, BUS_ERROR as u32),    // r2 = BUS_ERROR
];

fn count(map: u32) -> [u64; 8] {
    [
        step(0x67, 0x02, 0, 2),   // r2 *= 4
        step(0x18, 0x21, 0, map), // r1 = the counts' address,
        0,                        // which takes two steps
        step(0x0f, 0x21, 0, 0),   // r1 += r2
        step(0xb7, 0x02, 0, 1),   // r2 = 1
        step(0xc3, 0x21, 0, 0),   // *r1 += r2, atomically
        step(0xb7, 0x00, 0, 0),   // r0 = 0
        step(0x95, 0x00, 0, 0),   // return
    ]
}

const fn step(code: u8, registers: u8, offset: i16, constant: u32) -> u64 {
    code as u64 | (registers as u64) << 8 | (offset as u16 as u64) << 16 | (constant as u64) << 32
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
