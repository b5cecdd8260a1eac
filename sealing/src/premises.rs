//! Keeping keys off the cluster, whose administrators can read whatever is there.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Result, bail};
use nix::sys::stat::{major, minor};
use teesched_common::files::path_variable;
use teesched_common::process::which;

/// Where Slurm's builds look for their settings, and where a node without them keeps its copy.
const SLURM_FILES: [&str; 8] = [
    "/etc/slurm/slurm.conf",
    "/etc/slurm-llnl/slurm.conf",
    "/usr/local/etc/slurm.conf",
    "/opt/slurm/etc/slurm.conf",
    "/run/slurm/conf/slurm.conf",
    "/var/spool/slurmd/conf-cache",
    "/var/spool/slurm/d/conf-cache",
    "/var/lib/slurm/slurmd/conf-cache",
];
/// In the prefix that has `bin/sbatch`.
const PREFIX_FILES: [&str; 2] = ["etc/slurm.conf", "etc/slurm/slurm.conf"];
const SLURM_VARIABLES: [&str; 2] = ["SLURM_JOB_ID", "SLURM_CONF_SERVER"];
/// Beside a sandbox's slurm.conf.
const SANDBOX: &str = ".teesched-sandbox";
/// How the names of shared file systems start, with or without `fuse.` before them.
const SHARED: &str = "afs beegfs ceph cifs daos gfs2 glusterfs gpfs juicefs lustre mfs nfs ocfs2 \
    orangefs panfs pvfs2 quobyte smb sshfs wekafs";

#[derive(Clone, clap::Args)]
#[group(skip)]
pub struct Options {
    /// Go on although this machine or its files are a cluster's, whose administrators can then
    /// read the jobs
    #[arg(long)]
    pub keys_on_cluster: bool,
}

impl Options {
    /// `folder` is to hold keys, and need not exist yet.
    pub fn check(&self, folder: &Path) -> Result<()> {
        let named = path_variable("SLURM_CONF");
        let in_sandbox = named.as_ref().is_some_and(|conf| conf.with_file_name(SANDBOX).exists());
        if self.keys_on_cluster || in_sandbox {
            return Ok(());
        }
        let anyway = "or give --keys-on-cluster if you trust them";
        let sbatch = which("sbatch".as_ref(), env::var_os("PATH").as_deref(), ".".as_ref());
        let sbatch = sbatch.and_then(|path| path.canonicalize().ok());
        let prefix = sbatch.as_ref().and_then(|path| path.ancestors().nth(2));
        let own = prefix.into_iter().flat_map(|prefix| PREFIX_FILES.map(|name| prefix.join(name)));
        let mut files = named.into_iter().chain(SLURM_FILES.map(PathBuf::from)).chain(own);
        let file = files.find(|file| file.exists()).or_else(|| sack_socket("/run".as_ref()));
        let variable = SLURM_VARIABLES.into_iter().find(|name| path_variable(name).is_some());
        let shared = || {
            let kind = file_system(sbatch.as_ref()?).filter(|kind| is_shared(kind))?;
            Some(format!("sbatch on {kind}"))
        };
        let sign = file.map(|file| file.display().to_string()).or(variable.map(Into::into));
        if let Some(sign) = sign.or_else(shared) {
            bail!(
                "this machine is part of a cluster (it has {sign}), whose administrators could \
                 read the keys; run this on a machine of your own, {anyway}"
            );
        }
        if let Some(kind) = file_system(folder).filter(|kind| is_shared(kind)) {
            bail!(
                "{} is on a shared file system ({kind}), whose administrators could read the keys; \
                 keep them on a disk of your own (XDG_DATA_HOME moves a user's), {anyway}",
                folder.display()
            );
        }
        Ok(())
    }
}

/// Where sackd, or a daemon that does its work, listens: in `slurm`, `slurmctld`, `slurm-CLUSTER`
/// and the like. Munge's socket is no such sign, since installing Slurm's commands starts munged.
fn sack_socket(run: &Path) -> Option<PathBuf> {
    let entries = fs::read_dir(run).ok()?.flatten();
    let folders = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("slurm"));
    folders.map(|folder| folder.path().join("sack.socket")).find(|socket| socket.exists())
}

/// The type of the file system that has `path`, or would have it.
fn file_system(path: &Path) -> Option<String> {
    let device = std::path::absolute(path).ok()?.ancestors().find_map(|p| p.metadata().ok())?.dev();
    let mounts = fs::read("/proc/self/mountinfo").ok()?;
    let device = format!("{}:{}", major(device), minor(device));
    kind_of(&String::from_utf8_lossy(&mounts), &device).map(String::from)
}

fn kind_of<'a>(mounts: &'a str, device: &str) -> Option<&'a str> {
    let line = mounts.lines().find(|line| line.split(' ').nth(2) == Some(device))?;
    line.split_once(" - ")?.1.split(' ').next()
}

fn is_shared(kind: &str) -> bool {
    SHARED.split(' ').any(|name| kind.trim_start_matches("fuse.").starts_with(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sackd_is_a_sign_and_munged_is_none() {
        let run = tempfile::tempdir().unwrap();
        let add = |name: &str| {
            let path = run.path().join(name);
            fs::create_dir(path.parent().unwrap()).unwrap();
            fs::write(&path, "").unwrap();
            path
        };
        add("munge/munge.socket.2");
        assert_eq!(sack_socket(run.path()), None);
        let socket = add("slurm-hpc/sack.socket");
        assert_eq!(sack_socket(run.path()), Some(socket));
    }

    #[test]
    fn a_devices_file_system_is_found_and_told_shared_or_not() {
        let mounts = "22 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n\
            40 22 0:50 / /my\\040home rw - nfs4 files:/home rw\n\
            41 22 0:5 / /work rw shared:9 master:2 - fuse.ceph-fuse ceph-fuse rw\n\
            42 22 0:52 / /vault rw - fuse.gocryptfs /nfs rw\n";
        let shared =
            ["8:1", "0:50", "0:5", "0:52", "9:9"].map(|d| kind_of(mounts, d).map(is_shared));
        assert_eq!(shared, [Some(false), Some(true), Some(true), Some(false), None]);
        assert_eq!(file_system(Path::new("/proc/not/yet")).as_deref(), Some("proc"));
    }
}
