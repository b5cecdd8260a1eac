//! How the keepers of a job find each other, before their guests boot.
//!
//! The first listens, and has the scheduler take an invitation to the other nodes. Each of them
//! calls it, learns where the rest listen, and calls those before it in the list. A caller is heard
//! only if it starts with the invitation's token.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;
use teesched_common::site::PortRange;
use teesched_protocol::{Node, Nodes, receive, send};

use super::carrier::{Lost, give_up};

const TICK: Duration = Duration::from_secs(1);
/// How many ticks the nodes get to meet. The time for which a job is suspended does not count.
const PATIENCE: u32 = 120;
/// How long a caller gets to be answered, and to show its token.
const CALLING: Duration = Duration::from_secs(20);
/// A node must say that it cannot reach another before the first takes its silence for its loss.
const CONNECTING: Duration = Duration::from_secs(10);

/// How a keeper comes to the meeting.
pub enum Part {
    First(Box<dyn Convener>),
    Invited(Invitation),
    /// Its invitation will be [delivered](deliver) to this socket.
    Awaits(PathBuf),
}

/// The scheduler's part, on the first node.
pub trait Convener {
    fn plan(&self) -> Result<Plan>;

    /// Returns what the messengers say, which ends early only if one of them has failed.
    fn invite(&self, plan: &Plan, invitation: &Invitation) -> Result<Box<dyn Read + Send>>;
}

pub struct Plan {
    /// Every node, in the scheduler's order.
    pub names: Vec<String>,
    /// This node's address, as the others reach it.
    pub address: IpAddr,
    /// Any free one, if `None`.
    pub ports: Option<PortRange>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Invitation {
    first: SocketAddr,
    first_node: String,
    ports: Option<PortRange>,
    token: [u8; 32],
}

#[derive(Clone, Serialize, Deserialize)]
struct Greeting {
    node: Node,
    listens: SocketAddr,
}

enum Event {
    Called(Greeting, TcpStream),
    /// All that the messengers said.
    MessengersEnded(Vec<String>),
}

pub struct Meeting {
    pub nodes: Nodes,
    /// By place; `None` at this node's own.
    pub connections: Vec<Option<TcpStream>>,
    events: Option<Receiver<Event>>,
}

/// The messengers' side of [`Part::Awaits`]. Returns once that keeper has met the others.
pub fn deliver(invitation: &Invitation, socket: &Path) -> Result<()> {
    let began = Instant::now();
    let mut keeper = loop {
        match UnixStream::connect(socket) {
            Ok(keeper) => break keeper,
            Err(_) if began.elapsed() < CALLING => thread::sleep(Duration::from_millis(5)),
            Err(_) => bail!("the step has started no guest here; look for the cause in its output"),
        }
    };
    send(&keeper, invitation)?;
    keeper.read_exact(&mut [0]).context("its guest did not reach the others")
}

impl Meeting {
    /// Returns once this keeper has a connection to each of the others.
    pub fn hold(part: &Part, own: Node) -> Result<Self> {
        match part {
            Part::First(convener) => convene(convener.as_ref(), own),
            Part::Invited(invitation) => attend(invitation, own),
            Part::Awaits(socket) => {
                let mut messenger = await_messenger(socket)?;
                let meeting = attend(&receive(&messenger)?, own)?;
                let _ = messenger.write_all(&[0]);
                Ok(meeting)
            }
        }
    }

    /// On the first node: what waits for the messengers to end, and returns all that they said.
    pub fn last_words(&mut self) -> impl FnOnce() -> Vec<String> + use<> {
        let events = self.events.take().into_iter().flatten();
        let said = |event| if let Event::MessengersEnded(said) = event { Some(said) } else { None };
        move || events.into_iter().find_map(said).unwrap_or_default()
    }
}

fn convene(convener: &dyn Convener, node: Node) -> Result<Meeting> {
    let plan = convener.plan()?;
    let place = |name: &str| plan.names.iter().position(|listed| listed == name);
    let own = place(&node.name).context("this node is not among the job's")?;
    let mut token = [0; 32];
    File::open("/dev/urandom")?.read_exact(&mut token)?;
    let door = Listener::open(plan.address, plan.ports, token)?;
    let invitation =
        Invitation { first: door.address, first_node: node.name.clone(), ports: plan.ports, token };
    let (messengers, report) = (convener.invite(&plan, &invitation)?, door.report.clone());
    thread::spawn(move || {
        let lines = BufReader::new(messengers).split(b'\n').map_while(Result::ok);
        let said = lines.map(|line| String::from_utf8_lossy(&line).into()).collect();
        report.send(Event::MessengersEnded(said))
    });

    let mut connections: Vec<Option<TcpStream>> = plan.names.iter().map(|_| None).collect();
    let mut greetings = vec![None; plan.names.len()];
    greetings[own] = Some(Greeting { node, listens: door.address });
    loop {
        let absent = plan.names.iter().zip(&greetings).filter(|(_, greeting)| greeting.is_none());
        let absent: Vec<&str> = absent.map(|(name, _)| name.as_str()).collect();
        if absent.is_empty() {
            break;
        }
        let (greeting, connection) = door
            .next()
            .with_context(|| format!("no guest started on node {}", absent.join(",")))?;
        if let Some(at) = place(&greeting.node.name).filter(|at| greetings[*at].is_none()) {
            (greetings[at], connections[at]) = (Some(greeting), Some(connection));
        }
    }
    let greetings: Vec<Greeting> = greetings.into_iter().flatten().collect();
    for connection in connections.iter().flatten() {
        // The link will tell of a node that has gone since.
        let _ = send(connection, &(&greetings, own));
    }
    let nodes = Nodes { list: greetings.into_iter().map(|g| g.node).collect(), own, first: own };
    Ok(Meeting { nodes, connections, events: Some(door.close()) })
}

fn attend(invitation: &Invitation, node: Node) -> Result<Meeting> {
    let Invitation { first, first_node, ports, token } = invitation;
    let to_first = call(first_node, *first, token)?;
    let door = Listener::open(to_first.local_addr()?.ip(), *ports, *token)?;
    let greeting = Greeting { node, listens: door.address };
    send(&to_first, &greeting)?;
    to_first.set_read_timeout(Some(TICK * 2 * PATIENCE))?;
    let (greetings, first): (Vec<Greeting>, usize) = receive(&to_first)
        .with_context(|| format!("node {first_node} gave up waiting for the job's other guests"))?;
    let own = greetings.iter().position(|listed| listed.node.name == greeting.node.name);
    let own = own.context("this node is not among the job's")?;
    ensure!(first < greetings.len() && first != own, "node {first_node} sent a faulty list");

    let nodes = Nodes { list: greetings.iter().map(|g| g.node.clone()).collect(), own, first };
    let mut connections = join(&greetings, &nodes, &door, token).inspect_err(|error| {
        give_up(&to_first, Lost { node: greeting.node.name, why: format!("{error:#}") });
    })?;
    connections[first] = Some(to_first);
    door.close();
    Ok(Meeting { nodes, connections, events: None })
}

/// Connects an invited keeper to the other invited ones.
fn join(
    greetings: &[Greeting],
    nodes: &Nodes,
    door: &Listener,
    token: &[u8; 32],
) -> Result<Vec<Option<TcpStream>>> {
    let mut connections: Vec<Option<TcpStream>> = greetings.iter().map(|_| None).collect();
    let invited = || nodes.others().filter(|at| *at != nodes.first);
    for at in invited().filter(|at| *at < nodes.own) {
        let connection = call(&nodes.list[at].name, greetings[at].listens, token)?;
        send(&connection, &greetings[nodes.own])?;
        connections[at] = Some(connection);
    }
    while let Some(late) = invited().find(|at| connections[*at].is_none()) {
        let (caller, connection) =
            door.next().with_context(|| format!("node {} did not call", nodes.list[late].name))?;
        if let Some(at) = invited().find(|at| nodes.list[*at].name == caller.node.name) {
            connections[at].get_or_insert(connection);
        }
    }
    Ok(connections)
}

fn call(name: &str, address: SocketAddr, token: &[u8; 32]) -> Result<TcpStream> {
    let connection = TcpStream::connect_timeout(&address, CONNECTING);
    connection.and_then(|mut to| to.write_all(token).map(|()| to)).with_context(|| {
        format!(
            "cannot reach node {name} at {address}; ask your administrator to open `qemu.link_ports` between the nodes"
        )
    })
}

fn await_messenger(socket: &Path) -> Result<UnixStream> {
    // A job that is requeued may come to the same name.
    let _ = std::fs::remove_file(socket);
    let (listener, (report, arrival)) = (UnixListener::bind(socket)?, mpsc::channel());
    thread::spawn(move || report.send(listener.accept()));
    let arrived = in_ticks(&arrival);
    Ok(arrived
        .context("the step's first node has not called; look for the cause in its output")??
        .0)
}

fn in_ticks<T>(events: &Receiver<T>) -> Option<T> {
    let mut attempts = (0..PATIENCE).map(|_| events.recv_timeout(TICK));
    attempts.find(|attempt| !matches!(attempt, Err(RecvTimeoutError::Timeout)))?.ok()
}

/// A port that is open until the nodes have met.
struct Listener {
    socket: TcpListener,
    address: SocketAddr,
    report: Sender<Event>,
    events: Receiver<Event>,
}

impl Listener {
    fn open(ip: IpAddr, ports: Option<PortRange>, token: [u8; 32]) -> Result<Self> {
        let PortRange { first, last } = ports.unwrap_or(PortRange { first: 0, last: 0 });
        let choices: Vec<SocketAddr> = (first..=last).map(|port| (ip, port).into()).collect();
        let socket = TcpListener::bind(&choices[..]).with_context(|| {
            format!("no port from {first} to {last} is free at {ip}; ask your administrator to widen `qemu.link_ports`")
        })?;
        let ((report, events), accepting) = (mpsc::channel(), socket.try_clone()?);
        let reporter = report.clone();
        thread::spawn(move || {
            let is_open = |caller: &io::Result<_>| {
                !caller.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::InvalidInput)
            };
            for caller in accepting.incoming().take_while(is_open).flatten() {
                let report = reporter.clone();
                let _ = thread::Builder::new().spawn(move || {
                    admit(&caller, &token)
                        .map(|greeting| report.send(Event::Called(greeting, caller)))
                });
            }
        });
        Ok(Self { address: socket.local_addr()?, socket, report, events })
    }

    fn next(&self) -> Result<(Greeting, TcpStream)> {
        match in_ticks(&self.events) {
            Some(Event::Called(greeting, connection)) => Ok((greeting, connection)),
            Some(Event::MessengersEnded(said)) => bail!("{}", said.join("; ")),
            None => bail!("nothing was heard within {PATIENCE} s; tell your administrator"),
        }
    }

    fn close(self) -> Receiver<Event> {
        let _ =
            nix::sys::socket::shutdown(self.socket.as_raw_fd(), nix::sys::socket::Shutdown::Both);
        self.events
    }
}

/// Nothing of a caller's is parsed before its token.
fn admit(mut caller: &TcpStream, token: &[u8; 32]) -> Option<Greeting> {
    let mut shown = [0; 32];
    caller.set_read_timeout(Some(CALLING)).and_then(|()| caller.read_exact(&mut shown)).ok()?;
    if !bool::from(shown.ct_eq(token)) {
        let _ = caller.shutdown(Shutdown::Both);
        return None;
    }
    receive(caller).ok()
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;
    use crate::link::{Link, News};

    fn node(name: &str) -> Node {
        Node { name: name.into(), hostname: name.into(), cpus: 1 }
    }

    /// Starts the other keepers as threads, after a stranger who claims to be one of them.
    struct Threads(Sender<Result<Meeting>>);

    impl Convener for Threads {
        fn plan(&self) -> Result<Plan> {
            let names = ["a", "b", "c", "d"].map(Into::into).into();
            Ok(Plan { names, address: Ipv4Addr::LOCALHOST.into(), ports: None })
        }

        fn invite(&self, _: &Plan, invitation: &Invitation) -> Result<Box<dyn Read + Send>> {
            let stranger = Invitation { token: [0; 32], ..invitation.clone() };
            assert!(attend(&stranger, node("a")).is_err());
            for name in ["d", "a", "c"] {
                let (invitation, report) = (invitation.clone(), self.0.clone());
                thread::spawn(move || report.send(attend(&invitation, node(name))));
            }
            let (said, silent) = os_pipe::pipe()?;
            std::mem::forget(silent);
            Ok(Box::new(said))
        }
    }

    #[test]
    fn the_first_node_hears_why_another_did_not_reach_a_third() {
        let open = || Listener::open(Ipv4Addr::LOCALHOST.into(), None, [1; 32]).unwrap();
        let (door, shut) = (open(), open());
        let invitation =
            Invitation { first: door.address, first_node: "a".into(), ports: None, token: [1; 32] };
        let greetings = ["a", "b", "c"].map(|n| Greeting { node: node(n), listens: shut.address });
        shut.close();
        thread::spawn(move || attend(&invitation, node("c")));
        let (_, from_c) = door.next().unwrap();
        send(&from_c, &(&greetings[..], 0_usize)).unwrap();

        let nodes = Nodes { list: greetings.map(|g| g.node).into(), own: 0, first: 0 };
        let ((guest, _qemu), (report, news)) = (UnixStream::pair().unwrap(), mpsc::channel());
        let hear = move |news| drop(report.send(news));
        let _link = Link::start(nodes, vec![None, None, Some(from_c)], guest, hear).unwrap();
        let Ok(News::Lost(lost)) = news.recv() else { panic!("no node was lost") };
        assert!(lost.node == "c" && lost.why.starts_with("cannot reach node b at"), "{lost}");
    }

    #[test]
    fn each_pair_of_nodes_is_joined_and_no_stranger() {
        let (report, met) = mpsc::channel();
        let mut all = vec![convene(&Threads(report), node("b")).unwrap()];
        all.extend(met.iter().take(3).map(Result::unwrap));
        all.sort_by_key(|meeting| meeting.nodes.own);
        let end = |from: usize, to: usize| all[from].connections[to].as_ref().unwrap();
        for (own, meeting) in all.iter().enumerate() {
            assert_eq!((meeting.nodes.own, meeting.nodes.first), (own, 1));
            for other in meeting.nodes.others() {
                assert_eq!(
                    end(own, other).peer_addr().unwrap(),
                    end(other, own).local_addr().unwrap()
                );
            }
        }
        assert!(TcpStream::connect(end(1, 0).local_addr().unwrap()).is_err());
    }
}
