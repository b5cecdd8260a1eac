//! Loopback, and either QEMU's user network or an address that leads nowhere.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpStream};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};
use teesched_protocol::{Boot, Network};

use crate::system;

/// QEMU's user network always has these addresses. Its own /8 default would hide a 10.x cluster.
const ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);
const NETMASK: Ipv4Addr = Ipv4Addr::new(255, 255, 255, 0);
const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);

/// A server in the guest answers at once unless its queue is full.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(500);
/// The counters in /proc/net/snmp of packets and connections that reached nobody.
const FAILURES: [&str; 3] = ["OutNoRoutes", "AttemptFails", "NoPorts"];

pub fn start(network: Network) -> Result<()> {
    let control = control()?;
    bring_up(&control, "lo").context("cannot start loopback")?;
    match network {
        // With loopback alone, `getaddrinfo` finds not even localhost under AI_ADDRCONFIG.
        Network::None(_) => assign(&control, "dummy0", own_address(network), Ipv4Addr::BROADCAST),
        Network::Link => Ok(()),
        Network::User => {
            system::load_modules("network")?;
            assign(&control, "eth0", ADDRESS, NETMASK).and_then(|()| add_gateway(&control))
        }
    }
    .context("cannot start the guest's network")
}

/// Connects to whatever listens on `port` in the guest.
pub fn connect(boot: &Boot, port: u16) -> io::Result<OwnedFd> {
    let Boot { nodes, network, .. } = boot;
    let own = if nodes.are_linked() { nodes.address(nodes.own) } else { own_address(*network) };
    let addresses: [IpAddr; 3] =
        [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into(), own.into()];
    let attempt = |ip| TcpStream::connect_timeout(&(ip, port).into(), CONNECT_TIMEOUT).ok();
    let stream = addresses.into_iter().find_map(attempt).ok_or(io::ErrorKind::ConnectionRefused)?;
    stream.set_nodelay(true)?;
    Ok(stream.into())
}

/// How often anything in the guest has tried to reach something that is not there.
pub fn failures() -> u64 {
    let text = std::fs::read_to_string("/proc/net/snmp").unwrap_or_default();
    // Each line of names is followed by a line of values.
    let lines: Vec<&str> = text.lines().collect();
    let counters =
        lines.chunks_exact(2).flat_map(|pair| pair[0].split(' ').zip(pair[1].split(' ')));
    let failed = counters.filter(|(name, _)| FAILURES.contains(name));
    failed.filter_map(|(_, count)| count.parse::<u64>().ok()).sum()
}

/// A socket by which to set up the interfaces of this thread's network.
pub fn control() -> nix::Result<OwnedFd> {
    socket(AddressFamily::Inet, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)
}

/// Says for good which hardware address `ip` has.
pub fn add_neighbour(control: &OwnedFd, ip: Ipv4Addr, mac: [u8; 6]) -> nix::Result<()> {
    // SAFETY: all zeroes is a valid arpreq.
    let mut entry: libc::arpreq = unsafe { std::mem::zeroed() };
    entry.arp_pa = address(ip);
    entry.arp_ha.sa_family = libc::ARPHRD_ETHER;
    entry.arp_ha.sa_data[..6].copy_from_slice(&mac.map(|byte| byte as libc::c_char));
    entry.arp_flags = libc::ATF_PERM | libc::ATF_COM;
    ioctl(control, libc::SIOCSARP, &entry)
}

fn own_address(network: Network) -> Ipv4Addr {
    if let Network::None(Some(address)) = network { address } else { ADDRESS }
}

/// Gives an interface its address, and brings it up.
pub fn assign(control: &OwnedFd, name: &str, ip: Ipv4Addr, mask: Ipv4Addr) -> nix::Result<()> {
    for (request, value) in [(libc::SIOCSIFADDR, ip), (libc::SIOCSIFNETMASK, mask)] {
        let mut settings = interface(name);
        settings.ifr_ifru.ifru_addr = address(value);
        ioctl(control, request, &settings)?;
    }
    bring_up(control, name)
}

fn add_gateway(control: &OwnedFd) -> nix::Result<()> {
    // SAFETY: all zeroes is a valid rtentry.
    let mut route: libc::rtentry = unsafe { std::mem::zeroed() };
    route.rt_dst = address(Ipv4Addr::UNSPECIFIED);
    route.rt_genmask = address(Ipv4Addr::UNSPECIFIED);
    route.rt_gateway = address(GATEWAY);
    route.rt_flags = libc::RTF_UP | libc::RTF_GATEWAY;
    ioctl(control, libc::SIOCADDRT, &route)
}

fn bring_up(control: &OwnedFd, name: &str) -> nix::Result<()> {
    let mut settings = interface(name);
    settings.ifr_ifru.ifru_flags = libc::IFF_UP as i16;
    ioctl(control, libc::SIOCSIFFLAGS, &settings)
}

fn interface(name: &str) -> libc::ifreq {
    // SAFETY: all zeroes is a valid ifreq.
    let mut settings: libc::ifreq = unsafe { std::mem::zeroed() };
    for (slot, byte) in settings.ifr_name.iter_mut().zip(name.bytes()) {
        *slot = byte as libc::c_char;
    }
    settings
}

fn address(ip: Ipv4Addr) -> libc::sockaddr {
    let mut sa_data = [0; 14];
    sa_data[2..6].copy_from_slice(&ip.octets().map(|byte| byte as libc::c_char));
    libc::sockaddr { sa_family: libc::AF_INET as u16, sa_data }
}

fn ioctl<T>(control: &OwnedFd, request: libc::c_ulong, argument: &T) -> nix::Result<()> {
    // SAFETY: each caller passes the structure that its request reads.
    let result = unsafe { libc::ioctl(control.as_raw_fd(), request, std::ptr::from_ref(argument)) };
    nix::Error::result(result).map(drop)
}
