//! Keeping a repeat from talking to programs outside it, which would act on each request again.

use std::ffi::OsStr;
use std::fs::File;
use std::net::{IpAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use rustc_hash::{FxHashMap, FxHashSet};
use teesched_common::enclave;
use teesched_common::profile::{Facility, label};

use super::Guard;
use super::files::CWD;
use crate::repeat::paths::Effect;
use crate::repeat::tracee::{Call, Tracee, base_name};
use crate::repeat::verdict::{Argument, Change, Refusal, Verdict, seen};

const DNS_PORT: u16 = 53;
const UNIX: [u8; 2] = (libc::AF_UNIX as u16).to_ne_bytes();

#[derive(Default)]
pub struct Sockets {
    /// The inode numbers of those that the repeat has bound.
    bound: FxHashSet<u64>,
    /// Datagram sockets that are connected to another program, and its port.
    aimed: FxHashMap<u64, u16>,
    /// The directories that hold its Unix sockets.
    directories: FxHashMap<PathBuf, File>,
}

enum Address {
    Path(PathBuf),
    /// As /proc shows it.
    Abstract(String),
    Internet(IpAddr, u16),
}

impl Address {
    fn read(tracee: Tracee, address: u64, length: u64) -> Result<Option<Self>, Refusal> {
        let length = (length as u32 as usize).min(size_of::<libc::sockaddr_un>());
        if address == 0 || length == 0 {
            return Ok(None);
        }
        Ok(Self::parse(&seen(tracee, tracee.bytes(address, length))?))
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let (family, rest) = bytes.split_first_chunk()?;
        let internet = |host: IpAddr| {
            Some(Self::Internet(host.to_canonical(), u16::from_be_bytes(*rest.first_chunk()?)))
        };
        match (i32::from(u16::from_ne_bytes(*family)), rest) {
            (libc::AF_INET, _) => internet((*rest.get(2..)?.first_chunk::<4>()?).into()),
            (libc::AF_INET6, _) => internet((*rest.get(6..)?.first_chunk::<16>()?).into()),
            (libc::AF_UNIX, [0, ..]) => {
                Some(Self::Abstract(String::from_utf8_lossy(rest).replace('\0', "@")))
            }
            (libc::AF_UNIX, [_, ..]) => {
                Some(Self::Path(OsStr::from_bytes(rest.split(|byte| *byte == 0).next()?).into()))
            }
            _ => None,
        }
    }
}

fn talks_on(tracee: Tracee, port: u16) -> Refusal {
    Refusal::stop(tracee, &format!("talks to another program on port {port}"), "")
}

impl Sockets {
    /// Refuses a datagram for another program.
    pub fn check_sending(&self, tracee: Tracee, call: &Call) -> Result<(), Refusal> {
        use libc::{SYS_sendmmsg, SYS_sendmsg, SYS_sendto, SYS_write, SYS_writev};
        let sends = [SYS_write, SYS_writev, SYS_sendto, SYS_sendmsg, SYS_sendmmsg];
        if self.aimed.is_empty() || !sends.contains(&call.number) {
            return Ok(());
        }
        let socket =
            tracee.file(call.arguments[0]).ok().filter(|file| file.file_type().is_socket());
        let port = socket.and_then(|socket| self.aimed.get(&socket.ino()));
        port.map_or(Ok(()), |port| Err(talks_on(tracee, *port)))
    }

    /// An address for a socket among the copies, whose whole path may be too long for one.
    fn short_address(&mut self, place: &Path) -> Result<Vec<u8>, Refusal> {
        let (directory, name) = place.parent().zip(place.file_name()).ok_or(Errno::ENOENT)?;
        let open = File::options().read(true).custom_flags(libc::O_PATH).open(directory)?;
        let is_it = |old: &File| {
            old.metadata().ok().map(|m| m.ino()) == open.metadata().ok().map(|m| m.ino())
        };
        if !self.directories.get(directory).is_some_and(is_it) {
            self.directories.insert(directory.into(), open);
        }
        let link =
            format!("/proc/{}/fd/{}/", std::process::id(), self.directories[directory].as_raw_fd());
        Ok([&UNIX, link.as_bytes(), name.as_bytes()].concat())
    }

    /// Whether sockets of others, and none of the repeat's, are in a table of /proc/net. `inode`
    /// gives the inode number in a row that is about the address.
    fn are_foreign(
        &self,
        tracee: Tracee,
        tables: &[&str],
        inode: impl Fn(&str) -> Option<u64>,
    ) -> Option<bool> {
        let text: String = tables.iter().map(|table| tracee.sockets(table)).collect();
        let inodes: Vec<u64> = text.lines().filter_map(inode).filter(|inode| *inode != 0).collect();
        (!inodes.is_empty()).then(|| !inodes.iter().any(|inode| self.bound.contains(inode)))
    }
}

impl Guard {
    pub fn socket_call(&mut self, tracee: Tracee, call: &Call) -> Verdict {
        let [fd, second, third, ..] = call.arguments;
        if [libc::SYS_bind, libc::SYS_listen].contains(&call.number) {
            self.sockets.bound.insert(seen(tracee, tracee.file(fd))?.ino());
        }
        let index = match call.number {
            libc::SYS_bind | libc::SYS_connect => 1,
            libc::SYS_sendto => 4,
            libc::SYS_sendmsg => return self.send(tracee, call, second, 1),
            libc::SYS_sendmmsg => return self.send(tracee, call, second, third as u32),
            _ => return Ok(Change::default()),
        };
        let place = match Address::read(tracee, call.arguments[index], call.arguments[index + 1])? {
            Some(Address::Path(name)) if call.number == libc::SYS_bind => {
                let exists = -i64::from(libc::EEXIST);
                match self.locate(tracee, CWD, &name, false, Effect::Create) {
                    Err(Refusal::Return(result)) if result == exists => Err(Errno::EADDRINUSE)?,
                    place => place?,
                }
            }
            Some(address) if call.number != libc::SYS_bind => self.reach(tracee, call, &address)?,
            _ => None,
        };
        let Some(place) = place else { return Ok(Change::default()) };
        let address = self.sockets.short_address(&place)?;
        let length = Argument::Value(address.len() as u64);
        let arguments = vec![(index, Argument::Bytes(address)), (index + 1, length)];
        Ok(Change { arguments, ..Change::default() })
    }

    /// `headers` is a `msghdr`, or an array of `mmsghdr`.
    fn send(&mut self, tracee: Tracee, call: &Call, headers: u64, count: u32) -> Verdict {
        for index in 0..u64::from(count.min(libc::UIO_MAXIOV as u32)) {
            let header = headers.wrapping_add(index * size_of::<libc::mmsghdr>() as u64);
            let [name, length] = seen(tracee, tracee.words(header))?;
            let Some(address) = Address::read(tracee, name, length)? else { continue };
            if self.reach(tracee, call, &address)?.is_some() {
                return Err(Refusal::stop(tracee, "uses sendmsg on a socket's copy", ""));
            }
        }
        Ok(Change::default())
    }

    /// Refuses an address that another program answers at. Returns the place of a Unix socket that
    /// is not where the repeat thinks.
    fn reach(
        &mut self,
        tracee: Tracee,
        call: &Call,
        address: &Address,
    ) -> Result<Option<PathBuf>, Refusal> {
        let the_nodes = |name: &str| {
            let stop = Refusal::stop(tracee, &format!("talks to the socket {}", label(name)), "");
            stop.lacking(tracee, Facility::NodeSocket, Some(name))
        };
        match address {
            Address::Path(name) => {
                let start = seen(tracee, tracee.working_directory())?;
                let start = if name.is_absolute() { Path::new("/") } else { &start };
                let found = self.shadow.find(tracee, start, name, true);
                let path = found.path?;
                if !self.shadow.is_taken(&path) && !enclave::is_name_service(&path) {
                    // This sends nothing, and a server of another kind does not notice it.
                    let address = self.sockets.short_address(&path)?;
                    return match UnixDatagram::unbound()?.connect(OsStr::from_bytes(&address[2..]))
                    {
                        Err(error) if error.raw_os_error() != Some(libc::EPROTOTYPE) => {
                            Err(error.into())
                        }
                        _ => Err(the_nodes(&base_name(&path))),
                    };
                }
                Ok(found.is_diverted.then(|| self.shadow.place(&path)))
            }
            Address::Abstract(name) => {
                let inode = |row: &str| {
                    row.strip_suffix(name.as_str())?
                        .strip_suffix(' ')?
                        .rsplit(' ')
                        .next()?
                        .parse()
                        .ok()
                };
                if self.sockets.are_foreign(tracee, &["unix"], inode) == Some(true) {
                    let short = base_name(Path::new(name[1..].trim_end_matches('@')));
                    return Err(the_nodes(&format!("@{short}")));
                }
                Ok(None)
            }
            Address::Internet(_, DNS_PORT) => Ok(None),
            Address::Internet(host, port) => {
                let own = seen(tracee, tracee.file(call.arguments[0]))?.ino();
                let is_datagram = tracee.protocol(call.arguments[0]).starts_with("UDP");
                let tables = if is_datagram { ["udp", "udp6"] } else { ["tcp", "tcp6"] };
                let inode = |row: &str| {
                    let fields: Vec<_> = row.split_whitespace().collect();
                    let is_it = fields.get(1)?.ends_with(&format!(":{port:04X}"));
                    fields.get(9).filter(|_| is_it)?.parse().ok().filter(|inode| *inode != own)
                };
                let is_local = !host.is_multicast() && UdpSocket::bind((*host, 0)).is_ok();
                if is_local && self.sockets.are_foreign(tracee, &tables, inode) != Some(true) {
                    Ok(None)
                } else if is_datagram && call.number == libc::SYS_connect {
                    // `getaddrinfo` does this to rank addresses, and sends nothing.
                    self.sockets.aimed.insert(own, *port);
                    Ok(None)
                } else {
                    Err(talks_on(tracee, *port))
                }
            }
        }
    }
}
