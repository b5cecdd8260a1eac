//! How many connections the broker takes, and how fast.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use teesched_common::sealed::MAX_TASKS;

/// A whole cluster may be behind one address, and start the largest array at once. Each task calls
/// up to three times.
const BURST: u32 = 3 * MAX_TASKS as u32;
const INTERVAL: Duration = Duration::from_millis(20);
const OPEN_FOR_EACH: usize = 1024;
const OPEN_IN_ALL: usize = 2048;
const MAX_PEERS: usize = 10_000;

/// Held for as long as a connection is open.
pub type Ticket = [Arc<()>; 2];

#[derive(Default)]
pub struct Throttle {
    open: Arc<()>,
    peers: HashMap<IpAddr, Peer>,
}

struct Peer {
    open: Arc<()>,
    /// When it will have its whole burst again.
    rested: Instant,
}

impl Throttle {
    pub fn admit(&mut self, address: IpAddr, now: Instant) -> Option<Ticket> {
        // One machine has a whole IPv6 network.
        let address = match address.to_canonical() {
            IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
            address @ IpAddr::V4(_) => address,
        };
        if self.peers.len() >= MAX_PEERS {
            self.peers.retain(|_, peer| peer.rested > now || Arc::strong_count(&peer.open) > 1);
        }
        if self.peers.len() >= MAX_PEERS || Arc::strong_count(&self.open) > OPEN_IN_ALL {
            return None;
        }
        let peer = self.peers.entry(address).or_insert(Peer { open: Arc::default(), rested: now });
        let rested = peer.rested.max(now) + INTERVAL;
        if rested > now + INTERVAL * BURST || Arc::strong_count(&peer.open) > OPEN_FOR_EACH {
            return None;
        }
        peer.rested = rested;
        Some([Arc::clone(&self.open), Arc::clone(&peer.open)])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_is_held_to_its_rate_and_its_share_and_others_are_not() {
        let (mut throttle, start) = (Throttle::default(), Instant::now());
        let mut admit = |peer: &str, at| throttle.admit(peer.parse().unwrap(), at);
        assert_eq!(
            (0..50_000).filter_map(|n| admit(&format!("fd00::{n:x}"), start)).count(),
            30_000
        );
        let second = start + Duration::from_secs(1);
        assert_eq!((0..999).filter_map(|_| admit("fd00::1", second)).count(), 50);
        let held: Vec<_> = (0..9999).filter_map(|_| admit("127.0.0.1", start)).collect();
        assert_eq!(held.len(), 1024);
        let others: Vec<_> =
            (0..9998).filter_map(|n| admit(&format!("fd00:{}::", n + 1), start)).collect();
        assert_eq!(held.len() + others.len(), 2048);
        drop(held);
        assert!(admit("127.0.0.1", start).is_some());
    }
}
