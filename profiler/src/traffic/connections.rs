//! This machine's TCP connections with their counts, as sock_diag(7) lists them for any user.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ops::AddAssign;
use std::os::fd::AsRawFd;

use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType};
use serde::{Deserialize, Serialize};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const INET_DIAG_INFO: u16 = 2;
/// `ESTABLISHED`, `FIN_WAIT1`, `FIN_WAIT2`, `CLOSE_WAIT`, `LAST_ACK` and `CLOSING`.
const CONNECTED: u32 = 1 << 1 | 1 << 4 | 1 << 5 | 1 << 8 | 1 << 9 | 1 << 11;
/// The sizes of `nlmsghdr`, `inet_diag_req_v2` and `inet_diag_msg`.
const HEADER: usize = 16;
const REQUEST: usize = 56;
const ANSWER: usize = 72;
/// Offsets in `inet_diag_msg`.
const UNACKNOWLEDGED: usize = 60;
const INODE: usize = 68;
/// Offsets in `tcp_info`, which has had them all since Linux 4.6.
const SND_MSS: usize = 16;
const BYTES_ACKED: usize = 120;
const BYTES_RECEIVED: usize = 128;
const DATA_SEGS_IN: usize = 152;
const DATA_SEGS_OUT: usize = 156;

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Count {
    pub messages: u64,
    pub bytes: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Flow {
    pub sent: Count,
    pub received: Count,
}

#[derive(Debug, Clone, Copy)]
pub struct Connection {
    pub inode: u64,
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub flow: Flow,
}

impl Count {
    /// A message ends in a segment that is on average half full, and a short one is one segment.
    /// Those that TCP joins count as one, and cost only one wait.
    fn new(segments: u32, bytes: u64, full_bytes: u32) -> Self {
        let full = bytes / u64::from(full_bytes.max(1));
        // The kernel's count of segments wraps.
        let wraps = (full + (1 << 31)).saturating_sub(segments.into()) >> 32;
        let segments = u64::from(segments) + (wraps << 32);
        Self { messages: segments.min(2 * segments.saturating_sub(full)), bytes }
    }
}

impl AddAssign for Count {
    fn add_assign(&mut self, other: Self) {
        self.messages += other.messages;
        self.bytes += other.bytes;
    }
}

impl AddAssign for Flow {
    fn add_assign(&mut self, other: Self) {
        self.sent += other.sent;
        self.received += other.received;
    }
}

impl Flow {
    pub fn busier(&self) -> Count {
        Count {
            messages: self.sent.messages.max(self.received.messages),
            bytes: self.sent.bytes.max(self.received.bytes),
        }
    }
}

/// The error says why there is no list, in words for a profile.
pub fn connections() -> Result<Vec<Connection>, String> {
    let mut all = list(libc::AF_INET).map_err(|error| {
        format!("this kernel does not list TCP connections ({error}); it needs the module tcp_diag")
    })?;
    all.extend(list(libc::AF_INET6).unwrap_or_default());
    Ok(all)
}

fn list(family: i32) -> io::Result<Vec<Connection>> {
    let (kind, protocol) = (SockType::Datagram, SockProtocol::NetlinkSockDiag);
    let kernel = socket::socket(AddressFamily::Netlink, kind, SockFlag::SOCK_CLOEXEC, protocol)?;
    let mut request = [
        &((HEADER + REQUEST) as u32).to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &((libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16).to_ne_bytes(),
        &[0; 8],
        &[family as u8, libc::IPPROTO_TCP as u8, 1 << (INET_DIAG_INFO - 1), 0],
        &CONNECTED.to_ne_bytes(),
    ]
    .concat();
    request.resize(HEADER + REQUEST, 0);
    socket::send(kernel.as_raw_fd(), &request, MsgFlags::empty())?;
    let (mut found, mut buffer) = (Vec::new(), vec![0; 32 << 10]);
    loop {
        let length = socket::recv(kernel.as_raw_fd(), &mut buffer, MsgFlags::empty())?;
        let mut rest = &buffer[..length];
        while !rest.is_empty() {
            let (kind, body, next) = message(rest).ok_or(io::ErrorKind::InvalidData)?;
            if kind != SOCK_DIAG_BY_FAMILY {
                // The list's end and an error both begin with a negative errno, or zero.
                return match at(body, 0).map_or(0, i32::from_ne_bytes) {
                    0 => Ok(found),
                    errno => Err(io::Error::from_raw_os_error(-errno)),
                };
            }
            match connection(body) {
                Some(connection) => found.push(connection),
                // What is left of a socket that was closed has neither an inode nor counts.
                None if at(body, INODE) == Some([0; 4]) => {}
                None => return Err(io::ErrorKind::Unsupported.into()),
            }
            rest = next;
        }
    }
}

fn at<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

/// The first message's type and body, and what follows it.
fn message(bytes: &[u8]) -> Option<(u16, &[u8], &[u8])> {
    let length = u32::from_ne_bytes(at(bytes, 0)?) as usize;
    let next = bytes.get(length.next_multiple_of(4)..).unwrap_or_default();
    Some((u16::from_ne_bytes(at(bytes, 4)?), bytes.get(HEADER..length)?, next))
}

fn connection(answer: &[u8]) -> Option<Connection> {
    let word = |bytes, offset| at(bytes, offset).map(u32::from_ne_bytes);
    let end = |port, host| {
        let host: IpAddr = match i32::from(*answer.first()?) {
            libc::AF_INET => at::<4>(answer, host)?.into(),
            _ => at::<16>(answer, host)?.into(),
        };
        Some(SocketAddr::new(host.to_canonical(), u16::from_be_bytes(at(answer, port)?)))
    };
    let mut attributes = answer.get(ANSWER..)?;
    let info = loop {
        let length = usize::from(u16::from_ne_bytes(at(attributes, 0)?)).max(4);
        if u16::from_ne_bytes(at(attributes, 2)?) == INET_DIAG_INFO {
            break attributes.get(4..length)?;
        }
        attributes = attributes.get(length.next_multiple_of(4)..)?;
    };
    let count = |segments, bytes, more: u32| {
        let bytes = u64::from_ne_bytes(at(info, bytes)?) + u64::from(more);
        Some(Count::new(word(info, segments)?, bytes, word(info, SND_MSS)?))
    };
    let unacknowledged = word(answer, UNACKNOWLEDGED)?;
    Some(Connection {
        inode: word(answer, INODE)?.into(),
        local: end(4, 8)?,
        peer: end(6, 24)?,
        flow: Flow {
            sent: count(DATA_SEGS_OUT, BYTES_ACKED, unacknowledged)?,
            received: count(DATA_SEGS_IN, BYTES_RECEIVED, 0)?,
        },
    })
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_connection_is_counted_after_its_other_end_has_closed() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut sender = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (mut receiver, peer) = listener.accept().unwrap();
        sender.write_all(&[0; 1000]).unwrap();
        drop(sender);
        receiver.read_to_end(&mut Vec::new()).unwrap();
        // The end of the stream is acknowledged late.
        std::thread::sleep(std::time::Duration::from_millis(100));
        let own = connections().unwrap().into_iter().find(|end| end.peer == peer).unwrap();
        // That end counts as a byte.
        assert_eq!(own.flow.received, Count { messages: 1, bytes: 1001 });
    }

    #[test]
    fn a_long_message_is_not_its_segments_even_after_their_count_wraps() {
        assert_eq!(Count::new(1000, 8000, 1448).messages, 1000);
        for messages in [1000, 10_000_000] {
            let (segments, bytes) = (messages * 725, messages * (724 * 1448 + 724));
            assert_eq!(Count::new(segments as u32, bytes, 1448).messages, messages);
        }
    }
}
