//! The server of the job's steps. It brings the guests' Slurm up once, and tells each caller so.

use std::io;
use std::net::{TcpListener, TcpStream};
use std::os::fd::FromRawFd;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use serde::{Deserialize, Serialize};
use teesched_protocol::{Nodes, receive, send};

use super::daemons::Daemons;
use super::settings::Settings;
use super::state::{LISTENER, PORT};
use crate::link::Place;
use crate::processes;

/// WireGuard tries a lost handshake again every five seconds.
const CONNECTING: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
enum Request {
    /// From one of Slurm's commands, to the first guest. It names the `srun` beside that command.
    Start(PathBuf),
    /// From the first guest, to each of the others.
    Join(Settings),
}

type Reply = Result<(), String>;

/// For a command: returns once the guests' Slurm runs, with the job in it.
pub fn await_slurm(nodes: &Nodes, srun: &Path) -> Result<()> {
    answer(&ask(nodes, nodes.first, &Request::Start(srun.into()))?)
}

fn ask(nodes: &Nodes, place: usize, request: &Request) -> Result<TcpStream> {
    let server = TcpStream::connect_timeout(&(nodes.address(place), PORT).into(), CONNECTING);
    let sent = server.and_then(|server| send(&server, request).map(|()| server));
    sent.with_context(|| format!("the guest on node {} runs no more steps", nodes.list[place].name))
}

fn answer(server: &TcpStream) -> Result<()> {
    let reply: Reply = receive(server).context("the server of the guest's steps has ended")?;
    reply.map_err(|why| anyhow!(why))
}

pub(super) fn refuse(caller: &TcpStream, error: &anyhow::Error) {
    let _ = receive::<Request>(caller)
        .and_then(|_| send(caller, &Reply::Err(format!("cannot start steps: {error:#}"))));
}

/// It ends with its stdin, and every step with it.
pub fn serve() -> Result<ExitCode> {
    nix::sys::prctl::set_child_subreaper(true)?;
    // SAFETY: init passes it, and nothing else here uses it.
    let listener = unsafe { TcpListener::from_raw_fd(LISTENER) };
    fcntl(&listener, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
    let nodes = Place::read()?.nodes;
    thread::spawn(move || {
        let mut outcome: Option<Reply> = None;
        for caller in listener.incoming().flatten() {
            let Ok(request) = receive(&caller) else { continue };
            let text = |error: anyhow::Error| format!("{error:#}");
            // Until a daemon has started, the next caller may try again.
            let reply = outcome.clone().unwrap_or_else(|| {
                let settings = settings(request, &nodes).map_err(text)?;
                outcome.insert(bring_up(settings, &nodes, &caller).map_err(text)).clone()
            });
            let _ = send(&caller, &reply);
        }
    });
    io::copy(&mut io::stdin(), &mut io::sink())?;
    processes::end_all();
    Ok(ExitCode::SUCCESS)
}

fn settings(request: Request, nodes: &Nodes) -> Result<Settings> {
    match request {
        Request::Start(srun) if nodes.own == nodes.first => Settings::of_job(nodes, srun),
        Request::Join(settings) if nodes.own != nodes.first => Ok(settings),
        _ => bail!("only the job's first guest starts its steps"),
    }
}

fn bring_up(settings: Settings, nodes: &Nodes, caller: &TcpStream) -> Result<()> {
    let (prepared, own) = (Daemons::prepare(&settings), &nodes.list[nodes.own].name);
    if nodes.own != nodes.first {
        receive::<()>(caller)?;
        let mut daemons = prepared?;
        return daemons.start_slurmd(own).map(|()| daemons.leave_running());
    }
    let (mut daemons, request) = (prepared?, Request::Join(settings));
    let others = nodes.others().map(|place| Ok((place, ask(nodes, place, &request)?)));
    let others = others.collect::<Result<Vec<_>>>()?;
    daemons.start_controller()?;
    // A slurmd that finds no controller waits long before it tries again.
    others.iter().try_for_each(|(_, server)| send(server, &()))?;
    daemons.start_slurmd(own)?;
    for (place, server) in &others {
        answer(server).with_context(|| format!("on node {}", nodes.list[*place].name))?;
    }
    daemons.allocate(nodes.list.len()).map(|()| daemons.leave_running())
}
