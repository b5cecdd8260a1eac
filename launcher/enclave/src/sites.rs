//! Finding a file's `syscall` instructions, and the room to put a jump before each.
//!
//! The instruction has two bytes and a jump has five. So the jump replaces a neighbour, and a
//! *trampoline* runs the instructions that it displaced and calls the shim. A site that is in doubt
//! is left alone. Gramine logs it if it ever runs, and the launcher then stops the job.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use iced_x86::{
    ConstantOffsets, Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register,
};
use serde::{Deserialize, Serialize};

use crate::elf::{self, Code};

const SYSCALL: [u8; 2] = [0x0f, 0x05];
const JUMP_BYTES: usize = 5;
/// How many instructions may be displaced on either side of a site.
const REACH: usize = 8;
/// How much to decode on either side of a site that lies in no known function. A decoder that
/// starts inside an instruction finds the true boundaries within a few more.
const UNKNOWN_BYTES: u64 = 8192;
/// How many instructions on either side of such a site must be ones that programs have.
const NEIGHBOURS: usize = 64;

/// Positions are offsets in the file.
#[derive(Serialize, Deserialize)]
pub struct Site {
    /// Where the jump goes.
    pub position: u64,
    pub trampoline: Vec<u8>,
    pub references: Vec<Reference>,
}

/// Four bytes of a trampoline that hold the distance to something.
#[derive(Serialize, Deserialize)]
pub struct Reference {
    pub at: usize,
    /// The end of their instruction, from which the distance counts.
    pub from: usize,
    /// `None` for the word that holds the shim's address.
    pub target: Option<i64>,
}

struct Step {
    instruction: Instruction,
    constants: ConstantOffsets,
}

pub fn find(data: &[u8]) -> Vec<Site> {
    let mut functions = None;
    let mut sites = Vec::new();
    for code in elf::code(data) {
        let mut stretches: BTreeMap<(u64, u64), Vec<(u64, bool)>> = BTreeMap::new();
        for index in memchr::memmem::find_iter(&data[code.offsets.clone()], &SYSCALL) {
            let functions =
                functions.get_or_insert_with(|| elf::functions(data).unwrap_or_default());
            let (stretch, is_known) = surroundings(&code, functions, code.address + index as u64);
            let position = |address| code.offsets.start as u64 + (address - code.address);
            let found = stretches.entry((position(stretch.start), position(stretch.end)));
            found.or_default().push(((code.offsets.start + index) as u64, is_known));
        }
        let mut free_from = 0;
        for ((start, end), candidates) in stretches {
            let steps = decode(&data[start as usize..end as usize], start);
            let targets = steps.iter().map(|step| step.instruction.near_branch_target()).collect();
            for (position, is_known) in candidates {
                let Some(index) = system_call(&steps, position, is_known) else { continue };
                let Some(displaced) = room(&steps, index, &targets, free_from) else { continue };
                free_from = steps[displaced.end - 1].instruction.next_ip();
                sites.push(site(data, &steps[displaced]));
            }
        }
    }
    sites.sort_by_key(|site| site.position);
    sites
}

/// The addresses to decode for a candidate, and whether it lies in a known function.
fn surroundings(code: &Code, functions: &[Range<u64>], address: u64) -> (Range<u64>, bool) {
    let next = functions.partition_point(|function| function.start <= address);
    let own =
        next.checked_sub(1).map(|index| &functions[index]).filter(|f| f.start >= code.address);
    let code_end = code.address + code.offsets.len() as u64;
    let end = functions.get(next).map_or(code_end, |function| function.start.min(code_end));
    let start = own.map_or(code.address, |function| function.start);
    if own.is_some_and(|function| function.contains(&address)) {
        return (start..end, true);
    }
    (start.max(address.saturating_sub(UNKNOWN_BYTES))..end.min(address + UNKNOWN_BYTES), false)
}

fn decode(bytes: &[u8], position: u64) -> Vec<Step> {
    let mut decoder = Decoder::with_ip(64, bytes, position, DecoderOptions::NONE);
    let mut steps = Vec::new();
    while decoder.can_decode() {
        let instruction = decoder.decode();
        steps.push(Step { instruction, constants: decoder.get_constant_offsets(&instruction) });
    }
    steps
}

/// The index of the instruction at `position`, if it is surely a system call. Hand-written code
/// keeps tables among its instructions, and a jump in one of those would change a result.
fn system_call(steps: &[Step], position: u64, is_known: bool) -> Option<usize> {
    let index = steps.binary_search_by_key(&position, |step| step.instruction.ip()).ok()?;
    let is_usual = |step: &Step| is_usual(&step.instruction);
    let before = &steps[index.saturating_sub(NEIGHBOURS)..index];
    if is_known && before.iter().all(is_usual) {
        return Some(index);
    }
    // The last instruction may be cut short, or lead into the next function's padding.
    let mut after = steps[index..steps.len() - 1].iter().take(NEIGHBOURS);
    let is_prepared = before.iter().rev().take(2 * REACH).any(|s| sets_argument(&s.instruction));
    (is_prepared && before.iter().all(is_usual) && after.all(is_usual)).then_some(index)
}

/// About one random instruction in six is not.
fn is_usual(instruction: &Instruction) -> bool {
    use Mnemonic::{Enter, Hlt, Int1, Iretd, Lahf, Loope, Loopne, Retf, Sahf, Xlatb};
    let mnemonic = instruction.mnemonic();
    let is_rare = [Enter, Int1, Iretd, Lahf, Loope, Loopne, Retf, Sahf, Xlatb].contains(&mnemonic);
    let is_barred = instruction.is_privileged() && mnemonic != Hlt;
    !(instruction.is_invalid() || is_barred || is_rare)
}

/// A table of small numbers reads as usual instructions, but never as one of these.
fn sets_argument(instruction: &Instruction) -> bool {
    use Register::{EAX, EDI, EDX, ESI, RAX, RDI, RDX, RSI};
    [Mnemonic::Mov, Mnemonic::Lea, Mnemonic::Xor].contains(&instruction.mnemonic())
        && instruction.op0_kind() == OpKind::Register
        && [EAX, EDI, EDX, ESI, RAX, RDI, RDX, RSI].contains(&instruction.op0_register())
}

/// The instructions to displace. Nothing may jump into the middle of them.
fn room(
    steps: &[Step],
    call: usize,
    targets: &HashSet<u64>,
    free_from: u64,
) -> Option<Range<usize>> {
    let at = |index: usize| &steps[index].instruction;
    let joins =
        |first: usize| !targets.contains(&at(first).next_ip()) && at(first).ip() >= free_from;
    let goes_on = |index| at(index).flow_control() == FlowControl::Next || is_branch(at(index));
    let earlier = (call.saturating_sub(REACH)..call).rev().take_while(|i| goes_on(*i) && joins(*i));
    let starts: Vec<usize> = [call].into_iter().chain(earlier).collect();
    // A jump within one instruction is safe even from a branch that was not seen.
    if let Some(start) = starts.iter().find(|start| at(**start).len() >= JUMP_BYTES) {
        return Some(*start..call + 1);
    }
    let can_move = |index| goes_on(index) || at(index).flow_control() == FlowControl::Return;
    let follows = |index: usize| (index - 1 == call || goes_on(index - 1)) && joins(index - 1);
    let later = (call + 1..steps.len()).take(REACH).take_while(|i| can_move(*i) && follows(*i));
    [call].into_iter().chain(later).find_map(|last| {
        let fits = |start: &&usize| (at(last).next_ip() - at(**start).ip()) as usize >= JUMP_BYTES;
        Some(*starts.iter().find(fits)?..last + 1)
    })
}

fn is_branch(instruction: &Instruction) -> bool {
    instruction.is_jcc_short_or_near()
}

fn site(data: &[u8], displaced: &[Step]) -> Site {
    const JUMP: &[u8] = &[0xe9];
    const JUMP_THROUGH: &[u8] = &[0xff, 0x25];
    const LOAD_RCX: &[u8] = &[0x48, 0x8d, 0x0d];
    let position = displaced[0].instruction.ip();
    let end = displaced[displaced.len() - 1].instruction.next_ip();
    let mut site = Site { position, trampoline: Vec::new(), references: Vec::new() };
    for Step { instruction, constants } in displaced {
        let bytes = &data[instruction.ip() as usize..instruction.next_ip() as usize];
        if bytes == SYSCALL {
            // The shim returns to rcx, as the kernel does.
            if instruction.next_ip() == end {
                // Back in the function itself, an unwinder knows where it is.
                site.refer(LOAD_RCX, Some(end));
                site.refer(JUMP_THROUGH, None);
                return site;
            }
            site.trampoline.extend([LOAD_RCX, &6_u32.to_le_bytes()].concat());
            site.refer(JUMP_THROUGH, None);
        } else if is_branch(instruction) {
            let opcode = bytes[constants.immediate_offset() - 1];
            site.refer(&[0x0f, 0x80 | (opcode & 0x0f)], Some(instruction.near_branch_target()));
        } else {
            let start = site.trampoline.len();
            site.trampoline.extend(bytes);
            site.references.extend(instruction.is_ip_rel_memory_operand().then(|| Reference {
                at: start + constants.displacement_offset(),
                from: start + bytes.len(),
                target: Some(instruction.ip_rel_memory_address() as i64),
            }));
        }
    }
    site.refer(JUMP, Some(end));
    site
}

impl Site {
    /// Adds an instruction that ends with the distance to `target`.
    fn refer(&mut self, opcode: &[u8], target: Option<u64>) {
        self.trampoline.extend(opcode);
        let at = self.trampoline.len();
        self.trampoline.extend([0; 4]);
        self.references.push(Reference { at, from: at + 4, target: target.map(|n| n as i64) });
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::process::Command;

    use super::*;

    /// The sites in a library that is made of this assembly, which has no unwinding tables.
    fn sites_in(assembly: &str, table: &[u8]) -> usize {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("a.s"), format!("{assembly}\n.incbin \"table\"\n")).unwrap();
        fs::write(folder.path().join("table"), table).unwrap();
        let mut compiler = Command::new("cc");
        compiler.args(["-shared", "-nostdlib", "a.s"]).current_dir(&folder);
        assert!(compiler.status().unwrap().success());
        find(&fs::read(folder.path().join("a.out")).unwrap()).len()
    }

    #[test]
    fn every_call_that_objdump_sees_in_the_c_library_is_found() {
        for path in ["/lib/x86_64-linux-gnu/libc.so.6", "/lib64/ld-linux-x86-64.so.2"] {
            let listing = Command::new("objdump").args(["-d", path]).output().unwrap().stdout;
            let calls = memchr::memmem::find_iter(&listing, "\tsyscall").count();
            assert!(calls > 0);
            assert_eq!(find(&fs::read(path).unwrap()).len(), calls, "{path}");
        }
    }

    #[test]
    fn calls_are_found_without_unwinding_tables() {
        let as_in_go = "mov %rcx, %rsi; mov %rbx, %rdi; syscall; cmp $-4095, %rax; ret";
        let in_a_loop = "mov $1, %eax; 1: syscall; test %eax, %eax; js 1b; ret";
        assert_eq!(sites_in(&format!("{as_in_go}; {in_a_loop}"), &[]), 2);
    }

    #[test]
    fn a_call_with_no_room_for_a_jump_is_left_alone() {
        assert_eq!(sites_in("mov $1, %eax; 1: syscall; 2: js 1b; jz 2b; ret", &[]), 0);
    }

    #[test]
    fn a_table_among_the_code_is_left_alone() {
        let mut state = 1_u64;
        let mut random = || {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 56) as u8
        };
        let (mut keys, mut masks) = (Vec::new(), Vec::new());
        for _ in 0..500 {
            keys.extend((0..1000).map(|_| random()).chain([0xb8, 1, 0, 0, 0, 0x0f, 0x05]));
            masks.extend((0..1000).map(|_| random() % 6).chain(SYSCALL));
        }
        assert_eq!([sites_in("", &keys), sites_in("", &masks)], [0, 0]);
    }
}
