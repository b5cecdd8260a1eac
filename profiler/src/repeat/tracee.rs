//! Looking into a thread that is stopped under ptrace.

use std::ffi::OsString;
use std::fs::{self, Metadata};
use std::io::{self, IoSlice, IoSliceMut};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;
use teesched_common::procfs;

/// The kernel keeps this many bytes of a program's name.
const COMM_BYTES: usize = 15;
/// `AUDIT_ARCH_X86_64` in linux/audit.h.
pub const X86_64: u32 = 0xc000_003e;

/// A system call as it starts.
#[derive(Clone, Copy)]
pub struct Call {
    pub architecture: u32,
    pub number: libc::c_long,
    pub arguments: [u64; 6],
}

impl Call {
    pub fn is_64_bit(&self) -> bool {
        self.architecture == X86_64
    }
}

pub enum Stop {
    Entry(Call),
    /// With the result, or an error's number below zero.
    Exit(i64),
}

#[derive(Clone, Copy)]
pub struct Tracee(pub i32);

impl Tracee {
    fn proc(self, entry: &str) -> PathBuf {
        format!("/proc/{}/{entry}", self.0).into()
    }

    /// Where in a system call it has stopped. It needs Linux 5.3.
    pub fn stop(self) -> nix::Result<Stop> {
        // SAFETY: all zeroes is valid, the kernel writes at most the stated size, and `op` says
        // which member of the union it wrote. A filter's stop begins as an entry does.
        unsafe {
            let mut info: libc::ptrace_syscall_info = std::mem::zeroed();
            let (request, size) = (libc::PTRACE_GET_SYSCALL_INFO, size_of_val(&info));
            Errno::result(libc::ptrace(request, self.0, size, &raw mut info))?;
            Ok(match info.op {
                libc::PTRACE_SYSCALL_INFO_EXIT => Stop::Exit(info.u.exit.sval),
                _ => Stop::Entry(Call {
                    architecture: info.arch,
                    number: info.u.entry.nr as libc::c_long,
                    arguments: info.u.entry.args,
                }),
            })
        }
    }

    pub fn write(self, address: u64, bytes: &[u8]) -> io::Result<()> {
        let remote = [RemoteIoVec { base: address as usize, len: bytes.len() }];
        let written = process_vm_writev(Pid::from_raw(self.0), &[IoSlice::new(bytes)], &remote)?;
        if written == bytes.len() { Ok(()) } else { Err(Errno::EFAULT.into()) }
    }

    /// Up to `length` bytes: fewer if its memory ends before that.
    pub fn bytes(self, address: u64, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        let remote = [RemoteIoVec { base: address as usize, len: length }];
        let local = &mut [IoSliceMut::new(&mut bytes)];
        let read = process_vm_readv(Pid::from_raw(self.0), local, &remote)?;
        bytes.truncate(read);
        Ok(bytes)
    }

    /// The start of a structure, as 64-bit words.
    pub fn words<const N: usize>(self, address: u64) -> io::Result<[u64; N]> {
        let bytes = self.bytes(address, N * 8)?;
        let words = bytes.chunks_exact(8).flat_map(<[u8; 8]>::try_from).map(u64::from_ne_bytes);
        words.collect::<Vec<_>>().try_into().map_err(|_| io::ErrorKind::UnexpectedEof.into())
    }

    /// The C string at `address`, which is at most as long as a path.
    pub fn string(self, address: u64) -> io::Result<Vec<u8>> {
        let mut bytes = self.bytes(address, libc::PATH_MAX as usize)?;
        bytes.truncate(bytes.iter().position(|byte| *byte == 0).ok_or(Errno::ENAMETOOLONG)?);
        Ok(bytes)
    }

    /// The file that the string at `address` names for it, in a form that does so for us too.
    pub fn path_at(self, address: u64) -> io::Result<PathBuf> {
        Ok(self.proc("cwd").join(OsString::from_vec(self.string(address)?)))
    }

    pub fn working_directory(self) -> io::Result<PathBuf> {
        fs::read_link(self.proc("cwd"))
    }

    /// The file that it has open as `fd`.
    pub fn file(self, fd: u64) -> io::Result<Metadata> {
        fs::metadata(self.proc(&format!("fd/{}", fd as i32)))
    }

    pub fn name_of_file(self, fd: u64) -> io::Result<PathBuf> {
        fs::read_link(self.proc(&format!("fd/{}", fd as i32)))
    }

    /// The inode number of the unnamed pipe that it has open as `fd`.
    pub fn pipe(self, fd: u64) -> io::Result<Option<u64>> {
        let name = self.name_of_file(fd)?;
        Ok(name
            .to_str()
            .and_then(|name| name.strip_prefix("pipe:[")?.strip_suffix(']')?.parse().ok()))
    }

    /// A number that /proc has about the file that it has open as `fd`.
    pub fn about_file(self, fd: u64, key: &str) -> io::Result<u64> {
        let info = fs::read_to_string(self.proc(&format!("fdinfo/{}", fd as i32)))?;
        Ok(procfs::field(&info, key).and_then(|number| number.parse().ok()).ok_or(Errno::ESRCH)?)
    }

    /// The protocol of the socket that it has open as `fd`, such as `UDPv6`.
    pub fn protocol(self, fd: u64) -> String {
        let (socket, mut name) = (self.proc(&format!("fd/{}", fd as i32)), [0; 32]);
        let length = rustix::fs::getxattr(socket, "system.sockprotoname", &mut name).unwrap_or(0);
        String::from_utf8_lossy(&name[..length]).into_owned()
    }

    /// A table of the sockets in its network, such as `tcp`.
    pub fn sockets(self, table: &str) -> String {
        let bytes = fs::read(self.proc(&format!("net/{table}"))).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// The id of the thread's process.
    pub fn process(self) -> Option<i32> {
        procfs::status(self.0, "Tgid")?.parse().ok()
    }

    pub fn parent(self) -> Option<i32> {
        procfs::status(self.0, "PPid")?.parse().ok()
    }

    pub fn has_capabilities(self) -> bool {
        procfs::status(self.0, "CapEff").is_none_or(|set| set.bytes().any(|digit| digit != b'0'))
    }

    /// The device number of its controlling terminal, or 0.
    pub fn terminal(self) -> u64 {
        procfs::read(self.proc("stat")).and_then(|stat| procfs::stat_field(&stat, 7)).unwrap_or(0)
    }

    pub fn forbid_core(self) {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: the pointers are null, or to a live value.
        unsafe {
            libc::prlimit(self.0, libc::RLIMIT_CORE, std::ptr::null(), &raw mut limit);
            limit.rlim_cur = 0;
            libc::prlimit(self.0, libc::RLIMIT_CORE, &raw const limit, std::ptr::null_mut());
        }
    }

    /// The words that it was started with.
    pub fn words_of_command(self) -> Vec<OsString> {
        let line = fs::read(self.proc("cmdline")).unwrap_or_default();
        line.split(|byte| *byte == 0).map(|word| OsString::from_vec(word.into())).collect()
    }

    /// The binary that it runs: for a script, the interpreter.
    pub fn binary(self) -> io::Result<(String, Metadata)> {
        let link = self.proc("exe");
        Ok((base_name(&fs::read_link(&link)?), fs::metadata(link)?))
    }

    /// As much of [`Self::program`] as the kernel keeps.
    pub fn short_name(self) -> Option<String> {
        // Threads often have names of their own.
        let leader = fs::read_dir(self.proc("task")).ok()?.next()?.ok()?.path();
        Some(shortened(fs::read(leader.join("comm")).ok()?.trim_ascii_end()))
    }

    /// The name by which its process was started: for a script, the script's.
    pub fn program(self) -> Option<String> {
        let name = self.short_name()?;
        let binary = (name.len() == COMM_BYTES).then(|| self.binary().ok()).flatten();
        Some(binary.map(|(whole, _)| whole).filter(|w| w.starts_with(&name)).unwrap_or(name))
    }

    /// Whether it has a shared mapping with no file behind it.
    pub fn shares_anonymous_memory(self) -> io::Result<bool> {
        let maps = fs::read(self.proc("maps"))?;
        let is_one =
            |line: &str| line.ends_with(" /dev/zero (deleted)") || line.contains(" [anon_shmem:");
        Ok(String::from_utf8_lossy(&maps).lines().any(is_one))
    }
}

/// A program's name as the kernel keeps it.
pub fn shortened(name: &[u8]) -> String {
    String::from_utf8_lossy(&name[..name.len().min(COMM_BYTES)]).into_owned()
}

pub fn base_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
