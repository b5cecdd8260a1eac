//! Which names are the node's, and which are Gramine's.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

/// Where a job finds the launch's own files.
pub const INSIDE: &str = "/.teesched";
/// The batch script, there and in the launch's directory.
pub const SCRIPT: &str = "script";
/// Folders in the launch's directory, with links through which Gramine opens a twin's files. It
/// copies a file of the first into the enclave, and maps one of the second where it is.
pub const LINKS: &str = "links";
pub const SHARED_LINKS: &str = "shared-links";

/// What goes to these must not leave the enclave, and what comes from them must not be the node's.
const OWN_DEVICES: [&str; 4] = ["/dev/null", "/dev/zero", "/dev/random", "/dev/urandom"];
/// What a twin has in common with its process, of all in `/proc/self`.
const TWINS_ENTRIES: [&str; 5] = ["cwd", "root", "mounts", "mountinfo", "cgroup"];

/// What a job sees of the node. All paths are canonical.
pub struct View {
    /// The launch's private directory.
    pub stage: PathBuf,
    /// Files and directories that Gramine has under the same names, and checks.
    pub trusted: BTreeSet<PathBuf>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Place {
    /// The node's, as it is named.
    Node,
    /// The node's, under another name.
    Renamed(PathBuf),
    /// Gramine's.
    Inside,
    /// One of the process's descriptors.
    Descriptor(RawFd),
    /// The process's program.
    Program,
    /// Gramine's, about the process with this id.
    Process(i64),
    /// Another process's directory or program, which Gramine would give wrongly.
    Hidden,
}

impl View {
    /// Goes by the name alone. `pid` is the process's id in the enclave.
    pub fn place(&self, path: &Path, pid: i64) -> Place {
        if let Ok(rest) = path.strip_prefix(INSIDE) {
            return Place::Renamed(self.stage.join(rest));
        }
        if !["/dev", "/proc", "/sys"].iter().any(|folder| path.starts_with(folder)) {
            return Place::Node;
        }
        let text = |part| Component::as_os_str(part).to_str().unwrap_or("?");
        let parts: Vec<&str> = path.components().skip(1).map(text).collect();
        let is_self =
            |name: &str| ["self", "thread-self"].contains(&name) || name.parse() == Ok(pid);
        let descriptor = |name: &str| name.parse().map_or(Place::Inside, Place::Descriptor);
        let twins = || {
            let rest: PathBuf = path.components().skip(3).collect();
            Place::Renamed(Path::new("/proc/self").join(rest))
        };
        match parts[..] {
            _ if parts.contains(&"..") => Place::Node,
            ["dev", "stdin"] => Place::Descriptor(0),
            ["dev", "stdout"] => Place::Descriptor(1),
            ["dev", "stderr"] => Place::Descriptor(2),
            ["dev", "fd", number] => descriptor(number),
            ["proc", process, "fd", number] if is_self(process) => descriptor(number),
            ["proc", process, "fd", _, ..] if is_self(process) => twins(),
            ["proc", process, "exe"] if is_self(process) => Place::Program,
            ["proc", process, entry, ..] if is_self(process) && TWINS_ENTRIES.contains(&entry) => {
                twins()
            }
            ["proc", process, "cwd" | "root" | "exe", ..] if process.parse::<u32>().is_ok() => {
                Place::Hidden
            }
            ["proc", process, ..] if is_self(process) => Place::Inside,
            ["proc", process, ..] if process.parse::<u32>().is_ok() => {
                process.parse().map_or(Place::Inside, Place::Process)
            }
            ["dev", "fd"]
            | ["dev", "attestation", ..]
            | ["proc", "cpuinfo" | "meminfo"]
            | ["sys", "devices", "system", "cpu" | "node", ..] => Place::Inside,
            _ => Place::Node,
        }
    }

    /// Gramine's name for a file that a link or a relative path has led to, if the file is Gramine's.
    pub fn leads_inside(&self, canonical: &Path, pid: i64) -> Option<PathBuf> {
        let twin = canonical.strip_prefix(format!("/proc/{}", std::process::id()));
        let path =
            twin.map_or_else(|_| canonical.into(), |rest| Path::new("/proc/self").join(rest));
        let is_own = OWN_DEVICES.iter().any(|device| path == Path::new(device));
        (is_own || matches!(self.place(&path, pid), Place::Inside | Place::Process(_)))
            .then_some(path)
    }

    /// Gramine's name for a file whose content it checks.
    pub fn trusted_name(&self, canonical: &Path) -> Option<PathBuf> {
        if canonical.strip_prefix(&self.stage) == Ok(Path::new(SCRIPT)) {
            return Some(SCRIPT.into());
        }
        canonical.ancestors().any(|path| self.trusted.contains(path)).then(|| canonical.into())
    }
}

/// A path in `/proc` without the offset that programs see in each process id.
pub fn with_gramines_ids(path: &Path, offset: i64) -> Cow<'_, Path> {
    if !path.starts_with("/proc") {
        return path.into();
    }
    let own = |part: &OsStr| {
        let shown = part.to_str().and_then(|text| text.parse::<i64>().ok());
        shown
            .filter(|id| *id > offset)
            .map_or_else(|| part.into(), |id| (id - offset).to_string().into())
    };
    path.iter().map::<OsString, _>(own).collect::<PathBuf>().into()
}

/// If a path of Gramine's is the `stat` or `statm` of a thread, its id. For the process's own, 0.
pub fn stat_of(path: &Path) -> Option<i64> {
    match path.to_str()?.split('/').collect::<Vec<_>>()[..] {
        ["", "proc", _, "stat" | "statm"] => Some(0),
        ["", "proc", _, "task", thread, "stat" | "statm"] => thread.parse().ok(),
        _ => None,
    }
}

/// A path as the shim sent it, with its NUL.
pub fn received(bytes: &[u8]) -> &Path {
    OsStr::from_bytes(bytes.strip_suffix(&[0]).unwrap_or(bytes)).as_ref()
}

/// Where one of the twin's descriptors leads.
pub fn canonical(number: RawFd) -> nix::Result<PathBuf> {
    nix::fcntl::readlink(format!("/proc/self/fd/{number}").as_str()).map(Into::into)
}
