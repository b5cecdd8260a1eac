//! The job as its guest is told it: who runs what, and which of the host's files it sees.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fmt::Write;
use std::fs;
use std::net::{IpAddr, Ipv4Addr, ToSocketAddrs};
use std::time::SystemTime;

use anyhow::Result;
use nix::unistd::{self, Gid, Group, User};
use teesched_common::process::umask;
use teesched_common::receipt::ReportData;
use teesched_common::site::{self, Tee};
use teesched_protocol::{
    Attest, Boot, HOLD, Network, Node, Nodes, Replacement, STEPS, Streams, Task,
};

use super::{files, streams};
use crate::job::Job;

/// What `su -` starts a login shell with.
const LOGIN_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// This node, as its guest has it.
pub fn node(job: &Job) -> Result<Node> {
    let hostname: String = unistd::gethostname()?.to_string_lossy().into();
    let name = Some(job.scheduler.node_name.to_string_lossy()).filter(|name| !name.is_empty());
    let short = hostname.split('.').next().unwrap_or_default();
    Ok(Node { name: name.as_deref().unwrap_or(short).into(), hostname, cpus: job.cpus.max(1) })
}

pub fn boot(job: &Job, nodes: Nodes) -> Result<Boot> {
    let (hostname, directories) = (nodes.hostname(nodes.own), files::directories(job));
    let has_network = job.platform.network == site::Network::User;
    let network = match (has_network, nodes.are_linked()) {
        (true, _) => Network::User,
        (false, true) => Network::Link,
        (false, false) => Network::None(address(hostname)),
    };
    let mut files: Vec<Replacement> = [
        extended("/etc/passwd", passwd_entry()),
        extended("/etc/group", group_entries(&unistd::getgroups()?)),
        hosts(&nodes, network),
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
        hostname: hostname.into(),
        now: SystemTime::now(),
        shared: directories.shared.iter().map(Into::into).collect(),
        private: directories.private.iter().map(Into::into).collect(),
        files,
        commands: job.scheduler.commands.clone(),
        network,
        nodes,
        steps: Task {
            cwd: "/".into(),
            ..task_of(
                job,
                job.recorder.as_ref().map(|by| &by.steps[..]),
                STEPS.as_ref(),
                &[STEPS.into()],
            )?
        },
    })
}

pub fn task(job: &Job) -> Result<Task> {
    let tee = job.platform.tee;
    let has_report = !job.platform.emulated && matches!(tee, Tee::SevSnp | Tee::Tdx);
    let attest = |data: ReportData| Attest { driver: tee.name().into(), report_data: data.into() };
    let task = if job.holds {
        task_of(job, None, HOLD.as_ref(), &[HOLD.into()])?
    } else {
        let recorder = job.recorder.as_ref().map(|recorder| &recorder.task[..]);
        Task {
            streams: streams::kind(),
            ..task_of(job, recorder, job.program.as_ref(), &job.argv)?
        }
    };
    Ok(Task { attest: job.report_data.filter(|_| has_report).map(attest), ..task })
}

/// A program as the job's owner runs it, after any words of the `recorder`.
fn task_of(
    job: &Job,
    recorder: Option<&[OsString]>,
    program: &OsStr,
    argv: &[OsString],
) -> Result<Task> {
    let before = recorder.unwrap_or_default();
    let announce_steps = job.scheduler.step_signals.is_some();
    Ok(Task {
        program: before.first().map_or(program, AsRef::as_ref).into(),
        argv: [before, argv].concat(),
        env: job.env.clone().into_iter().collect(),
        login: job.from_login.then(login).flatten(),
        cwd: job.cwd.clone().into(),
        uid: unistd::getuid().as_raw(),
        gid: unistd::getgid().as_raw(),
        groups: unistd::getgroups()?.iter().map(|gid| gid.as_raw()).collect(),
        umask: umask(),
        limits: job.limits.clone(),
        streams: Streams::Pipes { input: true, merged: true },
        announce_steps,
        signals_steps: announce_steps || job.holds,
        pmi: job.scheduler.pmi.as_ref().map(|line| line.kind),
        attest: None,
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
fn address(hostname: &str) -> Option<Ipv4Addr> {
    (hostname, 0).to_socket_addrs().ok()?.find_map(|found| match found.ip() {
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

/// Programs look the job's nodes up by name, and a guest has no DNS. A linked guest must find no
/// other address for them, so the node's own lines lose those names.
fn hosts(nodes: &Nodes, network: Network) -> Option<Replacement> {
    let (path, short) =
        ("/etc/hosts", |name: &str| name.split('.').next().unwrap_or(name).to_lowercase());
    let names = |place: usize| {
        let (host, name) = (nodes.hostname(place), &nodes.list[place].name);
        [host.into(), short(host), name.clone()]
    };
    if !nodes.are_linked() {
        let address =
            if let Network::None(Some(own)) = network { own } else { Ipv4Addr::LOCALHOST };
        return extended(path, vec![format!("{address} {}", names(0).join(" "))]);
    }
    let mut names: Vec<Vec<String>> =
        (0..nodes.list.len()).map(|place| names(place).into()).collect();
    let mut kept = String::new();
    for line in fs::read_to_string(path).ok()?.lines() {
        let mut words = line.split('#').next().unwrap_or_default().split_whitespace();
        let (address, mut others) = (words.next().unwrap_or_default(), String::new());
        for word in words {
            match names
                .iter_mut()
                .find(|own| own[..3].iter().any(|name| short(name) == short(word)))
            {
                Some(own) if word != "localhost" => own.push(word.into()),
                _ => others.extend([" ", word]),
            }
        }
        if !others.is_empty() {
            let _ = writeln!(kept, "{address}{others}");
        }
    }
    for (place, own) in names.iter().enumerate() {
        let _ = writeln!(kept, "{} {}", nodes.address(place), own.join(" "));
    }
    Some(Replacement { path: path.into(), content: kept.into() })
}

/// The host's resolver settings, with the server that QEMU's user network provides.
fn resolver() -> Option<Replacement> {
    let path = "/etc/resolv.conf";
    let text = fs::read_to_string(path).ok()?;
    let kept = text.lines().filter(|line| !line.starts_with("nameserver"));
    let lines: Vec<&str> = kept.chain(["nameserver 10.0.2.3", ""]).collect();
    Some(Replacement { path: path.into(), content: lines.join("\n").into() })
}
