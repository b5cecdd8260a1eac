//! The descriptors that the command inherits, and what a repeat gets in their place.

use std::fs::{self, File, Metadata};
use std::io::{self, IsTerminal, Read, Seek, SeekFrom};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, OFlag, fcntl};
use nix::pty::openpty;
use nix::sys::termios::{self, SetArg, SpecialCharacterIndices};
use nix::unistd::ttyname;
use teesched_common::enclave;

use super::tracee::{Call, Tracee};
use super::verdict::Refusal;

/// /dev/tty and /dev/ptmx, in Linux's `devices.txt`.
const CONTROLLING_TERMINAL: u64 = libc::makedev(5, 0);
const NEW_TERMINAL: u64 = libc::makedev(5, 2);
/// Null, zero, full and the random numbers.
const MEMORY_DEVICES: u32 = 1;

/// A descriptor as it was before the first run.
pub struct Inherited {
    fd: RawFd,
    /// Shares its offset with `fd`.
    file: File,
    before: Metadata,
    access: OFlag,
    offset: Option<u64>,
}

impl Inherited {
    pub fn all() -> io::Result<Vec<Self>> {
        let entries = fs::read_dir("/proc/self/fd")?.flatten();
        let fds: Vec<RawFd> =
            entries.filter_map(|e| e.file_name().to_str()?.parse().ok()).collect();
        // SAFETY: nothing closes a descriptor meanwhile, and one that is closed only gives errors.
        let borrow = |fd| unsafe { BorrowedFd::borrow_raw(fd) };
        let stays_open = |fd: &RawFd| fcntl(borrow(*fd), FcntlArg::F_GETFD) == Ok(0);
        let describe = |fd| {
            let mut file = File::from(borrow(fd).try_clone_to_owned()?);
            let access =
                OFlag::from_bits_retain(fcntl(&file, FcntlArg::F_GETFL)?) & OFlag::O_ACCMODE;
            let before = file.metadata()?;
            let is_stored = before.is_file() || before.file_type().is_block_device();
            let offset = file.stream_position().ok().filter(|_| is_stored);
            Ok(Self { fd, file, before, access, offset })
        };
        fds.into_iter().filter(stays_open).map(describe).collect()
    }

    fn name(&self) -> String {
        if self.fd == 0 { "standard input".into() } else { format!("descriptor {}", self.fd) }
    }
}

/// One repeat's descriptors.
#[derive(Default)]
pub struct Streams {
    replacements: Vec<(RawFd, OwnedFd)>,
    /// The offsets to put back, as the first run left them.
    rewound: Vec<(File, u64)>,
    /// What stands in for an input that cannot be rewound, and that input's name.
    spent: Vec<(Metadata, String)>,
    /// The other ends of those that take output too.
    far_ends: Vec<File>,
    /// The terminals that there were before the repeat.
    foreign_terminals: Vec<u64>,
    terminal: Option<OwnedFd>,
}

impl Streams {
    /// Copies of files go to `folder`.
    pub fn new(inherited: &[Inherited], folder: &Path) -> Result<Self> {
        let mut streams = Self::default();
        let terminals = fs::read_dir("/dev/pts").into_iter().flatten().flatten();
        streams.foreign_terminals.extend(terminals.filter_map(|e| Some(e.metadata().ok()?.rdev())));
        for stream in inherited {
            let replacement = streams.replace(stream, folder)?;
            streams.replacements.extend(replacement.map(|new| (stream.fd, new)));
        }
        Ok(streams)
    }

    fn replace(&mut self, stream: &Inherited, folder: &Path) -> Result<Option<OwnedFd>> {
        let Inherited { fd, before, access, .. } = stream;
        let (mut file, kind) = (&stream.file, before.file_type());
        let is_endless = kind.is_char_device()
            && libc::major(before.rdev()) == MEMORY_DEVICES
            && !enclave::lacks_device(before.mode(), before.rdev());
        if is_endless || before.is_dir() {
            return Ok(None);
        }
        if *access == OFlag::O_WRONLY || [1, 2].contains(fd) {
            if before.is_file() {
                return Ok(Some(tempfile::tempfile_in(folder)?.into()));
            }
            // `grep` and `cmp` do less when their output is /dev/null.
            return Ok(Some(File::options().write(true).open("/dev/zero")?.into()));
        }
        if let Some(offset) =
            stream.offset.filter(|_| before.is_file() || *access == OFlag::O_RDONLY)
        {
            let now = file.metadata()?;
            let is_same = (now.len(), now.modified()?) == (before.len(), before.modified()?);
            ensure!(
                is_same || *fd != 0,
                "the command is not repeated, since the first run changed its standard input; \
                 write the result to another file"
            );
            self.rewound.push((file.try_clone()?, file.stream_position()?));
            if *access == OFlag::O_RDONLY {
                file.seek(SeekFrom::Start(offset))?;
                return Ok(None);
            }
            let mut copy = tempfile::tempfile_in(folder)?;
            file.rewind()?;
            io::copy(&mut file, &mut copy)?;
            copy.seek(SeekFrom::Start(offset))?;
            return Ok(Some(copy.into()));
        }
        if file.is_terminal() {
            return Ok(Some(self.terminal()?.try_clone()?));
        }
        let (near, what) = if *access == OFlag::O_RDONLY {
            (os_pipe::pipe()?.0.into(), if kind.is_fifo() { "a pipe" } else { "a device" })
        } else {
            let (near, far) = UnixStream::pair()?;
            far.shutdown(Shutdown::Write)?;
            far.set_nonblocking(true)?;
            self.far_ends.push(OwnedFd::from(far).into());
            (near.into(), if kind.is_socket() { "a socket" } else { "a stream" })
        };
        self.spend(&near, format!("{}, {what}", stream.name()))?;
        Ok(Some(near))
    }

    pub fn send_errors_to(&mut self, file: File) {
        self.replacements.push((libc::STDERR_FILENO, file.into()));
    }

    fn spend(&mut self, near: &OwnedFd, name: String) -> io::Result<()> {
        self.spent.push((File::from(near.try_clone()?).metadata()?, name));
        Ok(())
    }

    /// A terminal at which nobody types or looks.
    fn terminal(&mut self) -> io::Result<&OwnedFd> {
        let terminal = if let Some(terminal) = self.terminal.take() {
            terminal
        } else {
            let pair = openpty(None, None)?;
            for end in [&pair.master, &pair.slave] {
                fcntl(end, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
            }
            fcntl(&pair.master, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
            let mut never_waits = termios::tcgetattr(&pair.slave)?;
            termios::cfmakeraw(&mut never_waits);
            never_waits.control_chars[SpecialCharacterIndices::VMIN as usize] = 0;
            termios::tcsetattr(&pair.slave, SetArg::TCSANOW, &never_waits)?;
            self.far_ends.push(pair.master.into());
            self.spend(&pair.slave, "the terminal".into())?;
            pair.slave
        };
        Ok(self.terminal.insert(terminal))
    }

    /// What to open in place of a device that an enclave has, if it is one of the user's terminals.
    pub fn terminal_for(&mut self, tracee: Tracee, device: u64) -> io::Result<Option<PathBuf>> {
        let device = if device == CONTROLLING_TERMINAL { tracee.terminal() } else { device };
        let is_console = [4, 5].contains(&libc::major(device));
        if device == NEW_TERMINAL || !(is_console || self.foreign_terminals.contains(&device)) {
            return Ok(None);
        }
        Ok(Some(ttyname(self.terminal()?)?))
    }

    /// In the process that is about to become the command.
    pub fn install(&self) -> nix::Result<()> {
        self.replacements.iter().try_for_each(|(fd, new)| {
            // SAFETY: `fd` is inherited, so nothing in the profiler owns it.
            Errno::result(unsafe { libc::dup2(new.as_raw_fd(), *fd) }).map(drop)
        })
    }

    /// Throws away what the repeat has written.
    pub fn drain(&self) {
        for mut end in &self.far_ends {
            while end.read(&mut [0; 4096]).is_ok_and(|length| length > 0) {}
        }
    }

    /// Refuses a call that reads an input which the first run has used up.
    pub fn check_reading(&self, tracee: Tracee, call: &Call) -> Result<(), Refusal> {
        let fd = match call.number {
            _ if self.spent.is_empty() => return Ok(()),
            libc::SYS_read
            | libc::SYS_readv
            | libc::SYS_preadv2
            | libc::SYS_splice
            | libc::SYS_tee
            | libc::SYS_recvfrom
            | libc::SYS_recvmsg
            | libc::SYS_recvmmsg => call.arguments[0],
            libc::SYS_sendfile => call.arguments[1],
            _ => return Ok(()),
        };
        let Ok(file) = tracee.file(fd) else { return Ok(()) };
        let is_it = |spent: &Metadata| (spent.dev(), spent.ino()) == (file.dev(), file.ino());
        let Some((_, name)) = self.spent.iter().find(|(spent, _)| is_it(spent)) else {
            return Ok(());
        };
        let does = format!("reads {name}, which cannot be rewound");
        Err(Refusal::stop(tracee, &does, "give the input in a file, or /dev/null for none"))
    }
}

impl Drop for Streams {
    fn drop(&mut self) {
        for (file, offset) in &mut self.rewound {
            let _ = file.seek(SeekFrom::Start(*offset));
        }
    }
}
