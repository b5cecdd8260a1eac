//! The kinds of socket that an enclave lacks, and the passing of descriptors.

use std::io;

use teesched_common::profile::Facility;

use super::Use;
use crate::repeat::Tracee;

/// Linux takes no more messages in one `sendmmsg`.
const MAX_MESSAGES: u64 = 1024;
/// More than `net.core.optmem_max` lets through by default.
const MAX_CONTROL_BYTES: u64 = 1 << 20;

/// What it takes to send `count` messages: a `msghdr`, or an array of `mmsghdr`.
pub fn sending(tracee: Tracee, headers: u64, count: u64) -> io::Result<Option<Use>> {
    for index in 0..count.min(MAX_MESSAGES) {
        let header = headers.wrapping_add(index * size_of::<libc::mmsghdr>() as u64);
        let [_, _, _, _, control, control_length] = tracee.words(header)?;
        if passes_descriptors(tracee, control, control_length)? {
            return Ok(Some((Facility::DescriptorPassing, None)));
        }
    }
    Ok(None)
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
