//! A kernel and its modules, as a distribution lays them out.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use memchr::memmem;
use teesched_common::files;
use teesched_image::MAX_FILE_BYTES;
use walkdir::WalkDir;

use crate::package::run;

/// Locks need `PIDFD_THREAD`, from 6.9, and a sealed root needs dm-verity's `panic_on_error`.
const OLDEST: [u32; 2] = [6, 12];
/// What an init cannot do without, and no module gives.
const NEEDED: [&str; 7] =
    ["BLK_DEV_INITRD", "DEVTMPFS", "INET", "SECCOMP_FILTER", "TMPFS", "UNIX", "UNIX98_PTYS"];

pub struct Kernel {
    pub version: String,
    pub packed: Vec<u8>,
    modules: BTreeMap<String, PathBuf>,
    built_in: BTreeSet<String>,
}

impl Kernel {
    pub fn newest_in(root: &Path) -> Result<Self> {
        let parents = ["lib/modules", "usr/lib/modules"].map(|up| fs::read_dir(root.join(up)));
        let found = parents.into_iter().flatten().flatten().flatten().filter_map(|entry| {
            let version = entry.file_name().into_string().ok()?;
            let places =
                |name| [root.join(format!("boot/{name}-{version}")), entry.path().join(name)];
            let [image, config] =
                ["vmlinuz", "config"].map(|name| places(name).into_iter().find(|p| p.is_file()));
            Some((numbers(&version), version, entry.path(), image?, config))
        });
        let (numbers, version, folder, image, config) = found.max().with_context(|| {
            let needs = "it needs boot/vmlinuz-VERSION and lib/modules/VERSION";
            format!("{} holds no kernel; {needs}", root.display())
        })?;
        ensure!(
            numbers >= OLDEST.into(),
            "Linux {version} is too old for a guest; use 6.12 or later"
        );
        let packed = files::read_bytes(&image, MAX_FILE_BYTES)?;
        // The header's mark, and its flag for 64 bits (Documentation/arch/x86/boot.rst).
        ensure!(
            packed.len() > 0x250 && packed[0x202..0x206] == *b"HdrS" && packed[0x236] & 1 == 1,
            "{} is not an x86 kernel; use one for amd64",
            image.display()
        );
        if let Some(config) = config {
            let config = files::read_text(&config, MAX_FILE_BYTES)?;
            if let Some(name) =
                NEEDED.iter().find(|n| !config.contains(&format!("\nCONFIG_{n}=y\n")))
            {
                bail!("Linux {version} was built without CONFIG_{name}=y; use a general kernel");
            }
        }
        let paths = WalkDir::new(&folder).sort_by_file_name().into_iter().flatten();
        let modules = paths.filter_map(|entry| {
            let name = entry.file_name().to_str().filter(|name| name.contains(".ko"))?;
            Some((module_name(name), entry.into_path()))
        });
        let built_in = files::read_text(&folder.join("modules.builtin"), MAX_FILE_BYTES)?;
        let built_in = built_in.lines().filter_map(|path| path.rsplit('/').next()).map(module_name);
        Ok(Self { version, packed, modules: modules.collect(), built_in: built_in.collect() })
    }

    /// The kernel as ELF, if QEMU can boot that.
    pub fn unpacked(&self) -> Result<Option<Vec<u8>>> {
        let number = |at: usize| {
            self.packed[at..].first_chunk().map_or(0, |bytes| u32::from_le_bytes(*bytes) as usize)
        };
        let start = (usize::from(self.packed[0x1f1]) + 1) * 512 + number(0x248);
        let payload = self.packed.get(start..start + number(0x24c)).filter(|bytes| bytes.len() > 4);
        let payload = payload.context("the kernel's file is cut short; get it again")?;
        // The last four bytes are the unpacked size, which only gzip counts as its own.
        let elf = match unpacker(payload) {
            Some("gzip") => unpack("gzip", payload)?,
            Some(program) => unpack(program, &payload[..payload.len() - 4])?,
            None => return Ok(None),
        };
        // An ELF note of Xen's, type 18, is the entry point by which QEMU boots it.
        Ok(memmem::find(&elf, b"\x12\0\0\0Xen\0").map(|_| elf))
    }

    pub fn has(&self, module: &str) -> bool {
        self.modules.contains_key(module) || self.has_built_in(module)
    }

    pub fn has_built_in(&self, module: &str) -> bool {
        self.built_in.contains(module)
    }

    /// The first of these modules that it has not.
    pub fn lacks<'a>(&self, modules: &'a str) -> Option<&'a str> {
        modules.split(' ').find(|module| !self.has(module))
    }

    /// The modules that are not built in, each after those that it depends on.
    pub fn modules(&self, names: &[&str]) -> Result<Vec<(String, Vec<u8>)>> {
        let mut ordered = Vec::new();
        names.iter().try_for_each(|name| self.add(name, &mut ordered)).map(|()| ordered)
    }

    fn add(&self, name: &str, ordered: &mut Vec<(String, Vec<u8>)>) -> Result<()> {
        if self.has_built_in(name) || ordered.iter().any(|(added, _)| added == name) {
            return Ok(());
        }
        let unusable = || format!("the kernel's module {name} is missing or damaged; get it again");
        let mut content = fs::read(self.modules.get(name).with_context(unusable)?)?;
        if let Some(program) = unpacker(&content) {
            content = unpack(program, &content)?;
        }
        ensure!(content.starts_with(b"\x7fELF"), unusable());
        let field = b"\0depends=";
        let rest = memmem::find(&content, field).map_or(&[][..], |at| &content[at + field.len()..]);
        let depends = String::from_utf8_lossy(&rest[..memchr::memchr(0, rest).unwrap_or(0)]);
        for needed in depends.split_terminator(',') {
            self.add(&module_name(needed), ordered)?;
        }
        ordered.push((name.into(), content));
        Ok(())
    }
}

fn numbers(version: &str) -> Vec<u32> {
    version.split(|c: char| !c.is_ascii_digit()).filter_map(|digits| digits.parse().ok()).collect()
}

fn module_name(file_name: &str) -> String {
    file_name.split('.').next().unwrap_or_default().replace('-', "_")
}

fn unpacker(content: &[u8]) -> Option<&'static str> {
    let marks = [("xz", &b"\xfd7zXZ"[..]), ("gzip", b"\x1f\x8b"), ("zstd", b"\x28\xb5\x2f\xfd")];
    marks.into_iter().find(|(_, mark)| content.starts_with(mark)).map(|(program, _)| program)
}

fn unpack(program: &str, content: &[u8]) -> Result<Vec<u8>> {
    let mut input = tempfile::tempfile()?;
    input.write_all(content).and_then(|()| input.rewind())?;
    run(Command::new(program).args(["--decompress", "--stdout"]).stdin(input))
}
