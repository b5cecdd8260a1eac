//! Writing a job's manifest.
//!
//! It is the final manifest, hashes included. `gramine-manifest` is not used, because it would
//! treat the job's arguments and variables as a Jinja template.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{getgid, getuid};
use sha2::{Digest, Sha256};
use teesched_common::decision::Enclave;
use teesched_common::decision::sha256_hex;
use teesched_common::receipt::ReportData;
use teesched_common::site::Tee;

use super::entry::MOUNT;
use super::install::Installation;
use super::stage::{HOST, OUT, SCRIPT, STDERR};
use crate::job::Job;

/// Where distributions keep the C library.
const LIBRARY_DIRS: [&str; 4] =
    ["/lib/x86_64-linux-gnu", "/usr/lib/x86_64-linux-gnu", "/lib64", "/usr/lib64"];
const PATCHED_LIBC: &str = "runtime/glibc";
const LOCALES: &str = "/usr/lib/locale";
/// Gramine has its own version of these.
const EMULATED_DIRS: [&str; 3] = ["/dev", "/proc", "/sys"];
/// Every process of a job parses the list, so a long one makes each fork slow.
const MAX_TRUSTED_FILES: usize = 20_000;
/// Descriptors that Gramine keeps for itself: its default is 900 of the usual 1024.
const GRAMINE_FDS: u64 = 124;

pub struct Manifest<'a> {
    pub job: &'a Job,
    pub enclave: &'a Enclave,
    pub gramine: &'a Installation,
    /// Asks for a quote.
    pub report_data: Option<&'a ReportData>,
    pub reopen_stderr: bool,
}

/// What the enclave sees of the host.
#[derive(Default)]
struct Files {
    /// URIs by their path inside.
    mounts: BTreeMap<String, String>,
    /// Digests by URI.
    trusted: BTreeMap<String, String>,
    allowed: BTreeSet<String>,
}

impl Manifest<'_> {
    pub fn render(&self) -> Result<String> {
        let Self { job, enclave, .. } = self;
        let patched_libc = self.patched_libc();
        let files = self.files(&patched_libc)?;
        let libos = self.gramine.lib_dir.join("libsysdb.so");
        let soft = |resource| job.limits.iter().find(|l| l.resource == resource).map(|l| l.soft);
        // Threads take their stack size from this, so "unlimited" cannot be passed on.
        let stack_kib =
            soft(libc::RLIMIT_STACK).filter(|n| *n <= 64 << 20).unwrap_or(8 << 20) >> 10;
        let fds = soft(libc::RLIMIT_NOFILE).unwrap_or(0).clamp(1024, 1 << 16) - GRAMINE_FDS;

        let mut lines = Vec::new();
        let mut set = |key: &str, value: String| lines.push(format!("{key} = {value}"));
        set("sgx.enclave_size", format!("\"{}M\"", enclave.size_mib));
        set("sgx.max_threads", enclave.threads.to_string());
        set("sgx.edmm_enable", enclave.edmm.to_string());
        // Without it, a memory fault kills the process even if it has a handler, and EDMM commits
        // the mappings that are only reserved. Some SGX1 processors lack it.
        set("sgx.use_exinfo", (enclave.edmm || job.platform.tee == Tee::Sgx2).to_string());
        set("sgx.debug", "false".into());
        set("sgx.remote_attestation", quoted(self.report_data.map_or("none", |_| "dcap")));
        let trusted = files.trusted.iter();
        set("sgx.trusted_files", list(trusted.map(|(u, d)| table([("uri", u), ("sha256", d)]))));
        set("sgx.allowed_files", list(files.allowed.iter().map(|uri| quoted(uri))));
        set("fs.root.uri", quoted("file:/"));
        set("fs.start_dir", quoted(plain(job.cwd.as_ref()).unwrap_or("/")));
        set("fs.mounts", list(files.mounts.iter().map(|(p, u)| table([("path", p), ("uri", u)]))));
        set("sys.stack.size", format!("\"{stack_kib}K\""));
        set("sys.fds.limit", fds.to_string());
        set("sys.enable_sigterm_injection", "true".into());
        set("sys.experimental__enable_flock", "true".into());
        set("libos.entrypoint", quoted(&format!("{MOUNT}/entry")));
        set("loader.entrypoint.uri", quoted(&format!("file:{}", text(&libos)?)));
        if libos.exists() {
            set("loader.entrypoint.sha256", quoted(&digest(&libos)?));
        }
        set("loader.log_level", quoted("error"));
        set("loader.uid", getuid().to_string());
        set("loader.gid", getgid().to_string());

        let mut env = job.env.clone();
        if !patched_libc.is_empty() {
            // Gramine's dynamic linker does not know the distribution's directories.
            let path = env.entry("LD_LIBRARY_PATH".into()).or_default();
            path.push(if path.is_empty() { "" } else { ":" });
            path.push(LIBRARY_DIRS.join(":"));
        }
        let mut options = Vec::new();
        let mut variables = Vec::new();
        for (name, value) in &env {
            match plain(name).zip(plain(value)) {
                Some(variable) => variables.push(variable),
                None => options.push(format!("--variable={}={}", hexed(name), hexed(value))),
            }
        }
        set("loader.argv", list(self.argv(options).iter().map(|word| quoted(word))));
        for (name, value) in variables {
            set(&format!("loader.env.{}", quoted(name)), quoted(value));
        }
        let title = format!("# Made by teesched for platform {}", job.platform.label());
        Ok(format!("{title}\n{}\n", lines.join("\n")))
    }

    /// The command line of [`super::Entry`].
    fn argv(&self, mut options: Vec<String>) -> Vec<String> {
        let script = PathBuf::from(MOUNT).join(SCRIPT);
        let mut words: Vec<&OsStr> = match self.job.script {
            Some(_) => vec![script.as_ref(), script.as_ref()],
            None => vec![self.job.program.as_ref(), &self.job.argv[0]],
        };
        words.extend(self.job.argv[1..].iter().map(AsRef::<OsStr>::as_ref));
        let readable: Option<Vec<String>> = words.iter().map(|w| Some(plain(w)?.into())).collect();
        let cwd = self.job.cwd.as_os_str();

        let mask = umask(Mode::S_IRWXG | Mode::S_IRWXO);
        umask(mask);
        options.push(format!("--umask={}", mask.bits()));
        options.extend(self.reopen_stderr.then(|| "--reopen-stderr".into()));
        options.extend(self.report_data.map(|data| format!("--report-data={}", hex::encode(data))));
        options.extend(plain(cwd).is_none().then(|| format!("--cwd={}", hexed(cwd))));
        options.extend(readable.is_none().then(|| "--hex".into()));
        let words = readable.unwrap_or_else(|| words.into_iter().map(hexed).collect());
        [vec!["teesched-launch".into(), "enter".into()], options, vec!["--".into()], words].concat()
    }

    /// Gramine's C library, which calls the library OS instead of trapping into it.
    fn patched_libc(&self) -> Vec<PathBuf> {
        let folder = self.gramine.lib_dir.join(PATCHED_LIBC);
        let wanted = self.job.platform.gramine.patched_libc;
        entries(&folder).into_iter().filter(|path| wanted && path.is_file()).collect()
    }

    fn files(&self, patched_libc: &[PathBuf]) -> Result<Files> {
        let job = self.job;
        let mut files = Files::default();
        files.trust(&std::env::current_exe()?, &Path::new(MOUNT).join("entry"))?;
        if let Some(script) = &job.script {
            files.mounts.insert(format!("{MOUNT}/{SCRIPT}"), format!("file:{SCRIPT}"));
            files.trusted.insert(format!("file:{SCRIPT}"), sha256_hex(script));
        }
        files.allow(format!("{MOUNT}/{OUT}"), format!("file:{OUT}/"));
        if self.reopen_stderr {
            files.allow(format!("{MOUNT}/{STDERR}"), format!("dev:{STDERR}"));
        }
        // Each library covers the host's own, so a job that sets LD_LIBRARY_PATH still gets it.
        for library in patched_libc {
            let name = library.file_name().unwrap_or_default();
            for covered in LIBRARY_DIRS.map(|folder| Path::new(folder).join(name)) {
                if covered.exists() {
                    files.trust(library, &covered)?;
                }
            }
        }
        // It looks for locales and iconv's modules in its own directory, and comes with none.
        let converters = LIBRARY_DIRS.map(|folder| Path::new(folder).join("gconv"));
        let converters = converters.iter().map(PathBuf::as_path).find(|path| path.is_dir());
        for host in [Path::new(LOCALES)].into_iter().chain(converters) {
            let name = host.file_name().unwrap_or_default();
            let own = self.gramine.lib_dir.join(PATCHED_LIBC).join(name);
            if !patched_libc.is_empty() && host.is_dir() && !own.exists() {
                files.mounts.insert(text(&own)?.into(), format!("file:{}", text(host)?));
            }
        }
        for path in &job.platform.gramine.trusted_paths {
            let shown = path.display();
            ensure!(path.is_absolute(), "trusted path {shown} is relative; start it with /");
            let path: PathBuf = path.components().collect();
            files.trust(&path, &path).context("check `trusted_paths` in teesched.toml")?;
        }

        for path in entries(Path::new("/")) {
            if let Some(name) = plain(path.as_ref()).filter(|name| !EMULATED_DIRS.contains(name)) {
                files.allowed.insert(format!("file:{name}"));
            }
        }
        let tmpdir = job.variable("TMPDIR").map(PathBuf::from);
        for path in [&job.cwd].into_iter().chain(&tmpdir).chain(&job.platform.shared_paths) {
            if path.starts_with("/dev/shm") && path.exists() {
                files.allow(text(path)?.into(), format!("file:{HOST}{}", text(path)?));
            }
        }
        Ok(files)
    }
}

impl Files {
    fn allow(&mut self, inside: String, uri: String) {
        self.mounts.insert(inside, uri.clone());
        self.allowed.insert(uri);
    }

    /// Shows a host file or directory at `inside`, read-only and checked against its present content.
    fn trust(&mut self, host: &Path, inside: &Path) -> Result<()> {
        let uri = |path: &Path| text(path).map(|path| format!("file:{HOST}{path}"));
        self.mounts.insert(text(inside)?.into(), uri(host)?);
        let mut pending = vec![host.to_path_buf()];
        while let Some(path) = pending.pop() {
            if path.is_dir() {
                // As Gramine's own tools do, leave out linked directories and special files.
                let usable = |p: &PathBuf| p.is_file() || (p.is_dir() && !p.is_symlink());
                pending.extend(entries(&path).into_iter().filter(usable));
            } else if let Entry::Vacant(unhashed) = self.trusted.entry(uri(&path)?) {
                unhashed.insert(digest(&path)?);
            }
            ensure!(
                self.trusted.len() + pending.len() <= MAX_TRUSTED_FILES,
                "{} takes the trusted files past the limit of {MAX_TRUSTED_FILES}",
                host.display()
            );
        }
        Ok(())
    }
}

fn entries(folder: &Path) -> BTreeSet<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

fn digest(path: &Path) -> Result<String> {
    let mut hasher = Sha256::new();
    File::open(path)
        .and_then(|mut file| io::copy(&mut file, &mut hasher))
        .with_context(|| format!("cannot read {}", path.display()))?;
    Ok(hex::encode(hasher.finalize()))
}

/// The word, if a manifest can hold it. Gramine's TOML parser rejects `'''` and lower-case `\u`
/// escapes, and its signer writes the manifest again with both, however they were escaped here.
fn plain(word: &OsStr) -> Option<&str> {
    let needs_escape = |c: char| c.is_ascii_control() && !"\t\n\r".contains(c);
    word.to_str().filter(|text| !text.contains("'''") && !text.contains(needs_escape))
}

fn text(path: &Path) -> Result<&str> {
    plain(path.as_ref()).with_context(|| {
        format!("a manifest cannot name {}; rename it with ordinary characters", path.display())
    })
}

fn hexed(word: &OsStr) -> String {
    hex::encode(word.as_bytes())
}

/// A [`plain`] word as a TOML basic string, whose escapes are JSON's.
fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

fn table(fields: [(&str, &String); 2]) -> String {
    format!("{{ {} }}", fields.map(|(key, value)| format!("{key} = {}", quoted(value))).join(", "))
}

fn list(items: impl Iterator<Item = String>) -> String {
    items.fold("[\n".to_owned(), |list, item| list + "  " + &item + ",\n") + "]"
}
