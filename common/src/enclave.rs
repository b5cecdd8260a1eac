//! What an enclave lacks, as the probe looks for it and the launcher refuses it.
//!
//! Gramine 1.9 leaves out many more system calls than are listed here (its `libos_table.c`). Those are not here if the launcher
//! serves them, as it does every call on files; if they only advise or ask, as `prctl`
//! and `set_mempolicy` do; or if programs usually go on without them, as with `rseq`, `clone3`,
//! `mremap`, `splice`, `pidfd_open`, `seccomp` and `io_uring_setup`.

use std::path::Path;

use libc::c_long;

use crate::profile::Facility;

macro_rules! calls {
    ($($facility:ident: $($call:ident)*;)*) => {
        /// What a call needs, and its name, if its number alone shows a lack.
        pub fn lacking_call(number: c_long) -> Option<(Facility, &'static str)> {
            let (facility, constant) = match number {
                $($(libc::$call => (Facility::$facility, stringify!($call)),)*)*
                _ => return None,
            };
            Some((facility, constant.trim_start_matches("SYS_")))
        }
    };
}

calls! {
    Namespaces: SYS_setns;
    Mounts: SYS_mount SYS_umount2 SYS_chroot SYS_pivot_root SYS_fsopen SYS_fspick SYS_open_tree
        SYS_move_mount SYS_mount_setattr;
    SystemVIpc: SYS_shmget SYS_shmat SYS_shmctl SYS_semget SYS_semop SYS_semtimedop SYS_semctl
        SYS_msgget SYS_msgsnd SYS_msgrcv SYS_msgctl;
    SystemCall: SYS_mq_open SYS_mq_unlink SYS_io_setup SYS_signalfd SYS_signalfd4 SYS_timerfd_create
        SYS_inotify_add_watch SYS_fanotify_init SYS_memfd_create SYS_memfd_secret SYS_userfaultfd
        SYS_remap_file_pages SYS_tee SYS_vmsplice SYS_rt_sigqueueinfo SYS_rt_tgsigqueueinfo
        SYS_process_vm_readv SYS_process_vm_writev SYS_pidfd_getfd SYS_perf_event_open SYS_bpf
        SYS_add_key SYS_request_key SYS_keyctl SYS_ioprio_set SYS_open_by_handle_at SYS_modify_ldt
        SYS_iopl SYS_ioperm SYS_syslog SYS_quotactl SYS_quotactl_fd;
}

/// Where nscd, sssd, nslcd, winbind and systemd's userdb answer look-ups of names.
const NAME_SERVICES: [&str; 7] = [
    "/run/nscd",
    "/var/lib/sss/pipes/nss",
    "/run/nslcd",
    "/run/samba/winbindd",
    "/run/winbindd",
    "/tmp/.winbindd",
    "/run/systemd/userdb",
];

/// Whether the socket at this canonical path is one of the few that an enclave reaches.
pub fn is_name_service(socket: &Path) -> bool {
    NAME_SERVICES.iter().any(|service| socket.starts_with(service))
}

/// Whether a file is a device other than null, zero, full, random, urandom or a terminal. The
/// numbers are from Linux's `devices.txt`.
pub fn lacks_device(mode: libc::mode_t, device: u64) -> bool {
    let number = (libc::major(device), libc::minor(device));
    match mode & libc::S_IFMT {
        libc::S_IFCHR => {
            !matches!(number, (1, 3 | 5 | 7 | 8 | 9) | (4 | 136..=143, _) | (5, 0..=2))
        }
        kind => kind == libc::S_IFBLK,
    }
}

/// Whether a shared mapping of this canonical path would be memory rather than a file's content, as
/// those of `shm_open` and `sem_open` are. LLVM's OpenMP keeps only its own name in one.
pub fn is_shared_memory(path: &Path) -> bool {
    let is_harmless =
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"__KMP_"));
    path.parent() == Some(Path::new("/dev/shm")) && !is_harmless
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_name_services_are_told_from_their_neighbours() {
        let is_one = |path: &str| is_name_service(Path::new(path));
        for path in [
            "/run/nscd/socket",
            "/var/lib/sss/pipes/nss",
            "/run/nslcd/socket",
            "/run/samba/winbindd/pipe",
            "/run/systemd/userdb/io.systemd.DynamicUser",
        ] {
            assert!(is_one(path), "{path}");
        }
        for path in ["/var/lib/sss/pipes/pam", "/run/systemd/journal/socket", "/run/nscd2/socket"] {
            assert!(!is_one(path), "{path}");
        }
    }
}
