//! Whether a program's loader and libraries are in the root. In doubt, they are.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use object::LittleEndian as Le;
use object::elf::{self, FileHeader64};
use object::read::elf::{Dyn, FileHeader, ProgramHeader};
use teesched_common::files;

use super::environment::Search;
use super::view::{Found, View};

/// Where the loaders of the common distributions look without being told.
const FOLDERS: &str =
    "/lib/x86_64-linux-gnu:/usr/lib/x86_64-linux-gnu:/lib64:/usr/lib64:/lib:/usr/lib";
/// musl's loader is itself each of these.
const IN_MUSL: [&str; 7] = ["c", "pthread", "rt", "m", "dl", "util", "xnet"];

#[derive(Default)]
struct Needs {
    loader: Option<String>,
    libraries: Vec<String>,
    /// RPATH and RUNPATH.
    folders: Vec<String>,
}

/// `None` unless it is a readable ELF file for x86-64.
fn needs(file: &Found) -> Option<Needs> {
    let data = &*files::read_bytes(&file.source, 1 << 30).ok()?;
    let header =
        FileHeader64::<Le>::parse(data).ok().filter(|h| h.e_machine(Le) == elf::EM_X86_64)?;
    let segments = header.program_headers(Le, data).ok()?;
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let loader = segments.iter().find_map(|segment| segment.interpreter(Le, data).ok()?).map(text);
    let entries = segments.iter().find_map(|segment| segment.dynamic(Le, data).ok()?);
    let entries = entries.unwrap_or_default().iter().take_while(|entry| entry.d_tag(Le) != 0);
    let values =
        |tag| entries.clone().filter(move |e| e.tag32(Le) == Some(tag)).map(|e| e.d_val(Le));
    let string = |offset: u64| {
        let address = values(elf::DT_STRTAB).next()?.checked_add(offset)?;
        let mut mapped = segments.iter().filter(|segment| segment.p_type(Le) == elf::PT_LOAD);
        let rest = mapped.find_map(|segment| {
            let at = address.checked_sub(segment.p_vaddr(Le))? as usize;
            segment.data(Le, data).ok()?.get(at..).filter(|rest| !rest.is_empty())
        })?;
        rest.split(|byte| *byte == 0).next().map(text)
    };
    let origin = file.path.parent()?.to_string_lossy();
    let expand = |text: String| text.replace("${ORIGIN}", &origin).replace("$ORIGIN", &origin);
    let lists = values(elf::DT_RPATH).chain(values(elf::DT_RUNPATH)).filter_map(string).map(expand);
    Some(Needs {
        loader,
        libraries: values(elf::DT_NEEDED).filter_map(string).map(expand).collect(),
        folders: lists.flat_map(|list| Search::of(&list).folders).collect(),
    })
}

/// The name of the CPU that an ELF header is for, unless the guest's is one.
pub fn foreign_cpu(head: &[u8]) -> Option<&'static str> {
    let bytes = [*head.get(18)?, *head.get(19)?];
    let is_big = head[5] == elf::ELFDATA2MSB;
    match if is_big { u16::from_be_bytes(bytes) } else { u16::from_le_bytes(bytes) } {
        elf::EM_X86_64 | elf::EM_386 => None,
        elf::EM_AARCH64 => Some("arm64"),
        elf::EM_ARM => Some("arm"),
        elf::EM_PPC64 => Some("ppc64"),
        elf::EM_RISCV => Some("riscv"),
        elf::EM_S390 => Some("s390x"),
        _ => Some("another CPU"),
    }
}

/// `search` is that of `LD_LIBRARY_PATH`.
pub fn check(view: &View, program: &Found, search: &Search) -> Result<()> {
    let Some(first) = needs(program) else { return Ok(()) };
    let Some(named) = first.loader.clone() else { return Ok(()) };
    let shown = program.path.display();
    let loader = view.find(&named)?.filter(Found::is_executable).with_context(|| {
        format!("the root has no executable {named}, the loader of {shown}; add it, or use a static program")
    })?;
    let is_musl = named.contains("ld-musl");
    let mut system = Search::of(FOLDERS).folders;
    system.extend(loader.path.parent().map(|folder| folder.to_string_lossy().into()));
    if is_musl {
        let listed = view.text("/etc/ld-musl-x86_64.path").unwrap_or_default();
        system.extend(listed.split([':', '\n']).chain(["/usr/local/lib"]).map(Into::into));
    }
    // Its paths are C strings.
    let cache = view.text("/etc/ld.so.cache").unwrap_or_default();
    let is_loader = |name: &str| {
        let stem = name.strip_prefix("lib").and_then(|rest| rest.split('.').next());
        Path::new(&named).ends_with(name) || (is_musl && stem.is_some_and(|s| IN_MUSL.contains(&s)))
    };

    let (mut seen, mut own) = (BTreeSet::new(), Vec::new());
    let mut ahead = std::collections::VecDeque::from([(program.path.clone(), first)]);
    while let Some((user, Needs { libraries, folders, .. })) = ahead.pop_front() {
        own.splice(..0, folders);
        for name in libraries.into_iter().filter(|n| !is_loader(n) && seen.insert(n.clone())) {
            let cached =
                cache.split('\0').filter_map(|path| path.strip_suffix(&format!("/{name}")));
            let cached: Vec<String> = cached.map(Into::into).collect();
            let folders = [&own[..], &search.folders, &cached, &system].concat();
            let usable = |found: Found| {
                let is_closed = std::fs::File::open(&found.source).is_err();
                Some((found.path.clone(), needs(&found).or(is_closed.then(Needs::default))?))
            };
            let mut library = view.find_in(&folders, &name)?.into_iter().find_map(usable);
            // $LIB and $PLATFORM are the loader's to fill in.
            if library.is_none() && (search.is_open || folders.iter().any(|f| f.contains('$'))) {
                library = view.find_anywhere(&name).into_iter().find_map(usable);
            }
            ensure!(
                library.is_some(),
                "the root has no {name} where the loader looks, and {} needs it; add the library",
                user.display()
            );
            ahead.extend(library);
        }
    }
    Ok(())
}
