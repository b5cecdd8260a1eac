//! Making one of the [`FORWARDED`] system calls.

use std::borrow::Cow;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;

use super::{Twin, waiting};
use crate::calls::{Argument, FORWARDED, LOOKUPS};
use crate::link::Message;
use crate::paths::{self, Place};
use crate::wire::{Answer, MAX_READ};

/// More than any `fcntl` or `ioctl` that the shim passes on will touch.
const CONTROL_BYTES: usize = 256;

impl Twin {
    pub(super) fn forward(&mut self, message: &Message) -> nix::Result<i64> {
        let Message { request, inputs } = message;
        let (_, arguments) =
            FORWARDED.iter().find(|(number, _)| *number == request.call).ok_or(Errno::ENOSYS)?;
        let mut inputs = inputs.map(Cow::Borrowed);
        for (argument, input) in arguments.iter().zip(&mut inputs) {
            if *argument != Argument::Path {
                continue;
            }
            let path = paths::received(input);
            let is_readlink = [libc::SYS_readlink, libc::SYS_readlinkat].contains(&request.call);
            match self.place(path) {
                Place::Program if is_readlink => {
                    let room = request.args[arguments.len() - 1].max(0) as usize;
                    let name = self.program.as_os_str().as_bytes();
                    self.response.push(&name[..name.len().min(room)]);
                    return Ok(name.len().min(room) as i64);
                }
                place @ (Place::Inside | Place::Descriptor(_))
                    if LOOKUPS.contains(&request.call) =>
                {
                    return Ok(self.send_inside(&place, path));
                }
                place => {
                    let name = self.on_node(place, path)?;
                    *input = [name.as_os_str().as_bytes(), &[0]].concat().into();
                }
            }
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

    /// A descriptor that the twin holds is the node's.
    pub(super) fn place(&self, path: &Path) -> Place {
        match self.view.place(&paths::with_gramines_ids(path, self.id_offset), self.pid) {
            Place::Descriptor(number) if self.files.kind(number).is_ok() => {
                let in_proc = path.starts_with("/proc");
                if in_proc {
                    Place::Renamed(format!("/proc/self/fd/{number}").into())
                } else {
                    Place::Node
                }
            }
            place => place,
        }
    }

    /// The node's name for a path, where nothing else will do.
    pub(super) fn on_node(&self, place: Place, path: &Path) -> nix::Result<PathBuf> {
        match place {
            Place::Node => Ok(path.into()),
            Place::Renamed(name) => Ok(name),
            Place::Program => Ok(self.program.clone()),
            Place::Inside | Place::Descriptor(_) | Place::Hidden => Err(Errno::EACCES),
        }
    }

    /// Answers that Gramine has the file.
    pub(super) fn send_inside(&mut self, place: &Place, path: &Path) -> i64 {
        match place {
            Place::Descriptor(number) => self.response.answer(Answer::Descriptor, (*number).into()),
            _ => self.response.answer(Answer::Inside, 0),
        }
        self.send_path(&paths::with_gramines_ids(path, self.id_offset));
        0
    }

    pub(super) fn send_path(&mut self, path: &Path) {
        self.response.push(path.as_os_str().as_bytes());
        self.response.push(&[0]);
    }
}
