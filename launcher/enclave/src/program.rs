//! The part of `execve` that can fail: finding the ELF file to run, through any scripts.

use std::ffi::OsStr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bytemuck::Zeroable;
use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::sys::stat::{FileStat, Mode, fstat};
use nix::unistd::{AccessFlags, access, getgid, getuid};

use crate::descriptors::Own;
use crate::wire::{Image, Start};
use crate::{elf, paths, report};

/// Linux's limits: the bytes of a `#!` line, and scripts as each other's interpreters.
const MAX_LINE: usize = 256;
const MAX_SCRIPTS: usize = 4;

/// A program that is open at [`Own::Program`], with its interpreter at [`Own::Interpreter`].
pub struct Program {
    /// Canonical.
    pub path: PathBuf,
    pub start: Box<Start>,
}

/// `name` is what a script's interpreter will be told to open. Also returns the words that go in
/// place of `argv[0]`, which are none unless it is a script.
pub fn prepare(path: &Path, name: &Path) -> nix::Result<(Program, Vec<Vec<u8>>)> {
    let mut file = open_executable(path)?;
    let mut words: Vec<Vec<u8>> = Vec::new();
    for _ in 0..=MAX_SCRIPTS {
        let data = elf::contents(file.as_raw_fd())?;
        let Some(line) = data.strip_prefix(b"#!") else {
            return Ok((load(&file, &data)?, words));
        };
        if words.is_empty() {
            words.push(name.as_os_str().as_bytes().into());
        }
        words.splice(..0, interpreter(line)?);
        file = open_executable(OsStr::from_bytes(&words[0]).as_ref())?;
    }
    Err(Errno::ELOOP)
}

fn open_executable(path: &Path) -> nix::Result<OwnedFd> {
    let found = open(path, OFlag::O_PATH, Mode::empty())?;
    let again = format!("/proc/self/fd/{}", found.as_raw_fd());
    if fstat(&found)?.st_mode & libc::S_IFMT != libc::S_IFREG {
        return Err(Errno::EACCES);
    }
    access(again.as_str(), AccessFlags::X_OK)?;
    if access(again.as_str(), AccessFlags::R_OK).is_err() {
        report::stop(format!(
            "{} may be run but not read; use a readable copy, or a VM",
            path.display()
        ));
    }
    open(again.as_str(), OFlag::O_RDONLY, Mode::empty())
}

/// The program of a `#!` line, and the one argument that it may have.
fn interpreter(line: &[u8]) -> nix::Result<Vec<Vec<u8>>> {
    let is_blank = |byte: &u8| b" \t".contains(byte);
    let trim = |text: &[u8]| -> Vec<u8> {
        let end = text.iter().rposition(|byte| !is_blank(byte)).map_or(0, |last| last + 1);
        text[..end].iter().copied().skip_while(is_blank).collect()
    };
    let line = &line[..line.len().min(MAX_LINE - "#!\n".len())];
    let line = trim(line.split(|byte| b"\n\0".contains(byte)).next().unwrap_or_default());
    if line.is_empty() {
        return Err(Errno::ENOEXEC);
    }
    Ok(line.splitn(2, is_blank).map(trim).collect())
}

fn load(file: &OwnedFd, data: &[u8]) -> nix::Result<Program> {
    let path = paths::canonical(file.as_raw_fd())?;
    let shown = path.display();
    if data.starts_with(b"\x7fELF\x01") {
        report::stop(format!("{shown} is a 32-bit program; use a 64-bit build, or a VM"));
    }
    let (image, interpreter) = elf::program(data).ok_or(Errno::ENOEXEC)?;
    if changes_user(&fstat(file)?) {
        report::stop(format!("{shown} is setuid or setgid, which needs Linux itself; use a VM"));
    }
    let mut start = Box::new(Start { images: [image, Image::zeroed()], ..Start::zeroed() });
    if let Some(interpreter) = interpreter {
        let file = open_executable(&interpreter)?;
        (start.images[1], _) =
            elf::program(&elf::contents(file.as_raw_fd())?).ok_or(Errno::ELIBBAD)?;
        Own::Interpreter.set(&file)?;
    }
    Own::Program.set(file)?;
    Ok(Program { path, start })
}

fn changes_user(file: &FileStat) -> bool {
    let has = |bits| file.st_mode & bits == bits;
    (has(libc::S_ISUID) && file.st_uid != getuid().as_raw())
        || (has(libc::S_ISGID | libc::S_IXGRP) && file.st_gid != getgid().as_raw())
}
