//! The access to the node that a confidential guest needs, and that users do not have by default.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use teesched_common::procfs;
use teesched_common::site::is_written;
use teesched_protocol::Limit;

const CAP_IPC_LOCK: u32 = 14;
/// KVM pins the firmware as well as the guest's memory.
const FIRMWARE_MIB: u64 = 16;

/// Checks that SEV can pin a guest of this size.
pub fn check_pinning(guest_mib: u64) -> Result<()> {
    if may_lock_any_amount() {
        return Ok(());
    }
    check_memlock(Limit::get(libc::RLIMIT_MEMLOCK)?.hard, guest_mib)
}

fn may_lock_any_amount() -> bool {
    let mask = procfs::status("self", "CapEff").and_then(|hex| u64::from_str_radix(&hex, 16).ok());
    mask.is_some_and(|mask| mask >> CAP_IPC_LOCK & 1 == 1)
}

fn check_memlock(limit_bytes: u64, guest_mib: u64) -> Result<()> {
    let (limit, needed) = (limit_bytes >> 20, guest_mib + FIRMWARE_MIB);
    ensure!(
        limit >= needed,
        "SEV locks all {needed} MiB of the guest in memory, and the limit is {limit} MiB; \
         set LimitMEMLOCK=infinity for slurmd, or raise `ulimit -l` outside Slurm"
    );
    Ok(())
}

pub fn open(path: &Path, inherited: &BTreeMap<PathBuf, RawFd>) -> Result<OwnedFd> {
    if let Some(inherited) = inherited.get(path) {
        // SAFETY: the plugin left it open for us, and nothing here closes it.
        return Ok(unsafe { BorrowedFd::borrow_raw(*inherited) }.try_clone_to_owned()?);
    }
    let file = File::options().read(true).write(is_written(path)).open(path).map_err(|error| {
        anyhow::anyhow!(
            "cannot open {}: {error}; use `srun --tee`, whose plugin opens it, or sudo",
            path.display()
        )
    })?;
    Ok(file.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_locked_memory_limit_must_cover_the_guest() {
        let refusal = check_memlock(8 << 20, 1024).unwrap_err().to_string();
        assert!(refusal.contains("1040 MiB") && refusal.contains("limit is 8 MiB"), "{refusal}");
        assert!(check_memlock(libc::RLIM_INFINITY, 1 << 20).is_ok());
    }
}
