//! The job as its guest is told it: who runs what, and which of the host's files it sees.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fmt::Write;
use std::fs;
use std::net::{IpAddr, Ipv4Addr, ToSocketAddrs};
use std::time::SystemTime;

use anyhow::Result;
use nix::unistd::{self, Gid, Group, User};
use teesched_common::process::umask;
use teesched_common::receipt::ReportData;
use teesched_common::site::{self, Tee};
use teesched_protocol::{Attest, Boot, Network, Replacement, Task};

use super::{files, streams};
use crate::job::Job;

/// What `su -` starts a login shell with.
const LOGIN_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

pub fn boot(job: &Job) -> Result<Boot> {
    let (hostname, directories) = (unistd::gethostname()?, files::directories(job));
    let has_network = job.platform.network == site::Network::User;
    let network = if has_network { Network::User } else { Network::None(address(&hostname)) };
    let mut files: Vec<Replacement> = [
        extended("/etc/passwd", passwd_entry()),
        extended("/etc/group", group_entries(&unistd::getgroups()?)),
        extended("/etc/hosts", vec![own_names(job, &hostname, network)]),
    ]
    .into_iter()
    .flatten()
    .collect();
    if has_network {
        files.extend(resolver());
    }
    files.extend(job.scheduler.files.iter().cloned());
    if let Some(script) = &job.script {
        files.push(Replacement { path: job.program.clone().into(), content: script.clone() });
    }
    Ok(Boot {
        uid: unistd::getuid().as_raw(),
        hostname,
        now: SystemTime::now(),
        shared: directories.shared.iter().map(Into::into).collect(),
        private: directories.private.iter().map(Into::into).collect(),
        files,
        commands: job.scheduler.commands.clone(),
        network,
    })
}

pub fn task(job: &Job) -> Result<Task> {
    let tee = job.platform.tee;
    let has_report = !job.platform.emulated && matches!(tee, Tee::SevSnp | Tee::Tdx);
    let attest = |data: ReportData| Attest { driver: tee.name().into(), report_data: data.into() };
    let before = job.recorder.as_ref().map_or(&[][..], |recorder| &recorder.words);
    Ok(Task {
        program: before.first().cloned().unwrap_or_else(|| job.program.clone().into()),
        argv: [before, &job.argv].concat(),
        env: job.env.clone().into_iter().collect(),
        login: job.from_login.then(login).flatten(),
        cwd: job.cwd.clone().into(),
        uid: unistd::getuid().as_raw(),
        gid: unistd::getgid().as_raw(),
        groups: unistd::getgroups()?.iter().map(|gid| gid.as_raw()).collect(),
        umask: umask(),
        limits: job.limits.clone(),
        streams: streams::kind(),
        announce_steps: job.scheduler.step_signals.is_some(),
        attest: job.report_data.filter(|_| has_report).map(attest),
        needs_report: job.needs_report,
    })
}

fn login() -> Option<(OsString, Vec<(OsString, OsString)>)> {
    let User { name, dir, shell, .. } = User::from_uid(unistd::getuid()).ok()??;
    let env: [(&str, OsString); 5] = [
        ("HOME", dir.into()),
        ("LOGNAME", name.clone().into()),
        ("PATH", LOGIN_PATH.into()),
        ("SHELL", shell.clone().into()),
        ("USER", name.into()),
    ];
    Some((shell.into(), env.map(|(name, value)| (name.into(), value)).into()))
}

/// The address by which the node knows itself, unless that is loopback.
fn address(hostname: &OsString) -> Option<Ipv4Addr> {
    (hostname.to_str()?, 0).to_socket_addrs().ok()?.find_map(|found| match found.ip() {
        IpAddr::V4(ip) if !ip.is_loopback() => Some(ip),
        _ => None,
    })
}

/// A host file with those of `lines` whose first field it lacks; `None` if it lacks none.
fn extended(path: &str, lines: Vec<String>) -> Option<Replacement> {
    let mut text = fs::read_to_string(path).ok()?;
    let known: BTreeSet<_> = text.lines().filter_map(|line| line.split(':').next()).collect();
    let is_new = |line: &String| !known.contains(line.split(':').next().unwrap_or_default());
    let new: Vec<String> = lines.into_iter().filter(is_new).collect();
    if new.is_empty() {
        return None;
    }
    text.truncate(text.trim_end().len());
    let _ = writeln!(text, "\n{}", new.join("\n"));
    Some(Replacement { path: path.into(), content: text.into() })
}

/// A guest cannot reach LDAP or sssd, so the user's names are looked up here.
fn passwd_entry() -> Vec<String> {
    let user = User::from_uid(unistd::getuid()).ok().flatten();
    let entry = |u: User| {
        let (gecos, home, shell) = (u.gecos.to_string_lossy(), u.dir.display(), u.shell.display());
        format!("{}:x:{}:{}:{gecos}:{home}:{shell}", u.name, u.uid, u.gid)
    };
    user.map(entry).into_iter().collect()
}

fn group_entries(groups: &[Gid]) -> Vec<String> {
    let ids: BTreeSet<u32> = groups.iter().chain([&unistd::getgid()]).map(|g| g.as_raw()).collect();
    let found = ids.into_iter().filter_map(|id| Group::from_gid(id.into()).ok()?);
    found.map(|group| format!("{}:x:{}:{}", group.name, group.gid, group.mem.join(","))).collect()
}

/// Programs look their node up by name, and a guest has no DNS.
fn own_names(job: &Job, hostname: &OsString, network: Network) -> String {
    let node = &job.scheduler.node_name;
    let address = if let Network::None(Some(own)) = network { own } else { Ipv4Addr::LOCALHOST };
    format!("{address} {} {}", hostname.to_string_lossy(), node.to_string_lossy())
}

/// The host's resolver settings, with the server that QEMU's user network provides.
fn resolver() -> Option<Replacement> {
    let path = "/etc/resolv.conf";
    let text = fs::read_to_string(path).ok()?;
    let kept = text.lines().filter(|line| !line.starts_with("nameserver"));
    let lines: Vec<&str> = kept.chain(["nameserver 10.0.2.3", ""]).collect();
    Some(Replacement { path: path.into(), content: lines.join("\n").into() })
}
