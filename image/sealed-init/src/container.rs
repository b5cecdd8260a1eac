//! What the script sees: its root under dm-verity, its directories, its user and its variables.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use nix::mount::MsFlags;
use nix::sys::resource::{Resource, setrlimit};
use nix::unistd::{self, Gid, Uid};
use teesched_bundle::job::{INPUT, Job, SCRIPT, USER};
use teesched_bundle::manifest::{BLOCK_BYTES, Root};
use teesched_guest::system;
use teesched_protocol::sealed::disk;

use crate::SCRATCH;
use crate::disks::find;
use crate::mapper::Device;

/// The script's root.
const ROOT: &str = "/root";
/// Directories that the script's root gets, whether or not its image has them.
const MOUNT_POINTS: [&str; 8] =
    ["dev", "input", "output", "proc", "sys", "teesched", "tmp", "var/tmp"];
const SCRIPT_PATH: &str = "/teesched/script";
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub fn mount_root(root: &Root) -> Result<()> {
    let (device, Root { blocks, hash }) = (find(disk::ROOT)?, root);
    let bytes = u64::from(*blocks) * BLOCK_BYTES;
    let verity = |name, options: &str| -> Result<String> {
        let mapped = Device::create(name, true)?;
        let sizes = format!("{BLOCK_BYTES} {BLOCK_BYTES} {blocks} {blocks}");
        let table = format!("1 {device} {device} {sizes} sha256 {hash} - {options}");
        mapped.map(bytes / 512, "verity", &table).map(|()| mapped.path)
    };
    // Every block is read once, so that a damaged root is found before a release is spent.
    let read_all = |path| {
        let mut device = BufReader::with_capacity(1 << 20, File::open(path)?);
        Ok(io::copy(&mut device, &mut io::sink())?)
    };
    ensure!(
        verity("trial", "0").and_then(read_all).is_ok_and(|count| count == bytes),
        "the root was changed; copy the bundle again"
    );
    // A script might go on after a failed read, so a later change stops the guest.
    let image = verity("root", "2 panic_on_corruption panic_on_error")?;
    let flags = MsFlags::MS_RDONLY | MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
    system::mount(&image, Path::new("/image"), "squashfs", flags, "")?;
    for name in MOUNT_POINTS {
        fs::create_dir_all(Path::new("/points").join(name))?;
    }
    File::create("/points/teesched/script")?;
    system::mount("overlay", Path::new(ROOT), "overlay", flags, "lowerdir=/points:/image")
}

pub fn furnish() -> Result<()> {
    let (root, scratch) = (Path::new(ROOT), Path::new(SCRATCH));
    for (name, mode) in [(INPUT, 0o755), ("output", 0o755), ("tmp", 0o1777)] {
        fs::create_dir_all(scratch.join(name))?;
        chown(scratch.join(name), Some(USER), Some(USER))?;
        fs::set_permissions(scratch.join(name), PermissionsExt::from_mode(mode))?;
    }
    fs::set_permissions(scratch.join(SCRIPT), PermissionsExt::from_mode(0o500))?;
    let script = &SCRIPT_PATH[1..];
    let own = [
        (INPUT, INPUT),
        ("output", "output"),
        ("tmp", "tmp"),
        ("tmp", "var/tmp"),
        (SCRIPT, script),
    ];
    for (source, target) in own {
        system::attach(&format!("{SCRATCH}/{source}"), &root.join(target), MsFlags::MS_BIND)?;
    }
    for name in ["dev", "proc", "sys"] {
        system::attach(&format!("/{name}"), &root.join(name), MsFlags::MS_BIND | MsFlags::MS_REC)?;
    }
    Ok(())
}

pub fn command(job: &Job, cpus: u32) -> Command {
    let mut words = job.prefix.iter().map(String::as_str).chain([SCRIPT_PATH]);
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words).args(&job.arguments).env_clear();
    command.envs([("PATH", PATH), ("HOME", "/tmp"), ("TMPDIR", "/tmp"), ("USER", "nobody")]);
    command.env("SLURM_CPUS_ON_NODE", cpus.to_string());
    for entry in &job.environment {
        let mut parts = entry.as_bytes().splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
        command.env(parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
    }
    // SAFETY: init has one thread.
    unsafe {
        command.pre_exec(|| {
            unistd::setsid()?;
            setrlimit(Resource::RLIMIT_NOFILE, 1 << 16, 1 << 20)?;
            unistd::chroot(ROOT).and_then(|()| unistd::chdir("/output"))?;
            unistd::setgid(Gid::from_raw(USER))
                .and_then(|()| unistd::setuid(Uid::from_raw(USER)))?;
            Ok(nix::sys::prctl::set_no_new_privs()?)
        });
    }
    command
}
