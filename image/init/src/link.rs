//! WireGuard between a job's guests, and this guest's place among them.
//!
//! The card that carries it is in a network namespace of its own. So the job sees only WireGuard's
//! interface, and can send nothing past it.

use std::fs::{self, File};
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use netlink_packet_core::{NLM_F_ACK, NLM_F_REQUEST};
use netlink_packet_route::RouteNetlinkMessage;
use netlink_packet_route::link::{LinkAttribute, LinkMessage};
use nix::mount::MsFlags;
use nix::sched::{CloneFlags, setns, unshare};
use serde::{Deserialize, Serialize};
use teesched_common::receipt::{Member, PublicKey, Roster};
use teesched_common::tmpdir;
use teesched_protocol::{Boot, LINK_MTU, Network, Nodes, receive, send};
use wireguard_control::{Backend, DeviceUpdate, Key, KeyPair, PeerConfigBuilder};

use crate::environment::Variables;
use crate::{network, system};

pub const INTERFACE: &str = "wg0";
const PLACE: &str = "/dev/teesched/place";
const PORT: u16 = 51_820;
/// WireGuard's header and tag, with room for the outer IP and UDP headers.
const OVERHEAD: u32 = 80;
const NETMASK: Ipv4Addr = Ipv4Addr::new(255, 255, 0, 0);

#[derive(Serialize, Deserialize)]
pub struct Place {
    pub nodes: Nodes,
    /// `None` under `teesched launch`.
    pub job_id: Option<u32>,
    /// Its other name, such as 12_3.
    pub in_array: Option<String>,
    /// `None` for a guest that is linked to no other.
    roster: Option<Roster>,
}

impl Place {
    pub fn read() -> io::Result<Self> {
        receive(File::open(PLACE)?)
    }

    /// What the guest puts in a task's hardware report.
    pub fn bind(&self, report_data: &[u8]) -> Vec<u8> {
        self.roster.as_ref().map_or_else(|| report_data.into(), |all| all.bind(report_data).into())
    }
}

/// `exchange` gives this guest's public key out, and returns those of all the guests.
pub fn start(
    boot: &Boot,
    exchange: impl FnOnce(PublicKey) -> io::Result<Vec<PublicKey>>,
) -> Result<()> {
    let nodes = &boot.nodes;
    let roster = nodes.are_linked().then(|| join(boot, exchange)).transpose()?;
    let number = |wanted: &str| -> Option<u32> {
        boot.steps.env.iter().find(|(name, _)| name == wanted)?.1.to_str()?.parse().ok()
    };
    let array = number("SLURM_ARRAY_JOB_ID").zip(number("SLURM_ARRAY_TASK_ID"));
    let (job_id, in_array) =
        (number("SLURM_JOB_ID"), array.map(|(job, task)| format!("{job}_{task}")));
    Ok(send(File::create(PLACE)?, &Place { nodes: nodes.clone(), job_id, in_array, roster })?)
}

fn join(
    Boot { nodes, network, .. }: &Boot,
    exchange: impl FnOnce(PublicKey) -> io::Result<Vec<PublicKey>>,
) -> Result<Roster> {
    system::load_modules("link")?;
    let pair = KeyPair::generate();
    let keys = exchange(pair.public.0)?;
    ensure!(
        keys.len() == nodes.list.len() && keys.get(nodes.own) == Some(&pair.public.0),
        "the list of the guests' keys lacks this guest's own"
    );
    let peer = |place: usize| {
        PeerConfigBuilder::new(&Key(keys[place]))
            .set_endpoint((Nodes::carrier_address(place), PORT).into())
            .add_allowed_ip(nodes.address(place).into(), 32)
    };
    let device = DeviceUpdate::new().set_keypair(pair).set_listen_port(PORT);
    let device = device.add_peers(&nodes.others().map(peer).collect::<Vec<_>>());
    let card = if matches!(network, Network::User) { "eth1" } else { "eth0" };
    // Only that thread changes its namespace.
    let hidden = thread::scope(|scope| scope.spawn(|| hide(card, nodes, device)).join());
    hidden.map_err(|_| anyhow!("setting up WireGuard panicked"))??;
    change(INTERFACE, LinkAttribute::Mtu(LINK_MTU - OVERHEAD))?;
    network::assign(&network::control()?, INTERFACE, nodes.address(nodes.own), NETMASK)?;

    let member =
        |(node, key): (&teesched_protocol::Node, _)| Member { node: node.name.clone(), key };
    Ok(Roster { own: nodes.own as u32, guests: nodes.list.iter().zip(keys).map(member).collect() })
}

/// Moves the card to a new namespace, and makes WireGuard's interface there for the job's.
fn hide(card: &str, nodes: &Nodes, device: DeviceUpdate) -> Result<()> {
    let own_namespace = || File::open("/proc/thread-self/ns/net");
    let of_job = own_namespace()?;
    unshare(CloneFlags::CLONE_NEWNET)?;
    let hidden = own_namespace()?;
    // A kernel may lack IPv6, which would otherwise greet its neighbours in plaintext.
    let _ = fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1");
    setns(&of_job, CloneFlags::CLONE_NEWNET)?;
    change(card, LinkAttribute::NetNsFd(hidden.as_raw_fd()))?;
    setns(&hidden, CloneFlags::CLONE_NEWNET)?;

    let control = network::control()?;
    network::assign(&control, card, Nodes::carrier_address(nodes.own), NETMASK)?;
    for place in nodes.others() {
        network::add_neighbour(&control, Nodes::carrier_address(place), Nodes::mac(place))?;
    }
    device.apply(&INTERFACE.parse()?, Backend::Kernel).context("cannot set WireGuard up")?;
    // Nothing else keeps the namespace.
    std::mem::forget(hidden);
    change(INTERFACE, LinkAttribute::NetNsFd(of_job.as_raw_fd()))
}

fn change(interface: &str, attribute: LinkAttribute) -> Result<()> {
    let mut message = LinkMessage::default();
    message.attributes = vec![LinkAttribute::IfName(interface.into()), attribute];
    let request = RouteNetlinkMessage::SetLink(message);
    netlink_request::netlink_request_rtnl(request, Some(NLM_F_REQUEST | NLM_F_ACK))
        .map(drop)
        .with_context(|| format!("cannot set {interface} up"))
}

/// A script passes `$TMPDIR` to its steps, so the job's own has one name in all linked guests.
pub fn share_tmpdir(boot: &Boot) -> Result<()> {
    let own = boot.steps.env.iter().find(|(name, value)| is_jobs_tmpdir(name, value));
    let Some((_, folder)) = own.filter(|_| boot.nodes.are_linked()) else { return Ok(()) };
    fs::create_dir(tmpdir::IN_LINKED_GUESTS)?;
    system::attach(&folder.to_string_lossy(), tmpdir::IN_LINKED_GUESTS.as_ref(), MsFlags::MS_BIND)
}

pub fn rename_tmpdir(env: &mut Variables) {
    for (name, value) in env {
        if is_jobs_tmpdir(name, value) && Path::new(tmpdir::IN_LINKED_GUESTS).exists() {
            *value = tmpdir::IN_LINKED_GUESTS.into();
        }
    }
}

fn is_jobs_tmpdir(name: &std::ffi::OsStr, value: &std::ffi::OsStr) -> bool {
    name == "TMPDIR" && tmpdir::is_a_jobs(value.as_ref())
}
