//! The system calls that name files, and what each would do to them.

use libc::c_long;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    Look,
    Run,
    /// With these flags.
    Open(i32),
    /// It fails if the name exists.
    Create,
    /// With the error for a directory that is not empty.
    Remove(i32),
    /// Removes what is there, if anything.
    Replace,
    /// Takes the file away to another name.
    Move,
    /// Gives the file one more name.
    Link,
    /// Its mode, owner, times or extended attributes.
    Describe,
}

/// One name among a call's arguments.
#[derive(Clone, Copy)]
pub struct Name {
    /// The argument that holds it.
    pub index: usize,
    /// The argument before it is the directory that it starts from.
    pub has_directory: bool,
    /// Whether a link at its end is followed.
    pub follows: bool,
    pub effect: Effect,
}

/// Linux 6.6 added it.
const SYS_FCHMODAT2: c_long = 452;

pub fn names(number: c_long, arguments: &[u64; 6]) -> Vec<Name> {
    use Effect::{Create, Describe, Link, Look, Move, Open, Remove, Replace, Run};
    let name = |index, follows, effect| Name { index, has_directory: false, follows, effect };
    let at = |index, follows, effect| Name { index, has_directory: true, follows, effect };
    let has = |index: usize, flag: i32| arguments[index] as i32 & flag != 0;
    let follows = |index| !has(index, libc::AT_SYMLINK_NOFOLLOW);
    let opens = |index| {
        let is_new = has(index, libc::O_CREAT) && has(index, libc::O_EXCL);
        (!is_new && !has(index, libc::O_NOFOLLOW), Open(arguments[index] as i32))
    };
    let only = match number {
        libc::SYS_open => name(0, opens(1).0, opens(1).1),
        libc::SYS_openat => at(1, opens(2).0, opens(2).1),
        libc::SYS_creat => name(0, true, Open(libc::O_WRONLY | libc::O_CREAT | libc::O_TRUNC)),
        libc::SYS_truncate => name(0, true, Open(libc::O_WRONLY)),
        libc::SYS_stat
        | libc::SYS_statfs
        | libc::SYS_access
        | libc::SYS_chdir
        | libc::SYS_getxattr
        | libc::SYS_listxattr => name(0, true, Look),
        libc::SYS_lstat | libc::SYS_readlink | libc::SYS_lgetxattr | libc::SYS_llistxattr => {
            name(0, false, Look)
        }
        libc::SYS_execve => name(0, true, Run),
        libc::SYS_inotify_add_watch => name(1, true, Look),
        libc::SYS_faccessat => at(1, true, Look),
        libc::SYS_readlinkat => at(1, false, Look),
        libc::SYS_statx => at(1, follows(2), Look),
        libc::SYS_newfstatat | libc::SYS_faccessat2 => at(1, follows(3), Look),
        libc::SYS_execveat => at(1, follows(4), Run),
        libc::SYS_mkdir | libc::SYS_mknod => name(0, false, Create),
        libc::SYS_mkdirat | libc::SYS_mknodat => at(1, false, Create),
        libc::SYS_symlink => name(1, false, Create),
        libc::SYS_symlinkat => at(2, false, Create),
        libc::SYS_unlink => name(0, false, Remove(libc::EISDIR)),
        libc::SYS_rmdir => name(0, false, Remove(libc::ENOTEMPTY)),
        libc::SYS_unlinkat if has(2, libc::AT_REMOVEDIR) => at(1, false, Remove(libc::ENOTEMPTY)),
        libc::SYS_unlinkat => at(1, false, Remove(libc::EISDIR)),
        libc::SYS_chmod
        | libc::SYS_chown
        | libc::SYS_utime
        | libc::SYS_utimes
        | libc::SYS_setxattr
        | libc::SYS_removexattr => name(0, true, Describe),
        libc::SYS_lchown | libc::SYS_lsetxattr | libc::SYS_lremovexattr => name(0, false, Describe),
        libc::SYS_fchmodat | libc::SYS_futimesat => at(1, true, Describe),
        libc::SYS_utimensat | SYS_FCHMODAT2 => at(1, follows(3), Describe),
        libc::SYS_fchownat => at(1, follows(4), Describe),
        libc::SYS_link => return vec![name(0, false, Link), name(1, false, Create)],
        libc::SYS_linkat => {
            return vec![at(1, has(4, libc::AT_SYMLINK_FOLLOW), Link), at(3, false, Create)];
        }
        libc::SYS_rename => return vec![name(0, false, Move), name(1, false, Replace)],
        libc::SYS_renameat => return vec![at(1, false, Move), at(3, false, Replace)],
        libc::SYS_renameat2 => {
            let effect = match arguments[4] as u32 {
                libc::RENAME_NOREPLACE => Create,
                libc::RENAME_EXCHANGE => Move,
                _ => Replace,
            };
            return vec![at(1, false, Move), at(3, false, effect)];
        }
        _ => return Vec::new(),
    };
    vec![only]
}
