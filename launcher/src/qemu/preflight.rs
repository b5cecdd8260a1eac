//! What must hold before a guest starts. Nothing here falls back to a weaker guest.

use std::fs::{self, File};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use teesched_core::site::Tee;

use super::machine::Machine;
use crate::command::system_program;
use crate::host::Host;
use crate::job::Job;
use crate::limits::Limit;

const CAP_IPC_LOCK: u32 = 14;
/// KVM pins the firmware as well as the guest's memory.
const FIRMWARE_MIB: u64 = 16;

pub type Devices = Vec<(PathBuf, OwnedFd)>;

/// Returns the devices that QEMU needs, open.
pub fn check(job: &Job, machine: &Machine, host: &Host) -> Result<Devices> {
    if let Some((tee, why)) = machine.tee.and_then(|tee| Some((tee, host.obstacle(tee)?))) {
        bail!(
            "this node cannot run {} guests: {why}; the job was not started. \
             `teesched doctor` shows what the node has",
            tee.name().to_uppercase()
        );
    }
    system_program(&machine.binary)?;
    if let Some(firmware) = &machine.firmware {
        ensure!(
            firmware.is_file(),
            "the firmware {} is missing; install OVMF built for this TEE, or set `qemu.firmware`",
            firmware.display()
        );
    }
    if let Some(tee) = machine.tee {
        check_version(tee, &version(&machine.binary)?)?;
        if matches!(tee, Tee::Sev | Tee::SevEs) && !may_lock_any_amount() {
            check_memlock(Limit::get(libc::RLIMIT_MEMLOCK)?.hard, machine.mem_mib)?;
        }
    }
    job.platform.devices().into_iter().map(|path| Ok((path.clone(), open(job, &path)?))).collect()
}

pub fn version(binary: &Path) -> Result<String> {
    let read = || {
        let output = Command::new(binary).arg("--version").env_clear().output().ok()?;
        let text = String::from_utf8(output.stdout).ok()?;
        Some(text.split_once("version ")?.1.split_whitespace().next()?.into())
    };
    read().with_context(|| format!("{} gives no version; check that it is QEMU", binary.display()))
}

fn check_version(tee: Tee, found: &str) -> Result<()> {
    // SEV is older than 6.2, but measuring the kernel with it is not.
    let needed = match tee {
        Tee::Tdx => [10, 1],
        Tee::SevSnp => [9, 1],
        _ => [6, 2],
    };
    let numbers: Vec<u32> = found.split('.').map_while(|part| part.parse().ok()).collect();
    ensure!(
        numbers.as_slice() >= needed.as_slice(),
        "{} needs QEMU {}.{} or later, and this is {found}; upgrade it, or set `qemu.binary`",
        tee.name(),
        needed[0],
        needed[1]
    );
    Ok(())
}

fn may_lock_any_amount() -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    let mask = mask.and_then(|hex| u64::from_str_radix(hex.trim(), 16).ok());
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

fn open(job: &Job, path: &Path) -> Result<OwnedFd> {
    if let Some(inherited) = job.order.as_ref().and_then(|order| order.devices.get(path)) {
        // SAFETY: the plugin left it open for us, and nothing here closes it.
        return Ok(unsafe { BorrowedFd::borrow_raw(*inherited) }.try_clone_to_owned()?);
    }
    let file = File::options().read(true).write(true).open(path).map_err(|error| {
        anyhow::anyhow!(
            "cannot open {}: {error}; use `srun --tee`, whose plugin opens it as root",
            path.display()
        )
    })?;
    Ok(file.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_qemu_is_refused_with_the_version_needed() {
        let refusal = |tee, found| check_version(tee, found).err().map(|e| e.to_string());
        assert!(refusal(Tee::SevSnp, "7.2.22").unwrap().contains("needs QEMU 9.1"));
        assert!(refusal(Tee::Tdx, "10.0.2").unwrap().contains("needs QEMU 10.1"));
        assert_eq!(refusal(Tee::SevSnp, "10.0.2"), None);
        assert_eq!(refusal(Tee::SevEs, "6.2.0"), None);
    }

    #[test]
    fn the_locked_memory_limit_must_cover_the_guest() {
        let refusal = check_memlock(8 << 20, 1024).unwrap_err().to_string();
        assert!(refusal.contains("1040 MiB") && refusal.contains("limit is 8 MiB"), "{refusal}");
        assert!(check_memlock(libc::RLIM_INFINITY, 1 << 20).is_ok());
    }
}
