//! The system calls that a twin makes just as its process asked. The build gives the shim this table.

use Argument::{Bytes, Control, File, Folder, In, List, Out, Path, Text, Value};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Argument {
    Value,
    /// A descriptor. The call is Gramine's unless the twin holds it.
    File,
    /// The descriptor at which the next argument starts, if that is a relative path.
    Folder,
    Path,
    /// A string that names no file.
    Text,
    /// Input of this size.
    In(usize),
    /// Input whose size is the argument at `count`.
    Bytes {
        count: usize,
    },
    /// Output of this size.
    Out(usize),
    /// Output with room for as many items as the argument at `count` says. The result counts them.
    List {
        count: usize,
        item: usize,
    },
    /// The last argument of `fcntl` or `ioctl`: a value, or bytes that go in and come back.
    Control,
}

const STAT: Argument = Out(size_of::<libc::stat>());
const STATFS: Argument = Out(size_of::<libc::statfs>());
const TWO_TIMES: Argument = In(2 * size_of::<libc::timespec>());

const fn bytes_out(count: usize) -> Argument {
    List { count, item: 1 }
}

pub const FORWARDED: &[(libc::c_long, &[Argument])] = &[
    (libc::SYS_access, &[Path, Value]),
    (libc::SYS_chdir, &[Path]),
    (libc::SYS_chmod, &[Path, Value]),
    (libc::SYS_chown, &[Path, Value, Value]),
    (libc::SYS_faccessat, &[Folder, Path, Value]),
    (libc::SYS_faccessat2, &[Folder, Path, Value, Value]),
    (libc::SYS_fadvise64, &[File, Value, Value, Value]),
    (libc::SYS_fallocate, &[File, Value, Value, Value]),
    (libc::SYS_fchdir, &[File]),
    (libc::SYS_fchmod, &[File, Value]),
    (libc::SYS_fchmodat, &[Folder, Path, Value]),
    (libc::SYS_fchown, &[File, Value, Value]),
    (libc::SYS_fchownat, &[Folder, Path, Value, Value, Value]),
    (libc::SYS_fcntl, &[File, Value, Control]),
    (libc::SYS_fdatasync, &[File]),
    (libc::SYS_fgetxattr, &[File, Text, bytes_out(3), Value]),
    (libc::SYS_flistxattr, &[File, bytes_out(2), Value]),
    (libc::SYS_flock, &[File, Value]),
    (libc::SYS_fremovexattr, &[File, Text]),
    (libc::SYS_fsetxattr, &[File, Text, Bytes { count: 3 }, Value, Value]),
    (libc::SYS_fstat, &[File, STAT]),
    (libc::SYS_fstatfs, &[File, STATFS]),
    (libc::SYS_fsync, &[File]),
    (libc::SYS_ftruncate, &[File, Value]),
    (libc::SYS_futimesat, &[Folder, Path, TWO_TIMES]),
    (libc::SYS_getcwd, &[bytes_out(1), Value]),
    (libc::SYS_getdents, &[File, bytes_out(2), Value]),
    (libc::SYS_getdents64, &[File, bytes_out(2), Value]),
    (libc::SYS_getgroups, &[Value, List { count: 0, item: size_of::<libc::gid_t>() }]),
    (libc::SYS_getpriority, &[Value, Value]),
    (libc::SYS_getxattr, &[Path, Text, bytes_out(3), Value]),
    (libc::SYS_ioctl, &[File, Value, Control]),
    (libc::SYS_lchown, &[Path, Value, Value]),
    (libc::SYS_lgetxattr, &[Path, Text, bytes_out(3), Value]),
    (libc::SYS_link, &[Path, Path]),
    (libc::SYS_linkat, &[Folder, Path, Folder, Path, Value]),
    (libc::SYS_listxattr, &[Path, bytes_out(2), Value]),
    (libc::SYS_llistxattr, &[Path, bytes_out(2), Value]),
    (libc::SYS_lremovexattr, &[Path, Text]),
    (libc::SYS_lseek, &[File, Value, Value]),
    (libc::SYS_lsetxattr, &[Path, Text, Bytes { count: 3 }, Value, Value]),
    (libc::SYS_lstat, &[Path, STAT]),
    (libc::SYS_mkdir, &[Path, Value]),
    (libc::SYS_mkdirat, &[Folder, Path, Value]),
    (libc::SYS_mknod, &[Path, Value, Value]),
    (libc::SYS_mknodat, &[Folder, Path, Value, Value]),
    (libc::SYS_newfstatat, &[Folder, Path, STAT, Value]),
    (libc::SYS_prlimit64, &[Value, Value, In(16), Out(16)]),
    (libc::SYS_readahead, &[File, Value, Value]),
    (libc::SYS_readlink, &[Path, bytes_out(2), Value]),
    (libc::SYS_readlinkat, &[Folder, Path, bytes_out(3), Value]),
    (libc::SYS_removexattr, &[Path, Text]),
    (libc::SYS_rename, &[Path, Path]),
    (libc::SYS_renameat, &[Folder, Path, Folder, Path]),
    (libc::SYS_renameat2, &[Folder, Path, Folder, Path, Value]),
    (libc::SYS_rmdir, &[Path]),
    (libc::SYS_setpriority, &[Value, Value, Value]),
    (libc::SYS_setxattr, &[Path, Text, Bytes { count: 3 }, Value, Value]),
    (libc::SYS_stat, &[Path, STAT]),
    (libc::SYS_statfs, &[Path, STATFS]),
    (libc::SYS_statx, &[Folder, Path, Value, Value, Out(256)]),
    (libc::SYS_symlink, &[Text, Path]),
    (libc::SYS_symlinkat, &[Text, Folder, Path]),
    (libc::SYS_sync, &[Value]),
    (libc::SYS_sync_file_range, &[File, Value, Value, Value]),
    (libc::SYS_syncfs, &[File]),
    (libc::SYS_truncate, &[Path, Value]),
    (libc::SYS_umask, &[Value]),
    (libc::SYS_uname, &[Out(size_of::<libc::utsname>())]),
    (libc::SYS_unlink, &[Path]),
    (libc::SYS_unlinkat, &[Folder, Path, Value]),
    (libc::SYS_utime, &[Path, In(size_of::<libc::utimbuf>())]),
    (libc::SYS_utimensat, &[Folder, Path, TWO_TIMES, Value]),
    (libc::SYS_utimes, &[Path, TWO_TIMES]),
];

/// Whether a call only looks at a name, so that Gramine may answer for one of its own. If so,
/// whether it follows a link at the end.
pub fn lookup_follows(number: libc::c_long, args: &[i64; 6]) -> Option<bool> {
    let by_flags = |index: usize| Some(args[index] as i32 & libc::AT_SYMLINK_NOFOLLOW == 0);
    match number {
        libc::SYS_access | libc::SYS_faccessat | libc::SYS_stat => Some(true),
        libc::SYS_lstat | libc::SYS_readlink | libc::SYS_readlinkat => Some(false),
        libc::SYS_faccessat2 | libc::SYS_newfstatat => by_flags(3),
        libc::SYS_statx => by_flags(2),
        _ => None,
    }
}
