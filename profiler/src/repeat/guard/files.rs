//! Steering a repeat's calls on files to its own copies.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::unistd::{AccessFlags, geteuid};
use teesched_common::enclave;
use teesched_common::profile::{Facility, label};

use super::Guard;
use crate::repeat::paths::{Effect, Name};
use crate::repeat::shadow::{Shadow, has_no_name};
use crate::repeat::tracee::{Call, Tracee, base_name};
use crate::repeat::verdict::{Argument, Change, Refusal, Verdict, seen};

/// A directory's offset says which of the guard's listings is being read, counted from here.
const FIRST_LISTING: u64 = 0x7ee5_0000;

/// The entries that a reader of a directory has yet to get.
pub type Listing = VecDeque<OsString>;

/// Where a call is to go. `None` leaves its argument as it is.
type Place = Result<Option<PathBuf>, Refusal>;

impl Guard {
    pub fn steer(&mut self, tracee: Tracee, call: &Call, names: &[Name]) -> Verdict {
        let mut change = Change::default();
        for name in names {
            let directory = if name.has_directory { call.arguments[name.index - 1] } else { CWD };
            let mut text = match call.arguments[name.index] {
                0 => Vec::new(),
                address => seen(tracee, tracee.string(address))?,
            };
            let mut follows = name.follows;
            if text.is_empty() {
                // The call is on the descriptor, or else it fails.
                match name.effect {
                    Effect::Describe => return self.describe_open_file(tracee, directory),
                    Effect::Link => text = format!("/proc/self/fd/{}", directory as i32).into(),
                    _ => continue,
                }
                follows = true;
            }
            let is_directory = text.ends_with(b"/") || text.ends_with(b"/.");
            let text = Path::new(OsStr::from_bytes(&text));
            let follows = follows || (is_directory && name.effect != Effect::Create);
            if let Some(place) = self.locate(tracee, directory, text, follows, name.effect)? {
                let mut bytes = place.into_os_string().into_vec();
                bytes.extend(if is_directory { &b"/\0"[..] } else { b"\0" });
                change.arguments.push((name.index, Argument::Bytes(bytes)));
            }
        }
        Ok(change)
    }

    pub fn locate(
        &mut self,
        tracee: Tracee,
        directory: u64,
        name: &Path,
        follows: bool,
        effect: Effect,
    ) -> Place {
        let start = if name.is_absolute() {
            "/".into()
        } else {
            seen(tracee, start_of(tracee, directory))?
        };
        let found = self.shadow.find(tracee, &start, name, follows);
        let only_reads = matches!(effect, Effect::Open(flags) if !writes(flags))
            || matches!(effect, Effect::Look | Effect::Run);
        let path = match found.path {
            Err(_) if only_reads && !found.is_diverted => return Ok(None),
            path => path?,
        };
        self.leftovers.note(tracee, &self.shadow, &path, effect, follows);
        let unchanged = if self.shadow.is_linked_to_a_copy(&path) {
            self.take(tracee, &path, true)?
        } else {
            found.is_diverted.then(|| self.shadow.place(&path))
        };
        if effect == Effect::Run {
            self.check_interpreter(tracee, &path)?;
        }
        if effect == Effect::Run && found.is_diverted {
            // A program goes by the name of the link that it is run through.
            let link = self.shadow.place(&self.shadow.find(tracee, &start, name, false).path?);
            if link.canonicalize().ok() == unchanged {
                return Ok(Some(link));
            }
        }
        let opens_channel =
            matches!(effect, Effect::Open(_)) && self.channel.as_ref() == Some(&path);
        if opens_channel || self.shadow.is_taken(&path) {
            return Ok(unchanged);
        }
        let place = match effect {
            Effect::Look | Effect::Run => None,
            Effect::Open(flags) if flags & libc::O_PATH != 0 => None,
            Effect::Open(flags) => self.open(tracee, &path, flags)?,
            _ => self.change(tracee, &path, effect)?,
        };
        Ok(place.or(unchanged))
    }

    /// The kernel looks for the program that a script's `#!` names among the real files.
    fn check_interpreter(&self, tracee: Tracee, script: &Path) -> Result<(), Refusal> {
        let mut head = [0; 256];
        if self.shadow.file(script).ok().flatten().is_some_and(|file| file.is_file()) {
            let _ = File::open(self.shadow.place(script)).and_then(|mut file| file.read(&mut head));
        }
        let line = head.strip_prefix(b"#!").unwrap_or_default().trim_ascii_start();
        let name = line.split(|byte| b" \t\n\0".contains(byte)).next().unwrap_or_default();
        let name = Path::new(OsStr::from_bytes(name));
        if name.is_relative() || name.exists() {
            return Ok(());
        }
        let path = self.shadow.find(tracee, Path::new("/"), name, true).path;
        if !matches!(path.and_then(|path| self.shadow.file(&path)), Ok(Some(_))) {
            return Ok(());
        }
        let name = label(&base_name(name));
        let does = format!("runs a script whose #! names a {name} that the command made");
        Err(Refusal::stop(
            tracee,
            &does,
            &format!("run it as `{name} SCRIPT`, or make that beforehand"),
        ))
    }

    /// `path` is not taken.
    fn open(&mut self, tracee: Tracee, path: &Path, flags: i32) -> Place {
        let Some(file) = self.shadow.file(path)? else {
            if flags & libc::O_CREAT == 0 {
                return Err(Errno::ENOENT.into());
            }
            return self.change(tracee, path, Effect::Create);
        };
        if flags & libc::O_CREAT != 0 && flags & libc::O_EXCL != 0 {
            return Err(Errno::EEXIST.into());
        }
        if let Some(process) = process_of(path) {
            let is_own = self.processes.contains(&process) && self.is_own_file(path, &file, flags);
            if is_own || (!writes(flags) && !file.is_symlink()) {
                return Ok(None);
            }
            return Err(Refusal::stop(tracee, "opens another process's file in /proc", ""));
        }
        let (kind, is_stream) = (file.file_type(), !(file.is_file() || file.is_dir()));
        if kind.is_symlink() || kind.is_socket() || !(writes(flags) || is_stream) {
            return Ok(None);
        }
        self.shadow
            .allows(path, if writes(flags) { AccessFlags::W_OK } else { AccessFlags::R_OK })?;
        if file.is_dir() {
            let is_temporary = flags & libc::O_TMPFILE == libc::O_TMPFILE;
            if !is_temporary {
                return Err(Errno::EISDIR.into());
            }
            self.shadow.make_room(path).map(Some).map_err(|error| no_copy(tracee, path, &error))
        } else if file.is_file() {
            self.take(tracee, path, flags & libc::O_TRUNC == 0 || file.nlink() > 1)
        } else if flags & libc::O_DIRECTORY != 0 {
            Err(Errno::ENOTDIR.into())
        } else {
            self.open_stream(tracee, path, &file)
        }
    }

    /// Whether what one of the repeat's processes has in /proc is nobody else's.
    fn is_own_file(&self, path: &Path, file: &Metadata, flags: i32) -> bool {
        let is_own = |target: PathBuf| !self.is_real(&target);
        !file.is_symlink() || !writes(flags) || fs::read_link(path).is_ok_and(is_own)
    }

    /// Whether the kernel's name for an open file is that of one outside the repeat.
    fn is_real(&self, name: &Path) -> bool {
        let is_memory = has_no_name(name) && name.as_os_str().as_bytes().starts_with(b"/memfd:");
        name.is_absolute() && !name.starts_with(self.shadow.root()) && !is_memory
    }

    fn open_stream(&mut self, tracee: Tracee, path: &Path, file: &Metadata) -> Place {
        let name = label(&base_name(path));
        if file.file_type().is_fifo() {
            let what = format!("opens the FIFO {name}, which cannot be rewound");
            return Err(Refusal::stop(
                tracee,
                &what,
                "use a file, or make the FIFO anew in each run",
            ));
        }
        if enclave::lacks_device(file.mode(), file.rdev()) {
            let stop = Refusal::stop(tracee, &format!("opens the device {name}"), "");
            return Err(stop.lacking(tracee, Facility::Device, Some(&name)));
        }
        Ok(self.streams.terminal_for(tracee, file.rdev())?)
    }

    /// `path` is not taken.
    fn change(&mut self, tracee: Tracee, path: &Path, effect: Effect) -> Place {
        let file = self.shadow.file(path)?;
        let is_directory = file.as_ref().is_some_and(Metadata::is_dir);
        match (effect, &file) {
            (Effect::Create, Some(_)) => return Err(Errno::EEXIST.into()),
            (Effect::Create | Effect::Replace, None) => {}
            (_, None) => return Err(Errno::ENOENT.into()),
            (Effect::Link, _) if is_directory => return Err(Errno::EPERM.into()),
            // A file without a name. One from outside cannot be given a new one.
            (Effect::Link, _) if process_of(path).is_some() => return Ok(None),
            (Effect::Describe, Some(file)) if !file.is_file() || process_of(path).is_some() => {
                if is_directory && file.uid() == geteuid().as_raw() {
                    self.shadow.unlocked.insert(path.into());
                }
                return Err(Refusal::Return(0));
            }
            (Effect::Describe | Effect::Link, _) => return self.take(tracee, path, true),
            _ => {}
        }
        let parent = path.parent().ok_or(Errno::EBUSY)?;
        self.shadow.allows(parent, AccessFlags::W_OK | AccessFlags::X_OK)?;
        if is_directory && effect != Effect::Move && !self.shadow.list(path)?.is_empty() {
            let errno = if let Effect::Remove(errno) = effect { errno } else { libc::ENOTEMPTY };
            return Err(Errno::from_raw(errno).into());
        }
        self.take(tracee, path, !matches!(effect, Effect::Remove(_)))
    }

    fn take(&mut self, tracee: Tracee, path: &Path, contents: bool) -> Place {
        self.shadow.take(path, contents).map(Some).map_err(|error| no_copy(tracee, path, &error))
    }

    /// A descriptor for reading is enough to change a file's mode, owner and times.
    pub fn describe_open_file(&self, tracee: Tracee, fd: u64) -> Verdict {
        self.spare_open_file(tracee, fd, Refusal::Return(0))
    }

    /// Lets a call go ahead only on a file of the repeat's own.
    pub fn spare_open_file(&self, tracee: Tracee, fd: u64, otherwise: Refusal) -> Verdict {
        let is_real = self.is_real(&seen(tracee, start_of(tracee, fd))?);
        if is_real { Err(otherwise) } else { Ok(Change::default()) }
    }

    /// Answers `getcwd` in the copy of a directory.
    pub fn name_working_directory(&self, tracee: Tracee, call: &Call) -> Verdict {
        let place = seen(tracee, tracee.working_directory())?;
        if self.is_real(&place) || has_no_name(&place) {
            return Ok(Change::default());
        }
        let name = [self.shadow.known_as(&place).as_os_str().as_bytes(), b"\0"].concat();
        if name.len() as u64 > call.arguments[1] {
            return Err(Errno::ERANGE.into());
        }
        seen(tracee, tracee.write(call.arguments[0], &name))?;
        Err(Refusal::Return(name.len() as i64))
    }

    /// Answers `getdents` for a real directory that the repeat has changed. The call itself becomes
    /// an `lseek`, so that the next one is known, on whichever copy of the descriptor.
    pub fn list(&mut self, tracee: Tracee, call: &Call) -> Verdict {
        let [fd, buffer, size, ..] = call.arguments;
        let directory = seen(tracee, start_of(tracee, fd))?;
        self.leftovers.note_listing(tracee, &self.shadow, &directory);
        if !self.shadow.has_changed(&directory) {
            return Ok(Change::default());
        }
        let mut offset = seen(tracee, tracee.about_file(fd, "pos"))?;
        if offset == 0 {
            offset = FIRST_LISTING + self.listings.len() as u64;
            let names = [".".into(), "..".into()].into_iter().chain(self.shadow.list(&directory)?);
            self.listings.push(names.collect());
        }
        let Some(listing) = self.listings.get_mut(offset.wrapping_sub(FIRST_LISTING) as usize)
        else {
            return Ok(Change::default());
        };
        let mut bytes = Vec::new();
        while let Some(name) = listing.front() {
            let entry = entry(&self.shadow, &directory, name, offset, call.number);
            if bytes.len() + entry.len() > size as u32 as usize {
                break;
            }
            bytes.extend(entry);
            listing.pop_front();
        }
        listing.shrink_to(2 * listing.len());
        seen(tracee, tracee.write(buffer, &bytes))?;
        Ok(Change {
            number: Some(libc::SYS_lseek),
            arguments: vec![(1, Argument::Value(offset)), (2, Argument::Value(0))],
            result: Some(bytes.len() as i64),
        })
    }
}

/// `AT_FDCWD`, as an argument.
pub const CWD: u64 = libc::AT_FDCWD as u64;

fn start_of(tracee: Tracee, directory: u64) -> io::Result<PathBuf> {
    if directory as i32 == libc::AT_FDCWD {
        return tracee.working_directory();
    }
    let is_closed = |error: &io::Error| error.kind() == io::ErrorKind::NotFound;
    tracee.name_of_file(directory).map_err(|e| if is_closed(&e) { Errno::EBADF.into() } else { e })
}

fn writes(flags: i32) -> bool {
    flags & (libc::O_ACCMODE | libc::O_CREAT | libc::O_TRUNC) != 0
}

/// The process in whose part of /proc a path is.
fn process_of(path: &Path) -> Option<i32> {
    path.strip_prefix("/proc").ok()?.iter().next()?.to_str()?.parse().ok()
}

fn no_copy(tracee: Tracee, path: &Path, error: &io::Error) -> Refusal {
    let what = format!("changes {}, which cannot be copied: {error}", label(&base_name(path)));
    Refusal::stop(tracee, &what, "set TMPDIR to a directory with room for it")
}

/// A `linux_dirent64`, or the older `linux_dirent`. Nothing for a file that is gone.
fn entry(shadow: &Shadow, directory: &Path, name: &OsStr, offset: u64, call: i64) -> Vec<u8> {
    let (inode, kind) = match shadow.file(&directory.join(name)) {
        Ok(Some(file)) => (file.ino(), (file.mode() >> 12) as u8),
        Ok(None) => return Vec::new(),
        Err(_) => (1, libc::DT_UNKNOWN),
    };
    let length = (20 + name.len()).next_multiple_of(8);
    let head = [&inode.to_ne_bytes()[..], &offset.to_ne_bytes(), &(length as u16).to_ne_bytes()];
    let mut bytes = head.concat();
    bytes.extend(name.as_bytes());
    bytes.resize(length - 1, 0);
    bytes.insert(if call == libc::SYS_getdents64 { 18 } else { length - 1 }, kind);
    bytes
}
