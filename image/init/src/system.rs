//! The guest's kernel: its own file systems, modules, clock and settings.

use std::ffi::CStr;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, UNIX_EPOCH};
use std::{io, thread};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::kmod::init_module;
use nix::mount::MsFlags;
use nix::time::ClockId;
use teesched_common::procfs;
use teesched_protocol::Boot;

use crate::{HOME, MODPROBE, SUPERVISOR};

const SETTINGS: [(&str, &str); 4] = [
    // The largest value, so that any of the host's descriptor limits can be set.
    ("fs/nr_open", "2147483584"),
    // Writes through a shared mapping reach the host within about two seconds.
    ("vm/dirty_expire_centisecs", "100"),
    ("vm/dirty_writeback_centisecs", "100"),
    // The default refuses a mapping larger than memory, and a guest has far less than its node.
    ("vm/overcommit_memory", "1"),
];

/// Mounts a file system, and first makes its directory if there is none.
pub fn mount(source: &str, target: &Path, kind: &str, flags: MsFlags, options: &str) -> Result<()> {
    fs::create_dir_all(target)
        .and_then(|()| {
            Ok(nix::mount::mount(Some(source), target, Some(kind), flags, Some(options))?)
        })
        .with_context(|| format!("cannot mount {} in the guest", target.display()))
}

/// Binds or moves a mount.
pub fn attach(source: &str, target: &Path, how: MsFlags) -> Result<()> {
    nix::mount::mount(Some(source), target, None::<&str>, how, None::<&str>)
        .with_context(|| format!("cannot set up {} in the guest", target.display()))
}

/// What every init does first. Returns the port to its launcher.
pub fn start() -> Result<File> {
    mount_kernel_filesystems()?;
    furnish_home()?;
    load_modules("base")?;
    Ok(open_port()?)
}

fn mount_kernel_filesystems() -> Result<()> {
    for (target, kind, options) in [
        ("/proc", "proc", ""),
        ("/sys", "sysfs", ""),
        ("/dev", "devtmpfs", ""),
        ("/dev/pts", "devpts", "mode=620,ptmxmode=666"),
        ("/dev/shm", "tmpfs", "mode=1777,size=100%"),
    ] {
        mount(kind, Path::new(target), kind, MsFlags::MS_NOSUID, options)?;
    }
    symlink("/proc/self/fd", "/dev/fd")?;
    for (fd, name) in ["stdin", "stdout", "stderr"].iter().enumerate() {
        symlink(format!("/proc/self/fd/{fd}"), format!("/dev/{name}"))?;
    }
    Ok(())
}

/// Waits for the port, which the kernel adds in the background. The launcher bounds the wait.
fn open_port() -> io::Result<File> {
    loop {
        for entry in fs::read_dir("/sys/class/virtio-ports")? {
            let device = Path::new("/dev").join(entry?.file_name());
            if let Ok(port) = File::options().read(true).write(true).open(device) {
                return Ok(port);
            }
        }
        thread::sleep(Duration::from_millis(2));
    }
}

/// Puts the modules, and this program under its other names, in [`HOME`].
fn furnish_home() -> Result<()> {
    let home = Path::new(HOME);
    fs::create_dir_all(home.join("modules"))?;
    attach("/modules", &home.join("modules"), MsFlags::MS_BIND)?;
    [SUPERVISOR, MODPROBE].iter().try_for_each(|name| add_name(&home.join(name)))
}

/// Gives this program another name, while the initramfs is still in sight.
pub fn add_name(path: &Path) -> Result<()> {
    File::create(path)?;
    attach("/init", path, MsFlags::MS_BIND)
}

/// The kernel runs this for a file system that it lacks, so only a job that uses one waits for it.
pub fn modprobe() -> ExitCode {
    let alias = std::env::args().next_back().unwrap_or_default();
    let loaded = alias == "fs-overlay" && load_modules("overlay").is_ok();
    if loaded { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Loads a directory of modules, whose names sort in the order of their dependencies.
pub fn load_modules(group: &str) -> Result<()> {
    load_modules_with(group, |_| c"")
}

/// `options` gives a module's parameters, by its name.
pub fn load_modules_with<'a>(group: &str, options: impl Fn(&str) -> &'a CStr) -> Result<()> {
    let entries = fs::read_dir(Path::new(HOME).join("modules").join(group)).with_context(|| {
        format!("the guest image has no {group} driver; run `teesched image build`, which says why")
    })?;
    let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.sort();
    for path in paths {
        let module = fs::read(&path)?;
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        let options = options(stem.split_once('-').unwrap_or_default().1);
        match init_module(&stripped(&module), options).or_else(|_| init_module(&module, options)) {
            Ok(()) | Err(Errno::EEXIST) => {}
            Err(error) => return Err(error).context(format!("cannot load {}", path.display())),
        }
    }
    Ok(())
}

/// A module without its signature and BPF type data, which take longer to check than the rest takes
/// to load. It comes from the same initramfs as this program. A locked-down kernel refuses it.
fn stripped(module: &[u8]) -> Vec<u8> {
    let mut module =
        module.strip_suffix(b"~Module signature appended~\n").unwrap_or(module).to_vec();
    // Section names are near the end. The kernel skips a section that it does not know.
    if let Some(at) = module.windows(6).rposition(|bytes| bytes == b"\0.BTF\0") {
        module[at + 1] = b'_';
    }
    module
}

pub fn configure(boot: &Boot) -> Result<()> {
    // The emulated clock chip is good to a second only, which would confuse make.
    ClockId::CLOCK_REALTIME.set_time(boot.now.duration_since(UNIX_EPOCH)?.into())?;
    nix::unistd::sethostname(&boot.hostname)?;
    for (name, value) in SETTINGS {
        fs::write(format!("/proc/sys/{name}"), value)
            .with_context(|| format!("cannot set {name}"))?;
    }
    // A kernel may have been built without modules, or without FUSE.
    let _ = fs::write("/proc/sys/kernel/modprobe", format!("{HOME}/{MODPROBE}"));
    let _ = fs::set_permissions("/dev/fuse", Permissions::from_mode(0o666));
    Ok(())
}

/// Returns the wait status of `leader`, and reaps the orphans that end meanwhile.
pub fn wait_for(leader: i32) -> nix::Result<i32> {
    loop {
        match reap(0)? {
            (pid, status) if pid == leader => return Ok(status),
            _ => {}
        }
    }
}

/// nix's `wait` cannot report a death by real-time signal.
pub fn reap(flags: i32) -> nix::Result<(i32, i32)> {
    let mut status = 0;
    // SAFETY: the pointer is to a live integer.
    Errno::result(unsafe { libc::waitpid(-1, &raw mut status, flags) }).map(|pid| (pid, status))
}

/// A figure of /proc/meminfo.
pub fn memory_kib(name: &str) -> Option<u64> {
    procfs::field(&procfs::read("/proc/meminfo")?, name)?.strip_suffix(" kB")?.parse().ok()
}

/// How many processes the kernel has killed for want of memory.
pub fn oom_kills() -> u64 {
    let counters = fs::read_to_string("/proc/vmstat").unwrap_or_default();
    counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
}
