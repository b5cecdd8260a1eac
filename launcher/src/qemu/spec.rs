//! The job as its guest is told it: who runs what, and which of the host's files it sees.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fmt::Write;
use std::fs;
use std::time::SystemTime;

use anyhow::Result;
use nix::sys::stat::{Mode, umask};
use nix::unistd::{self, Gid, Group, User};
use teesched_common::process::warn;
use teesched_common::site::Tee;
use teesched_protocol::{Attest, Replacement, Spec};

use super::machine::Machine;
use super::streams;
use crate::job::Job;

pub fn build(job: &Job, machine: &Machine) -> Result<Spec> {
    let mask = umask(Mode::from_bits_truncate(0o077));
    umask(mask);
    let groups = unistd::getgroups()?;
    let hostname = unistd::gethostname()?;
    let mut files: Vec<Replacement> = [
        extended("/etc/passwd", passwd_entry()),
        extended("/etc/group", group_entries(&groups)),
        extended("/etc/hosts", vec![own_names(job, &hostname)]),
    ]
    .into_iter()
    .flatten()
    .collect();
    if machine.network {
        files.extend(resolver());
    }
    files.extend(job.stand_ins.files.iter().cloned());
    if let Some(script) = &job.script {
        files.push(Replacement { path: job.program.clone().into(), content: script.clone() });
    }
    let has_report = machine.runtime.tee.filter(|tee| matches!(tee, Tee::SevSnp | Tee::Tdx));
    if machine.directories.private.contains(&job.cwd) {
        warn(format_args!(
            "warning: the working directory {} is private to this job, so it starts empty and its \
             files end with the job; start elsewhere to keep them",
            job.cwd.display()
        ));
    }
    Ok(Spec {
        program: job.program.clone().into(),
        argv: job.argv.clone(),
        env: job.env.clone().into_iter().collect(),
        cwd: job.cwd.clone().into(),
        uid: unistd::getuid().as_raw(),
        gid: unistd::getgid().as_raw(),
        groups: groups.iter().map(|gid| gid.as_raw()).collect(),
        umask: mask.bits(),
        limits: job.limits.clone(),
        hostname,
        now: SystemTime::now(),
        streams: streams::kind(),
        shares: machine.directories.shares.clone(),
        private: machine.directories.private.iter().map(Into::into).collect(),
        files,
        stand_ins: job.stand_ins.commands.clone(),
        network: machine.network,
        attest: has_report
            .zip(job.report_data)
            .map(|(tee, data)| Attest { driver: tee.name().into(), report_data: data.into() }),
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

/// Programs look their node up by name, and a guest has neither its address nor DNS.
fn own_names(job: &Job, hostname: &OsString) -> String {
    let node = &job.stand_ins.node_name;
    format!("127.0.0.1 {} {}", hostname.to_string_lossy(), node.to_string_lossy())
}

/// The host's resolver settings, with the server that QEMU's user network provides.
fn resolver() -> Option<Replacement> {
    let path = "/etc/resolv.conf";
    let text = fs::read_to_string(path).ok()?;
    let kept = text.lines().filter(|line| !line.starts_with("nameserver"));
    let lines: Vec<&str> = kept.chain(["nameserver 10.0.2.3", ""]).collect();
    Some(Replacement { path: path.into(), content: lines.join("\n").into() })
}
