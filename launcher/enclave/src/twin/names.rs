//! Finding out whether a path that the process gave is the node's or Gramine's.

use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::readlinkat;

use super::Twin;
use crate::descriptors::folder_at;
use crate::paths::{self, Place};
use crate::wire::Answer;

/// Linux follows no more.
const MAX_LINKS: usize = 40;

pub enum Name {
    Node(PathBuf),
    /// Gramine's, with the descriptor that it stands for if there is one.
    Inside(PathBuf, Option<RawFd>),
}

impl Twin {
    /// `follows` says whether the call goes on through a link at the end of the path.
    pub(super) fn name(&self, folder: RawFd, path: &Path, follows: bool) -> nix::Result<Name> {
        let mut current = path.to_path_buf();
        for _ in 0..MAX_LINKS {
            let own = paths::with_gramines_ids(&current, self.id_offset).into_owned();
            return Ok(match self.view.place(&own, self.pid) {
                // Such a link, to /dev/stdin for one, would lead to the twin's own.
                Place::Node => match follows.then(|| readlinkat(folder_at(folder), &current)) {
                    Some(Ok(target)) => {
                        current.set_file_name(target);
                        continue;
                    }
                    _ => Name::Node(path.into()),
                },
                Place::Descriptor(number) if self.files.kind(number).is_err() => {
                    Name::Inside(own, Some(number))
                }
                Place::Descriptor(number) if follows || own.starts_with("/proc") => {
                    Name::Node(format!("/proc/self/fd/{number}").into())
                }
                Place::Descriptor(_) => Name::Node(own),
                Place::Renamed(name) => Name::Node(name),
                Place::Program if follows => Name::Node(self.program.clone()),
                Place::Program => Name::Node("/proc/self/exe".into()),
                // Gramine would remember one that has ended.
                Place::Process(pid) if !self.groups.has(pid) => return Err(Errno::ENOENT),
                Place::Process(_) | Place::Inside => Name::Inside(own, None),
                Place::Hidden => return Err(Errno::EACCES),
            });
        }
        Err(Errno::ELOOP)
    }

    pub(super) fn names_program(&self, path: &Path) -> bool {
        self.view.place(&paths::with_gramines_ids(path, self.id_offset), self.pid) == Place::Program
    }

    /// Answers that Gramine has the file.
    pub(super) fn send_inside(&mut self, path: &Path, descriptor: Option<RawFd>) -> i64 {
        match descriptor {
            Some(number) => self.response.answer(Answer::Descriptor, number.into()),
            None => self.response.answer(Answer::Inside, 0),
        }
        self.send_path(path);
        0
    }

    pub(super) fn send_path(&mut self, path: &Path) {
        self.response.push(path.as_os_str().as_bytes());
        self.response.push(&[0]);
    }
}
