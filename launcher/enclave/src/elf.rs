//! Reading an ELF file: what to load, and where its code and functions are.

use std::ops::Range;
use std::os::fd::RawFd;
use std::path::PathBuf;

use bytemuck::Zeroable;
use gimli::{BaseAddresses, CieOrFde, EhFrame, UnwindSection};
use memmap2::Mmap;
use nix::errno::Errno;
use object::LittleEndian as Le;
use object::elf::{self, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};

use crate::paths;
use crate::wire::{Image, MAX_SEGMENTS, Segment};

/// A whole file. Mapping it moves no position, and unmapping it drops no lock.
pub fn contents(number: RawFd) -> nix::Result<Mmap> {
    // SAFETY: it is only read. If it shrinks meanwhile the twin dies, as the program itself would.
    unsafe { Mmap::map(number) }.map_err(|error| Errno::try_from(error).unwrap_or(Errno::EIO))
}

/// `None` for any file but one for x86-64.
fn header(data: &[u8]) -> Option<&FileHeader64<Le>> {
    let header = FileHeader64::<Le>::parse(data).ok()?;
    (header.is_little_endian() && header.e_machine(Le) == elf::EM_X86_64).then_some(header)
}

/// How to load a program, and its interpreter if it has one.
pub fn program(data: &[u8]) -> Option<(Image, Option<PathBuf>)> {
    let header = header(data).filter(|h| [elf::ET_EXEC, elf::ET_DYN].contains(&h.e_type(Le)))?;
    let parts = header.program_headers(Le, data).ok()?;
    let loads = parts.iter().filter(|p| p.p_type(Le) == elf::PT_LOAD && p.p_memsz(Le) > 0);
    let rights =
        [(elf::PF_R, libc::PROT_READ), (elf::PF_W, libc::PROT_WRITE), (elf::PF_X, libc::PROT_EXEC)];
    let segment = |part: &elf::ProgramHeader64<Le>| Segment {
        address: part.p_vaddr(Le),
        offset: part.p_offset(Le),
        file_size: part.p_filesz(Le),
        size: part.p_memsz(Le),
        protection: rights.iter().filter(|r| part.p_flags(Le) & r.0 != 0).map(|r| r.1 as u64).sum(),
    };
    let mut segments: Vec<Segment> = loads.map(segment).collect();
    segments.sort_by_key(|segment| segment.address);
    if !(1..=MAX_SEGMENTS).contains(&segments.len()) {
        return None;
    }
    let within =
        |s: &Segment| header.e_phoff(Le).checked_sub(s.offset).filter(|n| *n < s.file_size);
    let mut image = Image {
        is_movable: (header.e_type(Le) == elf::ET_DYN).into(),
        entry: header.e_entry(Le),
        headers: segments.iter().find_map(|s| Some(s.address + within(s)?)).unwrap_or(0),
        header_count: parts.len() as u64,
        segment_count: segments.len() as u64,
        ..Image::zeroed()
    };
    image.segments[..segments.len()].copy_from_slice(&segments);
    let interpreter = parts.iter().find_map(|part| part.interpreter(Le, data).ok()?);
    Some((image, interpreter.map(|name| paths::received(name).into())))
}

/// A stretch of a file that holds instructions.
pub struct Code {
    pub offsets: Range<usize>,
    pub address: u64,
}

pub fn code(data: &[u8]) -> Vec<Code> {
    let Some(header) = header(data) else { return Vec::new() };
    let stretch = |(offset, size): (u64, u64), address| {
        let offsets = offset as usize..offset.checked_add(size)? as usize;
        data.get(offsets.clone()).map(|_| Code { offsets, address })
    };
    // Sections are exact. An executable segment may hold constants too.
    let sections = header.section_headers(Le, data).unwrap_or_default();
    if sections.is_empty() {
        let parts = header.program_headers(Le, data).unwrap_or_default().iter();
        let runs = parts.filter(|p| p.p_type(Le) == elf::PT_LOAD && p.p_flags(Le) & elf::PF_X != 0);
        return runs.filter_map(|p| stretch(p.file_range(Le), p.p_vaddr(Le))).collect();
    }
    let runs = sections.iter().filter(|s| s.sh_flags(Le) & u64::from(elf::SHF_EXECINSTR) != 0);
    runs.filter_map(|s| stretch(s.file_range(Le)?, s.sh_addr(Le))).collect()
}

/// The addresses of the functions that have unwinding tables, in order.
pub fn functions(data: &[u8]) -> Option<Vec<Range<u64>>> {
    let sections = header(data)?.sections(Le, data).ok()?;
    let (_, section) = sections.section_by_name(Le, b".eh_frame")?;
    let tables = EhFrame::new(section.data(Le, data).ok()?, gimli::LittleEndian);
    let bases = BaseAddresses::default().set_eh_frame(section.sh_addr(Le));
    let (mut entries, mut found) = (tables.entries(&bases), Vec::new());
    while let Ok(Some(entry)) = entries.next() {
        let CieOrFde::Fde(partial) = entry else { continue };
        if let Ok(function) = partial.parse(EhFrame::cie_from_offset) {
            // A signal's return code is described from one byte before its start.
            let start = function.initial_address() + u64::from(function.is_signal_trampoline());
            found.push(start..function.end_address());
        }
    }
    found.sort_by_key(|function| function.start);
    Some(found)
}
