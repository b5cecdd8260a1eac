//! The job as its guest is told it: who runs what, and which of the host's files it sees.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fmt::Write;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Result, ensure};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{self, Gid, Group, User};
use teesched_core::site::Tee;
use teesched_guest::{Attest, Replacement, SLURM_VERSION_FILE, Share, Spec};

use super::machine::Machine;
use super::{steps, streams};
use crate::backend::{ReportData, warn};
use crate::command::SYSTEM_PATH;
use crate::job::Job;

const TEMPORARY: [&str; 2] = ["/tmp", "/var/tmp"];
/// Each takes one of the 30 free slots of the guest's PCI bus.
const MAX_SHARES: usize = 24;
const SLURM_COMMANDS: &str = "sacct sacctmgr salloc sattach sbatch sbcast scancel scontrol \
    scrontab sdiag sinfo sprio squeue sreport srun sshare sstat strigger";

/// What a guest mounts over the host's root, which is the first share.
pub struct Directories {
    /// The host's directories that the job may write, parents first.
    pub shares: Vec<Share>,
    /// Those that start empty and stay in the guest's memory.
    pub private: BTreeSet<PathBuf>,
}

pub fn directories(job: &Job) -> Result<Directories> {
    // A site's list may name directories that this node lacks, or that this user may not read.
    let real = |path: &Path| {
        let path = job.cwd.join(path).canonicalize().ok()?;
        (fs::read_dir(&path).is_ok() && !is_the_kernels(&path)).then_some(path)
    };
    let below_root = |path: &Path| real(path).filter(|path| path.parent().is_some());
    let named = |variable| below_root(Path::new(job.variable(variable)?));
    let passwd_home = User::from_uid(unistd::getuid()).ok().flatten().map(|user| user.dir);
    let chosen = job.platform.shared_paths.iter().chain([&job.cwd]).filter_map(|path| real(path));
    let mut wanted: BTreeSet<PathBuf> =
        chosen.chain(named("HOME")).chain(passwd_home.as_deref().and_then(below_root)).collect();

    let temporary = TEMPORARY.iter().filter_map(|path| real(Path::new(path)));
    let mut private = BTreeSet::new();
    if job.platform.qemu.private_tmp {
        private.extend(temporary);
        wanted.retain(|path| !private.contains(path));
    } else {
        wanted.extend(temporary);
    }
    // The nearest directory that is mounted above a path decides what is seen there.
    let is_private = |path: &Path, private: &BTreeSet<PathBuf>, shared: &BTreeSet<PathBuf>| {
        let mut above = path.ancestors().filter(|up| up.parent().is_some());
        above.find_map(|up| {
            (private.contains(up) || shared.contains(up)).then(|| private.contains(up))
        })
    };
    if let Some(tmpdir) = named("TMPDIR") {
        let stays_inside = is_private(&tmpdir, &private, &wanted) == Some(true);
        if stays_inside { &mut private } else { &mut wanted }.insert(tmpdir);
    }

    let mut shares = vec![Share { path: "/".into(), writable: wanted.contains(Path::new("/")) }];
    for path in &wanted {
        // The root does not count: the guest's own /dev/shm covers a part of it.
        if path.parent().is_some_and(|up| is_private(up, &private, &wanted) != Some(false)) {
            shares.push(Share { path: path.into(), writable: true });
        }
    }
    ensure!(
        shares.len() <= MAX_SHARES,
        "a guest can share {MAX_SHARES} directories, not {}; list their parents in `shared_paths`",
        shares.len()
    );
    Ok(Directories { shares, private })
}

/// Whether a directory is one that the guest's own kernel must provide.
fn is_the_kernels(path: &Path) -> bool {
    ["/dev", "/proc", "/sys"].iter().any(|top| path.starts_with(top))
        && !path.starts_with("/dev/shm")
}

pub fn build(job: &Job, machine: &Machine, report_data: &ReportData) -> Result<Spec> {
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
    if let Some(content) = steps::slurm_version(job) {
        files.push(Replacement { path: SLURM_VERSION_FILE.into(), content });
    }
    if let Some(script) = &job.script {
        files.push(Replacement { path: job.program.clone().into(), content: script.clone() });
    }
    let has_report = machine.tee.filter(|tee| matches!(tee, Tee::SevSnp | Tee::Tdx));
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
        slurm_commands: slurm_commands(job).into_iter().map(Into::into).collect(),
        network: machine.network,
        attest: has_report
            .filter(|_| job.order.is_some())
            .map(|tee| Attest { driver: tee.name().into(), report_data: report_data.into() }),
    })
}

/// Slurm's own programs, wherever the job would find them. A wrapper script is left alone, since it
/// ends in one of these.
pub fn slurm_commands(job: &Job) -> BTreeSet<PathBuf> {
    let path = std::env::split_paths(job.variable("PATH").unwrap_or_default());
    let folders =
        path.chain(SYSTEM_PATH.map(PathBuf::from)).filter(|dir| dir.join("srun").exists());
    let is_binary = |path: &Path| {
        let mut magic = [0; 4];
        File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok()
            && &magic == b"\x7fELF"
    };
    folders
        .flat_map(|folder| {
            SLURM_COMMANDS.split_whitespace().filter_map(move |name| {
                folder.join(name).canonicalize().ok().filter(|real| real.ends_with(name))
            })
        })
        .filter(|path| is_binary(path))
        .collect()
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
    let node = job.variable("SLURMD_NODENAME").unwrap_or_default();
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
