//! Running the script, without privileges, in its own root.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};

use anyhow::Result;
use nix::errno::Errno;
use nix::mount::MsFlags;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::wait;
use nix::unistd::{self, Gid, Pid, Uid};
use teesched_bundle::job::{INPUT, Job, SCRIPT, Status, USER};
use teesched_common::process::shell_code;
use teesched_guest::system;

use crate::{ROOT, SCRATCH};

const SCRIPT_PATH: &str = "/teesched/script";
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Returns once the script and all that it started have ended.
pub fn script(job: &Job, cpus: u32) -> Result<Status> {
    furnish()?;
    let stream = |name| -> Result<File> {
        let path = Path::new(SCRATCH).join(name);
        let file = File::options().append(true).create_new(true).open(&path)?;
        Ok(chown(path, Some(USER), Some(USER)).map(|()| file)?)
    };
    let (stdout, mut stderr) = (stream("stdout")?, stream("stderr")?);
    let mut command = command(job, cpus);
    command.stdin(Stdio::null()).stdout(stdout).stderr(stderr.try_clone()?);
    let exit_code = match command.spawn() {
        Ok(child) => shell_code(ExitStatus::from_raw(system::wait_for(child.id() as i32)?)) as u8,
        Err(error) => {
            let remedy = "check that the root has its interpreter, and that one's libraries";
            writeln!(stderr, "teesched: cannot start {}: {error}; {remedy}", job.name)?;
            127
        }
    };
    let _ = kill(Pid::from_raw(-1), Signal::SIGKILL);
    while wait() != Err(Errno::ECHILD) {}

    let mut warnings = Vec::new();
    if let kills @ 1.. = system::oom_kills() {
        warnings.push(format!("out of memory: the guest killed {kills} processes; raise --mem"));
    }
    if nix::sys::statvfs::statvfs(SCRATCH)?.blocks_available() == 0 {
        let remedy = "raise --mem, or seal the job with a larger --scratch";
        warnings.push(format!("the job's files filled the guest, so some may be cut; {remedy}"));
    }
    Ok(Status { name: job.name.clone(), exit_code, warnings })
}

fn furnish() -> Result<()> {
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

fn command(job: &Job, cpus: u32) -> Command {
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
