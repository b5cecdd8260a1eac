//! Acting for a process of the guest.
//!
//! An ordinary user's job has the server's own identity, so the node's kernel applies every rule.
//! Root's job may become other users, whose rights the guest's kernel has checked.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;

use nix::sched::{CloneFlags, unshare};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{geteuid, setfsgid, setfsuid};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use virtiofsd::filesystem::Context;
use virtiofsd::soft_idmap::Id;

thread_local! {
    static OWN_UMASK: nix::Result<()> = unshare(CloneFlags::CLONE_FS);
}

/// Makes a file as the caller. The node applies the umask, since a default ACL overrides it.
pub fn creating<T>(
    caller: Context,
    mask: u32,
    make: impl FnOnce() -> rustix::io::Result<T>,
) -> io::Result<T> {
    OWN_UMASK.with(|unshared| *unshared)?;
    umask(Mode::from_bits_truncate(mask));
    if !geteuid().is_root() {
        return Ok(make()?);
    }
    let held = capabilities(None)?;
    let (gid, uid) =
        (setfsgid(caller.gid.into_inner().into()), setfsuid(caller.uid.into_inner().into()));
    // The caller's other groups are not known here.
    let mut lent = capabilities(None)?;
    lent.effective |= held.effective & CapabilitySet::DAC_OVERRIDE;
    let outcome = set_capabilities(None, lent).and_then(|()| make());
    setfsuid(uid);
    setfsgid(gid);
    Ok(outcome?)
}

/// Takes away the setuid and setgid bits, as a write by anybody but root does.
pub fn drop_privilege(file: &File) -> io::Result<()> {
    if geteuid().is_root() {
        let mode = file.metadata()?.permissions().mode();
        let lost = libc::S_ISUID | if mode & libc::S_IXGRP == 0 { 0 } else { libc::S_ISGID };
        if mode & lost != 0 {
            file.set_permissions(Permissions::from_mode(mode & !lost))?;
        }
    }
    Ok(())
}
