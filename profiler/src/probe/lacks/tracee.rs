//! Looking into a thread that is stopped under ptrace.

use std::ffi::OsString;
use std::fs::{self, Metadata};
use std::io::{self, IoSliceMut};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;
use teesched_common::procfs;

/// The kernel keeps this many bytes of a program's name.
const COMM_BYTES: usize = 15;

#[derive(Clone, Copy)]
pub struct Tracee(pub i32);

impl Tracee {
    fn proc(self, entry: &str) -> PathBuf {
        format!("/proc/{}/{entry}", self.0).into()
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

    /// The file that the string at `address` names.
    pub fn path_at(self, address: u64) -> io::Result<PathBuf> {
        Ok(self.path(&self.bytes(address, libc::PATH_MAX as usize)?))
    }

    /// The file that a C string names for it, in a form that does so for us too.
    pub fn path(self, string: &[u8]) -> PathBuf {
        let name = string.iter().copied().take_while(|&byte| byte != 0).collect();
        self.proc("cwd").join(OsString::from_vec(name))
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

    /// The id of the thread's process.
    pub fn process(self) -> Option<i32> {
        procfs::field(&procfs::read(self.proc("status"))?, "Tgid")?.parse().ok()
    }

    /// The binary that it runs: for a script, the interpreter.
    pub fn binary(self) -> io::Result<(String, Metadata)> {
        let link = self.proc("exe");
        Ok((base_name(&fs::read_link(&link)?), fs::metadata(link)?))
    }

    /// The name by which its process was started: for a script, the script's.
    pub fn program(self) -> Option<String> {
        // Threads often have names of their own.
        let leader = fs::read_dir(self.proc("task")).ok()?.next()?.ok()?.path();
        let name = fs::read(leader.join("comm")).ok()?;
        let name = String::from_utf8_lossy(name.trim_ascii_end()).into_owned();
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

pub fn base_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
