//! Making one of the [`FORWARDED`] system calls.

use std::borrow::Cow;
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;

use nix::errno::Errno;

use super::names::Name;
use super::{Twin, waiting};
use crate::calls::{self, Argument, FORWARDED};
use crate::link::Message;
use crate::paths;
use crate::wire::MAX_READ;

/// More than any `fcntl` or `ioctl` that the shim passes on will touch.
const CONTROL_BYTES: usize = 256;

impl Twin {
    pub(super) fn forward(&mut self, message: &Message) -> nix::Result<i64> {
        let Message { request, inputs } = message;
        let (_, arguments) =
            FORWARDED.iter().find(|(number, _)| *number == request.call).ok_or(Errno::ENOSYS)?;
        let mut inputs = inputs.map(Cow::Borrowed);
        let lookup = calls::lookup_follows(request.call, &request.args);
        let is_readlink = [libc::SYS_readlink, libc::SYS_readlinkat].contains(&request.call);
        for (index, input) in inputs.iter_mut().enumerate() {
            if arguments.get(index) != Some(&Argument::Path) {
                continue;
            }
            let path = paths::received(input);
            if is_readlink && self.names_program(path) {
                let room = request.args[arguments.len() - 1].max(0) as usize;
                let name = self.program.as_os_str().as_bytes();
                self.response.push(&name[..name.len().min(room)]);
                return Ok(name.len().min(room) as i64);
            }
            let has_folder = arguments[..index].last() == Some(&Argument::Folder);
            let folder = if has_folder { request.args[index - 1] as RawFd } else { libc::AT_FDCWD };
            let name = match self.name(folder, path, lookup == Some(true))? {
                Name::Inside(name, descriptor) if lookup.is_some() => {
                    return Ok(self.send_inside(&name, descriptor));
                }
                Name::Node(name) if !self.names_program(path) || lookup.is_some() => name,
                // As Linux answers for its own files in /proc.
                _ => return Err(Errno::EPERM),
            };
            *input = [name.as_os_str().as_bytes(), &[0]].concat().into();
        }

        let mut args = request.args;
        let mut output = None;
        for (index, (argument, input)) in arguments.iter().zip(&inputs).enumerate() {
            let room = match *argument {
                Argument::Value | Argument::File | Argument::Folder => continue,
                Argument::Control if input.is_empty() => continue,
                Argument::Control => CONTROL_BYTES,
                _ if request.args[index] == 0 => continue,
                Argument::Out(size) => size,
                Argument::List { count, item } => {
                    args[count] = (args[count] as u64).min((MAX_READ / item) as u64) as i64;
                    args[count] as usize * item
                }
                _ => {
                    args[index] = input.as_ptr() as i64;
                    continue;
                }
            };
            let buffer = self.response.room(room.max(input.len()));
            buffer[..input.len()].copy_from_slice(input);
            args[index] = buffer.as_mut_ptr() as i64;
            output = Some((*argument, room, input.len()));
        }

        let may_wait = [libc::SYS_fcntl, libc::SYS_flock].contains(&request.call);
        let [first, second, third, fourth, fifth, _] = args;
        let result = waiting::at_most(may_wait.then_some(request.patience_ms), || {
            // SAFETY: each pointer is to a live buffer of the size that the table gives.
            Errno::result(unsafe {
                libc::syscall(request.call, first, second, third, fourth, fifth)
            })
        })?;
        self.response.keep(match output {
            Some((Argument::List { item, .. }, room, _)) => room.min(result as usize * item),
            Some((Argument::Control, _, sent)) => sent,
            Some((_, room, _)) => room,
            None => 0,
        });
        Ok(result)
    }
}
