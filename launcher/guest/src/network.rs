//! Loopback, and QEMU's user network where the site allows it.

use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Context, Result};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};

use crate::system;

/// QEMU's user network always has these addresses. Its own /8 default would hide a 10.x cluster.
const ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);
const NETMASK: Ipv4Addr = Ipv4Addr::new(255, 255, 255, 0);
const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);

pub fn start(user_network: bool) -> Result<()> {
    let control = socket(AddressFamily::Inet, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
    bring_up(&control, "lo").context("cannot start loopback")?;
    if user_network {
        system::load_modules("network")?;
        connect(&control, "eth0").context("cannot start the guest's network")?;
    }
    Ok(())
}

fn connect(control: &OwnedFd, name: &str) -> nix::Result<()> {
    for (request, value) in [(libc::SIOCSIFADDR, ADDRESS), (libc::SIOCSIFNETMASK, NETMASK)] {
        let mut settings = interface(name);
        settings.ifr_ifru.ifru_addr = address(value);
        ioctl(control, request, &settings)?;
    }
    bring_up(control, name)?;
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
