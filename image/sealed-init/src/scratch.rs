//! Where the job's files are: in memory, or on an encrypted disk
//! (Documentation/admin-guide/device-mapper in Linux).

use std::ffi::{CString, c_char, c_long};
use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, chown};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::mount::MsFlags;
use nix::sys::statvfs::statvfs;
use teesched_bundle::bytes::Bytes;
use teesched_bundle::disk::BLOCK_BYTES;
use teesched_bundle::manifest::{TAG_BYTES, tags_mib};
use teesched_bundle::root::USER;
use teesched_guest::system;
use teesched_protocol::sealed::disk;

use crate::SCRATCH;
use crate::disks::buffered;
use crate::mapper::Device;

/// Memory that files may not take, so that init can still seal the result.
const RESERVE_KIB: u64 = 32 << 10;

pub fn free_bytes() -> Result<u64> {
    Ok(statvfs(SCRATCH).map(|space| space.blocks_available() * space.fragment_size())?)
}

/// `needed` is the size of the encrypted inputs.
pub fn mount(disk_mib: Option<u32>, needed: u64) -> Result<()> {
    let (scratch, flags) = (Path::new(SCRATCH), MsFlags::MS_NOSUID | MsFlags::MS_NODEV);
    if let Some(mib) = disk_mib {
        // Blocks that were never written cannot be read, so nothing may be read ahead.
        let options = "noinit_itable,inode_readahead_blks=0,no_prefetch_block_bitmaps,errors=panic";
        system::mount(&encrypted_disk(mib)?, scratch, "ext4", flags, options)?;
    } else {
        let kib = system::memory_kib("MemAvailable").context("cannot tell the guest's memory")?;
        let kib = kib.saturating_sub(RESERVE_KIB).max(1);
        system::mount("tmpfs", scratch, "tmpfs", flags, &format!("size={kib}k,nr_inodes=0"))?;
    }
    let room = free_bytes()?;
    ensure!(
        needed <= room,
        "the inputs take {} MiB, and the guest has room for {}; raise --mem, or seal the job with \
         a larger --scratch",
        needed.div_ceil(1 << 20),
        room >> 20
    );
    Ok(chown(scratch, Some(USER), Some(USER))?)
}

/// Loads the disk's drivers, and returns a disk in memory for its tags. All of that memory is taken
/// now, so that no later write can fail for want of it.
fn disk_for_tags(mib: u32) -> Result<&'static str> {
    const DEVICE: &str = "/dev/ram0";
    let kib = u64::from(mib) << 10;
    let options = CString::new(format!("rd_nr=1 rd_size={kib}"))?;
    system::load_modules_with("scratch", |name| if name == "brd" { &options } else { c"" })?;
    ensure!(
        system::memory_kib("MemAvailable").is_some_and(|free| free >= kib + RESERVE_KIB),
        "the guest has too little memory for the {mib} MiB of its scratch disk's tags; raise --mem"
    );
    let (mut device, zeros) = (File::options().write(true).open(DEVICE)?, vec![0; 1 << 20]);
    (0..mib).try_for_each(|_| device.write_all(&zeros).and_then(|()| device.sync_data()))?;
    Ok(DEVICE)
}

/// An empty ext4 under AES-GCM, with a key that never leaves this guest. Nor does any block's nonce
/// or tag, so only the last copy of a block can be read. The host holds nothing but ciphertext.
fn encrypted_disk(mib: u32) -> Result<String> {
    let (tags, sectors) = (disk_for_tags(tags_mib(mib))?, u64::from(mib) << 11);
    // dm-integrity would take its size from the host.
    let sized = Device::create("sized", false)?;
    sized.map(sectors, "linear", &format!("{} 0", buffered(disk::SCRATCH, true)?))?;
    let options = format!("3 block_size:4096 journal_sectors:1024 meta_device:{tags}");
    let tagged = Device::create("tags", false)?;
    tagged.map(sectors, "integrity", &format!("{} 0 {TAG_BYTES} D {options}", sized.path))?;

    let (plain, key) = (Device::create("scratch", false)?, Bytes::<32>::random()?);
    let options = format!("2 integrity:{TAG_BYTES}:aead sector_size:4096");
    plain.map(
        sectors,
        "crypt",
        &format!("capi:gcm(aes)-random {key} 0 {} 0 {options}", tagged.path),
    )?;
    format(&plain.path, sectors * 512)?;
    let log = File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg")?;
    let records: Vec<String> = std::iter::from_fn(|| next_record(&log)).collect();
    let count = |fault: &str| records.iter().filter(|record| record.contains(fault)).count();
    // A record starts with its priority and its number.
    let is_whole = records.first().is_some_and(|first| first.split(',').nth(1) == Some("0"));
    // Otherwise a host could use up the kernel's allowance now, and hide a fault later.
    ensure!(
        is_whole && count(RESIZED) == 0 && FAULTS.map(count).iter().all(|&n| n < BURST),
        "the scratch disk is failing"
    );
    LOG.get_or_init(|| log);
    Ok(plain.path)
}

unsafe extern "C" {
    fn make_ext4(device: *const c_char, blocks: u64) -> c_long;
}

fn format(device: &str, bytes: u64) -> Result<()> {
    // The first blocks are read before they are written.
    let mut start = File::options().write(true).open(device)?;
    start.write_all(&vec![0; 1 << 20]).and_then(|()| start.sync_all())?;
    let name = CString::new(device)?;
    // SAFETY: the name outlives the call.
    let error = unsafe { make_ext4(name.as_ptr(), bytes / BLOCK_BYTES) };
    ensure!(error == 0, "cannot format the scratch disk (error {error}); check the node's TMPDIR");
    Ok(())
}

/// How the kernel reports a changed or old block, a failed request and a failure to keep a tag, and
/// how many of each it reports in five seconds.
const FAULTS: [&str; 3] = ["AEAD ERROR", " error, dev ", "integrity: Error on"];
const BURST: usize = 10;
/// A request past a disk's new end fails with neither message. This one has no allowance.
const RESIZED: &str = "new size: ";

/// The kernel's log from the time at which the scratch disk was ready.
static LOG: std::sync::OnceLock<File> = std::sync::OnceLock::new();

/// The next record. Those that were overwritten are taken for a fault.
fn next_record(mut log: &File) -> Option<String> {
    let mut record = [0; 8192];
    match log.read(&mut record) {
        Ok(count) => Some(String::from_utf8_lossy(&record[..count]).into()),
        Err(error) => (error.kind() == ErrorKind::BrokenPipe).then(|| RESIZED.into()),
    }
}

/// A script may ignore a failed read or write, so a job whose disk failed has no result.
pub fn check() -> Result<(), &'static str> {
    let Some(log) = LOG.get() else { return Ok(()) };
    let is_fault =
        |record: String| FAULTS.iter().chain(&[RESIZED]).any(|fault| record.contains(fault));
    if std::iter::from_fn(|| next_record(log)).any(is_fault) {
        return Err("the scratch disk was changed, or the node has no room for it");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_scratch_disk_of_any_size_passes_e2fsck() {
        for bytes in [64 << 20, (129 << 20) + 4096, 300 << 30] {
            let disk = tempfile::NamedTempFile::new().unwrap();
            disk.as_file().set_len(bytes).unwrap();
            super::format(disk.path().to_str().unwrap(), bytes).unwrap();
            let mut check = std::process::Command::new("/sbin/e2fsck");
            let done = check.arg("-fn").arg(disk.path()).output().unwrap();
            let said = String::from_utf8_lossy(&done.stdout);
            assert!(done.status.success() && !said.contains('?'), "{said}");
        }
    }
}
