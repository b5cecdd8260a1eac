//! What the script sees: its root under dm-verity, its directories, its user and its variables.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use nix::mount::MsFlags;
use nix::sys::resource::{Resource, setrlimit};
use nix::unistd::{self, Gid, Uid};
use teesched_bundle::data::Input;
use teesched_bundle::job::{INPUT, Job, SCRIPT};
use teesched_bundle::manifest::Manifest;
use teesched_bundle::root::{MOUNT_POINTS, PATH, USER, is_hidden, resolve};
use teesched_bundle::tasks::{self, Task};
use teesched_common::files;
use teesched_common::sealed::TASK_VARIABLE;
use teesched_guest::system;
use teesched_protocol::sealed::disk;

use crate::disks::{self, READ_ONLY, STOP_ON_FAULT};
use crate::{SCRATCH, stand_in};

/// The script's root.
pub const ROOT: &str = "/root";
/// The root as it was sealed.
const IMAGE: &str = "/image";
/// What the guest lays over it.
const ADDED: &str = "/added";
const SCRIPT_PATH: &str = "/teesched/script";
const HOME: &str = "/tmp";
const USER_NAME: &str = "nobody";
pub const HOSTNAME: &str = "sealed";

pub fn mount_root(manifest: &Manifest) -> Result<()> {
    let (device, root) = (disks::find(disk::ROOT)?, &manifest.root);
    let bytes = disks::sectors(root) * 512;
    let verity = |name, options| disks::verified(name, &device, root, options);
    // Every block is read once, so that a damaged root is found before a release is spent.
    let read_all = |path| {
        let mut device = BufReader::with_capacity(1 << 20, File::open(path)?);
        Ok(io::copy(&mut device, &mut io::sink())?)
    };
    ensure!(
        verity("trial", "0").and_then(read_all).is_ok_and(|count| count == bytes),
        "the root was changed; copy the bundle again"
    );
    let image = verity("root", STOP_ON_FAULT)?;
    system::mount(&image, Path::new(IMAGE), "squashfs", READ_ONLY, "")?;
    let added = Path::new(ADDED);
    for name in MOUNT_POINTS {
        fs::create_dir_all(added.join(place(name)))?;
    }
    for input in &manifest.data {
        data_places(input).try_for_each(|place| fs::create_dir_all(added.join(place)))?;
    }
    File::create(added.join(&SCRIPT_PATH[1..]))?;
    add_names()?;
    overlay()
}

fn overlay() -> Result<()> {
    let layers = format!("lowerdir={ADDED}:{IMAGE}");
    system::mount("overlay", Path::new(ROOT), "overlay", READ_ONLY, &layers)
}

/// Where the guest's own `name` goes. If its parent is a link in the image, that still works.
fn place(name: &str) -> PathBuf {
    let (parent, last) = name.rsplit_once('/').unwrap_or(("", name));
    let real = resolve(Path::new(IMAGE), Path::new(parent), is_hidden);
    real.filter(|real| !is_hidden(real)).unwrap_or(parent.into()).join(last)
}

/// Where each of a set's disks goes in the root.
pub fn data_places(input: &Input) -> impl Iterator<Item = PathBuf> {
    let set = place(&format!("data/{}", input.name));
    input.tasks().into_iter().map(move |task| tasks::folder(&set, task))
}

/// Puts `own` before those lines of the image's file that it `keeps`.
fn amend(name: &str, own: &str, keeps: impl Fn(&[&str]) -> bool) -> Result<()> {
    let real = resolve(Path::new(IMAGE), Path::new(name), is_hidden);
    let old = real.and_then(|real| files::read_bytes(&Path::new(IMAGE).join(real), 16 << 20).ok());
    let old = String::from_utf8_lossy(old.as_deref().unwrap_or_default());
    let kept = old.lines().filter(|line| keeps(&line.trim().split(':').collect::<Vec<_>>()));
    let lines: Vec<&str> = own.lines().chain(kept).chain([""]).collect();
    let path = Path::new(ADDED).join(place(name));
    fs::create_dir_all(files::folder_of(&path))?;
    Ok(fs::write(path, lines.join("\n"))?)
}

/// Lets programs look up the script's user and the guest itself.
fn add_names() -> Result<()> {
    let id = USER.to_string();
    let user = format!("{USER_NAME}:x:{id}:{id}::{HOME}:/bin/sh");
    amend("etc/passwd", &user, |fields| fields[0] != USER_NAME && fields.get(2) != Some(&&*id))?;
    // Distributions differ in this group's name, so the image's stays valid too.
    amend("etc/group", &format!("nogroup:x:{id}:"), |fields| fields[0] != "nogroup")?;
    let hosts = format!("127.0.0.1 localhost\n::1 localhost\n127.0.1.1 {HOSTNAME}");
    amend("etc/hosts", &hosts, |_| true)?;
    // No name server or directory service can be reached.
    let databases = ["passwd", "group", "hosts"];
    let sources = databases.map(|name| format!("{name}: files")).join("\n");
    amend("etc/nsswitch.conf", &sources, |fields| !databases.contains(&fields[0].trim()))
}

fn add_stand_ins(names: &[String]) -> Result<()> {
    // A layer may not change while it is mounted.
    nix::mount::umount(ROOT)?;
    let added = Path::new(ADDED);
    fs::hard_link(std::env::current_exe()?, added.join(&stand_in::PROGRAM[1..]))?;
    for name in names {
        for folder in ["usr/bin", "bin"] {
            let link = added.join(place(&format!("{folder}/{name}")));
            fs::create_dir_all(files::folder_of(&link))?;
            // The two folders may be one.
            if !link.is_symlink() {
                symlink(stand_in::PROGRAM, link)?;
            }
        }
    }
    overlay()
}

pub fn furnish(job: &Job) -> Result<()> {
    add_stand_ins(&job.stand_ins)?;
    let (root, scratch) = (Path::new(ROOT), Path::new(SCRATCH));
    for (name, mode) in [(INPUT, 0o755), ("output", 0o755), ("tmp", 0o1777)] {
        fs::create_dir_all(scratch.join(name))?;
        chown(scratch.join(name), Some(USER), Some(USER))?;
        fs::set_permissions(scratch.join(name), PermissionsExt::from_mode(mode))?;
    }
    fs::set_permissions(scratch.join(SCRIPT), PermissionsExt::from_mode(0o500))?;
    let own = [(INPUT, INPUT), ("output", "output"), ("tmp", "tmp"), ("tmp", "var/tmp")];
    for (source, target) in own {
        system::attach(
            &format!("{SCRATCH}/{source}"),
            &root.join(place(target)),
            MsFlags::MS_BIND,
        )?;
    }
    system::attach(
        &format!("{SCRATCH}/{SCRIPT}"),
        &root.join(&SCRIPT_PATH[1..]),
        MsFlags::MS_BIND,
    )?;
    for name in ["dev", "proc", "sys"] {
        system::attach(&format!("/{name}"), &root.join(name), MsFlags::MS_BIND | MsFlags::MS_REC)?;
    }
    Ok(())
}

pub fn command(job: &Job, task: Task) -> Command {
    let mut words = job.prefix.iter().map(String::as_str).chain([SCRIPT_PATH]);
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words).args(&job.arguments).env_clear();
    command.envs([("PATH", PATH), ("HOME", HOME), ("TMPDIR", "/tmp")]);
    command.envs([("USER", USER_NAME), ("LOGNAME", USER_NAME)]);
    for entry in &job.environment {
        let mut parts = entry.as_bytes().splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
        command.env(parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
    }
    command.envs(task.map(|index| (TASK_VARIABLE, index.to_string())));
    // SAFETY: the closure only makes system calls.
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
