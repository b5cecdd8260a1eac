//! Finding the root in an Apptainer image. The layout is that of pkg/sif in apptainer/sif.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};

const HEADER_BYTES: usize = 128;
const DESCRIPTOR_BYTES: usize = 585;
const PARTITION: u32 = 0x4004;
const SQUASHFS: u32 = 1;
const PRIMARY_SYSTEM: u32 = 2;
const AMD64: &[u8] = b"02";

fn number<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes[at + index])
}

/// Copies the image's squashfs, unchanged.
pub fn extract(path: &Path, to: &Path) -> Result<()> {
    let mut file = File::open(path)?;
    let mut header = [0; HEADER_BYTES];
    ensure!(
        file.read_exact(&mut header).is_ok() && header[32..].starts_with(b"SIF_MAGIC"),
        "it is not a SIF image; give a directory, an OCI layout or a SIF"
    );
    let [count, start] = [88, 96].map(|at| u64::from_le_bytes(number(&header, at)));
    let descriptors = (0..count.min(4096)).map_while(|index| {
        let mut descriptor = [0; DESCRIPTOR_BYTES];
        let at = start.checked_add(index * DESCRIPTOR_BYTES as u64)?;
        file.read_exact_at(&mut descriptor, at).ok().map(|()| descriptor)
    });
    let word = |descriptor: &[u8], at| u32::from_le_bytes(number(descriptor, at));
    let partitions: Vec<_> = descriptors.filter(|d| d[4] != 0 && word(d, 0) == PARTITION).collect();
    let [root] = partitions[..] else {
        anyhow::bail!(
            "it must hold one file system and no overlay; rebuild it with `apptainer build`"
        );
    };
    ensure!(
        word(&root, 201) == SQUASHFS && word(&root, 205) == PRIMARY_SYSTEM,
        "its root is encrypted, or not a squashfs; rebuild it with `apptainer build`"
    );
    ensure!(root[209..].starts_with(AMD64), "it is not for x86-64; build it for amd64");
    let [offset, size] = [17, 25].map(|at| u64::from_le_bytes(number(&root, at)));
    file.seek(SeekFrom::Start(offset)).context("it is damaged; copy it again")?;
    let copied = io::copy(&mut file.take(size), &mut File::create(to)?)?;
    ensure!(copied == size, "it is cut short; copy it again");
    Ok(())
}
