//! Letting Gramine open one of the twin's files: to map it and patch its code, or on a lease.

use std::ops::Range;
use std::os::fd::RawFd;
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, FcntlArg, fcntl};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::stat::fstat;
use nix::unistd::{Whence, getuid, lseek, symlinkat, unlink};

use super::Twin;
use crate::descriptors::{Kind, Own, borrow};
use crate::patches;
use crate::paths::{self, LINKS, SHARED_LINKS};
use crate::wire::{Answer, Lack};

impl Twin {
    pub(super) fn expose(&mut self, file: RawFd, is_shared: bool) -> nix::Result<i64> {
        let is_loading = [Own::Program, Own::Interpreter].iter().any(|own| own.number() == file);
        let status = fstat(borrow(file))?;
        if status.st_mode & libc::S_IFMT != libc::S_IFREG {
            return Err(Errno::ENODEV);
        }
        let access = fcntl(borrow(file), FcntlArg::F_GETFL)? & libc::O_ACCMODE;
        if access == libc::O_WRONLY {
            return Err(Errno::EACCES);
        }
        if is_loading || self.files.kind(file)? == Kind::Trusted {
            if let Some(name) = self.view.trusted_name(&paths::canonical(file)?) {
                self.send_path(&name);
                return Ok(libc::O_RDONLY.into());
            }
        }
        // The system's own files do not change under a job, so a copy in the enclave will do.
        let is_fixed = access == libc::O_RDONLY && status.st_uid == 0 && !getuid().is_root();
        let is_shared = is_shared && !is_fixed;
        if is_shared && access == libc::O_RDWR {
            self.check_mapping(&paths::canonical(file)?)?;
        }
        self.send_link(file, if is_shared { SHARED_LINKS } else { LINKS }, 0)?;
        Ok(if is_shared { access } else { libc::O_RDONLY }.into())
    }

    /// Gramine can neither append nor write through, and would die at a limit on the file's size.
    pub(super) fn lease(&mut self, file: RawFd) -> nix::Result<i64> {
        let flags = fcntl(borrow(file), FcntlArg::F_GETFL)?;
        let is_plain = flags & (libc::O_APPEND | libc::O_DSYNC | libc::O_NOATIME | libc::O_PATH)
            == 0
            && fstat(borrow(file))?.st_mode & libc::S_IFMT == libc::S_IFREG
            && getrlimit(Resource::RLIMIT_FSIZE)?.0 == libc::RLIM_INFINITY;
        if !is_plain || self.files.kind(file)? != Kind::Stored || !self.files.is_private(file) {
            return Err(Errno::EBUSY);
        }
        self.send_link(file, LINKS, lseek(borrow(file), 0, Whence::SeekCur)?)?;
        Ok((flags & libc::O_ACCMODE).into())
    }

    fn send_link(&mut self, file: RawFd, folder: &str, detail: i64) -> nix::Result<()> {
        let twin = std::process::id().to_string();
        let name = Path::new(folder).join(&twin);
        let link = self.view.stage.join(&name);
        let make = || symlinkat(format!("/proc/{twin}/fd/{file}").as_str(), AT_FDCWD, &link);
        make().or_else(|_| unlink(&link).and_then(|()| make()))?;
        self.response.answer(Answer::Link, detail);
        self.send_path(&name);
        Ok(())
    }

    pub(super) fn patches(
        &mut self,
        file: RawFd,
        offsets: &Range<u64>,
        address: i64,
        area: i64,
    ) -> nix::Result<i64> {
        let sites = patches::sites(&self.view.stage, file, offsets)?;
        if area != 0 {
            let laid_out = patches::lay_out(&sites, address - offsets.start as i64, area);
            let (code, jumps) = laid_out.unwrap_or_else(|| self.stop(Lack::Memory));
            self.response.answer(Answer::Done, jumps.last().map_or(0, |last| last.address as i64));
            self.response.push(&code);
            self.response.push(bytemuck::cast_slice(&jumps));
        }
        Ok(patches::size(&sites) as i64)
    }
}
