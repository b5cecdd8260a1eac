//! Whose Unix socket a job talks to, and whether it passes descriptors.

use std::io;
use std::path::{Path, PathBuf};

use teesched_common::enclave;
use teesched_common::profile::Facility;

use super::Pending;
use super::tracee::{Tracee, base_name};

/// Linux takes no more messages in one `sendmmsg`.
const MAX_MESSAGES: u64 = 1024;
/// More than `net.core.optmem_max` lets through by default.
const MAX_CONTROL_BYTES: u64 = 1 << 20;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Address {
    /// Without links.
    Path(PathBuf),
    Abstract(Vec<u8>),
}

impl Address {
    /// Reads a `sockaddr`. `None` unless it names a Unix socket.
    pub fn read(tracee: Tracee, address: u64, length: u64) -> io::Result<Option<Self>> {
        if address == 0 {
            return Ok(None);
        }
        let length = (length as u32 as usize).min(size_of::<libc::sockaddr_un>());
        let bytes = tracee.bytes(address, length)?;
        Ok(match bytes.strip_prefix(&(libc::AF_UNIX as u16).to_ne_bytes()) {
            None | Some([]) => None,
            Some([0, name @ ..]) => Some(Self::Abstract(name.into())),
            Some(name) => Some(Self::Path(without_links(tracee.path(name)))),
        })
    }

    pub fn is_a_name_service(&self) -> bool {
        matches!(self, Self::Path(path) if enclave::is_name_service(path))
    }

    /// Without its directory, which may be sensitive.
    pub fn name(&self) -> String {
        match self {
            Self::Path(path) => base_name(path),
            Self::Abstract(name) => {
                let name = String::from_utf8_lossy(name);
                format!("@{}", base_name(Path::new(name.trim_end_matches('\0'))))
            }
        }
    }
}

/// A socket that is about to be bound does not exist yet, but its directory does.
fn without_links(path: PathBuf) -> PathBuf {
    let in_folder = || Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
    path.canonicalize().ok().or_else(in_folder).unwrap_or(path)
}

/// What it takes to send `count` messages: a `msghdr`, or an array of `mmsghdr`.
pub fn sending(tracee: Tracee, headers: u64, count: u64) -> io::Result<Option<Pending>> {
    let mut addresses = Vec::new();
    for index in 0..count.min(MAX_MESSAGES) {
        let header = headers.wrapping_add(index * size_of::<libc::mmsghdr>() as u64);
        let [name, name_length, _, _, control, control_length] = tracee.words(header)?;
        if passes_descriptors(tracee, control, control_length)? {
            return Ok(Some(Pending::Use(Facility::DescriptorPassing.into())));
        }
        addresses.extend(Address::read(tracee, name, name_length)?);
    }
    Ok(Some(Pending::Reach(addresses)))
}

fn passes_descriptors(tracee: Tracee, control: u64, length: u64) -> io::Result<bool> {
    const HEADER: u64 = size_of::<libc::cmsghdr>() as u64;
    let mut offset = 0;
    while offset + HEADER <= length.min(MAX_CONTROL_BYTES) {
        let [size, kind] = tracee.words(control.wrapping_add(offset))?;
        if (kind as i32, (kind >> 32) as i32) == (libc::SOL_SOCKET, libc::SCM_RIGHTS) {
            return Ok(true);
        }
        offset += size.clamp(HEADER, MAX_CONTROL_BYTES).next_multiple_of(8);
    }
    Ok(false)
}

/// Whether an enclave can do without, or has, a socket of this family and type. Netlink is only
/// ever a probe, as in `getaddrinfo`.
pub fn is_ordinary(family: i32, kind: i32) -> bool {
    let kind = without_flags(kind);
    match family {
        libc::AF_UNIX | libc::AF_NETLINK => true,
        libc::AF_INET | libc::AF_INET6 => matches!(kind, libc::SOCK_STREAM | libc::SOCK_DGRAM),
        _ => false,
    }
}

/// Gramine has no other kind of Unix socket.
pub fn is_stream(kind: i32) -> bool {
    without_flags(kind) == libc::SOCK_STREAM
}

fn without_flags(kind: i32) -> i32 {
    kind & !(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK)
}
