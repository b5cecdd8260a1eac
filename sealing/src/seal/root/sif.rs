//! Unpacking an Apptainer image. The layout is that of pkg/sif in apptainer/sif.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Output;

use anyhow::{Result, bail, ensure};

use crate::seal::tools::{run_unless, tool};

const HEADER_BYTES: usize = 128;
const DESCRIPTOR_BYTES: usize = 585;
// Kinds of descriptor.
const PARTITION: u32 = 0x4004;
const OCI_INDEX: u32 = 0x400a;
// Kinds of partition.
const PRIMARY_SYSTEM: u32 = 2;
const OVERLAY: u32 = 4;
/// From the code `01` on.
const ARCHITECTURES: &str =
    "386 amd64 arm arm64 ppc64 ppc64le mips mipsle mips64 mips64le s390x riscv64";
const REBUILD: &str = "make a plain SIF with `apptainer build`";

fn number<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes[at + index])
}

/// Where the root's squashfs starts, if the file is a SIF or a bare squashfs.
pub fn find_squashfs(file: &File) -> Result<Option<u64>> {
    let mut header = [0; HEADER_BYTES];
    if file.read_exact_at(&mut header, 0).is_err() || !header[32..].starts_with(b"SIF_MAGIC") {
        return Ok(header.starts_with(b"hsqs").then_some(0));
    }
    let [count, start] = [88, 96].map(|at| u64::from_le_bytes(number(&header, at)));
    let descriptors = (0..count.min(4096)).map_while(|index| {
        let mut descriptor = [0; DESCRIPTOR_BYTES];
        let at = start.checked_add(index * DESCRIPTOR_BYTES as u64)?;
        file.read_exact_at(&mut descriptor, at).ok().map(|()| descriptor)
    });
    let used: Vec<_> = descriptors.filter(|descriptor| descriptor[4] != 0).collect();
    let word = |descriptor: &[u8], at| u32::from_le_bytes(number(descriptor, at));
    let partition = |kind| used.iter().find(|d| word(*d, 0) == PARTITION && word(*d, 205) == kind);
    ensure!(
        used.iter().all(|descriptor| word(descriptor, 0) != OCI_INDEX),
        "it is an OCI-SIF; make a plain SIF with `singularity pull --no-oci`, or give the OCI image"
    );
    ensure!(partition(OVERLAY).is_none(), "it has an overlay; {REBUILD}");
    let Some(root) = partition(PRIMARY_SYSTEM) else {
        bail!("it holds no root file system; copy it again, or {REBUILD}");
    };
    match word(root, 201) {
        1 => {}
        2 => bail!("its root is ext3, not squashfs; {REBUILD}"),
        5 | 6 => bail!("it is encrypted; {REBUILD}, and give any secret program as an input"),
        _ => bail!("its root is not a squashfs; {REBUILD}"),
    }
    let code = String::from_utf8_lossy(&root[209..211]).parse::<usize>().ok();
    if let Some(name) = code.and_then(|code| ARCHITECTURES.split(' ').nth(code.checked_sub(1)?)) {
        ensure!(["amd64", "386"].contains(&name), "it is for {name}; build it for amd64 (x86-64)");
    }
    let [offset, size] = [17, 25].map(|at| u64::from_le_bytes(number(root, at)));
    ensure!(
        offset.saturating_add(size) <= file.metadata()?.len(),
        "it is cut short; copy it again"
    );
    Ok(Some(offset))
}

pub fn unpack(path: &Path, offset: u64, tree: &Path) -> Result<()> {
    // The guest opens no device in a root, so none is missed.
    let only_devices = |output: &Output| {
        let said = String::from_utf8_lossy(&output.stderr);
        let mut lines = said.lines().filter(|line| !line.is_empty());
        output.status.code() == Some(2) && lines.all(|line| line.contains(" device "))
    };
    let mut command = tool("unsquashfs", "squashfs-tools")?;
    command.args("-no-xattrs -no-progress -data-queue 32 -frag-queue 32 -offset".split(' '));
    command.arg(offset.to_string()).arg("-dest").args([tree, path]);
    run_unless(&mut command, only_devices).map(drop)
}
