//! The nodes that a job's guests run on, and each guest's addresses.

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

/// The most that one frame between guests carries. Large frames cost the nodes far less CPU time.
pub const LINK_MTU: u32 = 65_000;
/// Locally administered. The last two bytes of a guest's hardware address are its place.
const MAC_PREFIX: [u8; 4] = [2, 0, 0, 0];

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Nodes {
    /// In the scheduler's order. A guest that is linked to no other lists its own node alone.
    pub list: Vec<Node>,
    /// The places of this guest's node, and of the one that started the others.
    pub own: usize,
    pub first: usize,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Node {
    /// The scheduler's name for it.
    pub name: String,
    pub hostname: String,
    pub cpus: u32,
}

impl Nodes {
    pub fn are_linked(&self) -> bool {
        self.list.len() > 1
    }

    /// The places of the other guests.
    pub fn others(&self) -> impl Iterator<Item = usize> {
        (0..self.list.len()).filter(|place| *place != self.own)
    }

    /// Where the job's programs reach a guest. 198.18.0.0/15 is routed nowhere (RFC 2544).
    pub fn address(&self, place: usize) -> Ipv4Addr {
        if self.are_linked() { numbered(18, place) } else { Ipv4Addr::LOCALHOST }
    }

    /// Where WireGuard reaches it.
    pub fn carrier_address(place: usize) -> Ipv4Addr {
        numbered(19, place)
    }

    pub fn mac(place: usize) -> [u8; 6] {
        let ([a, b, c, d], [high, low]) = (MAC_PREFIX, (place as u16).to_be_bytes());
        [a, b, c, d, high, low]
    }

    /// The place of the guest that an Ethernet frame is for.
    pub fn destination(frame: &[u8]) -> Option<usize> {
        Some(u16::from_be_bytes(*frame.strip_prefix(&MAC_PREFIX)?.first_chunk()?).into())
    }

    /// MPI tells machines apart by their names, so nodes that share one go by the scheduler's.
    pub fn hostname(&self, place: usize) -> &str {
        let Node { name, hostname, .. } = &self.list[place];
        let sharing = self.list.iter().filter(|node| node.hostname == *hostname).count();
        if sharing > 1 { name } else { hostname }
    }
}

fn numbered(network: u8, place: usize) -> Ipv4Addr {
    let [high, low] = (place as u16 + 1).to_be_bytes();
    Ipv4Addr::new(198, network, high, low)
}
