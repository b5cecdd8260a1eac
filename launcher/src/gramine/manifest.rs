//! Writing a job's manifest.
//!
//! It is the final manifest, hashes included. `gramine-manifest` is not used, because it would
//! treat the job's arguments and variables as a Jinja template.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::unistd::{getgid, getuid};
use teesched_common::decision::{Enclave, sha256_hex};
use teesched_common::receipt::ReportData;
use teesched_common::site::Tee;
use teesched_enclave::{INSIDE, LEAST_DESCRIPTORS, LINKS, SCRIPT, SHARED_LINKS};

use super::install::Installation;
use super::stage::{HOST, SHIM};
use super::trusted::{Trusted, digest};
use crate::job::Job;

/// Descriptors that Gramine keeps for itself: its default is 900 of the usual 1024.
const GRAMINE_FDS: u64 = 124;

pub struct Manifest<'a> {
    pub job: &'a Job,
    pub enclave: &'a Enclave,
    pub gramine: &'a Installation,
    /// Asks for a quote.
    pub report_data: Option<&'a ReportData>,
    pub trusted: Trusted,
}

impl Manifest<'_> {
    pub fn render(&self) -> Result<String> {
        let Self { job, enclave, .. } = self;
        let libos = self.gramine.lib_dir.join("libsysdb.so");
        let soft = |resource| job.limits.iter().find(|l| l.resource == resource).map(|l| l.soft);
        // Threads take their stack size from this, so "unlimited" cannot be passed on.
        let stack_kib =
            soft(libc::RLIMIT_STACK).filter(|n| *n <= 64 << 20).unwrap_or(8 << 20) >> 10;
        let fds = soft(libc::RLIMIT_NOFILE).unwrap_or(0).min(1 << 16);
        let fds = fds.saturating_sub(GRAMINE_FDS).max(LEAST_DESCRIPTORS);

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
        set("sgx.trusted_files", list(self.trusted_files()?));
        set("sgx.allowed_files", list([quoted(&format!("file:{LINKS}/"))]));
        set("fs.root.uri", quoted("file:."));
        set("fs.start_dir", quoted("/"));
        set("fs.mounts", list(self.mounts()?));
        set("sys.stack.size", format!("\"{stack_kib}K\""));
        set("sys.fds.limit", fds.to_string());
        set("sys.enable_sigterm_injection", "true".into());
        set("libos.entrypoint", quoted(&format!("/{SHIM}")));
        set("loader.entrypoint.uri", quoted(&format!("file:{}", text(&libos)?)));
        if libos.exists() {
            set("loader.entrypoint.sha256", quoted(&digest(&libos)?));
        }
        set("loader.log_level", quoted("error"));
        set("loader.uid", getuid().to_string());
        set("loader.gid", getgid().to_string());

        let mut options = Vec::new();
        let mut variables = Vec::new();
        for (name, value) in &job.env {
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
        let script = PathBuf::from(INSIDE).join(SCRIPT);
        let mut words: Vec<&OsStr> = match self.job.script {
            Some(_) => vec![script.as_ref(), script.as_ref()],
            None => vec![self.job.program.as_ref(), &self.job.argv[0]],
        };
        words.extend(self.job.argv[1..].iter().map(AsRef::<OsStr>::as_ref));
        let readable: Option<Vec<String>> = words.iter().map(|w| Some(plain(w)?.into())).collect();
        options.extend(self.report_data.map(|data| format!("--report-data={}", hex::encode(data))));
        options.extend(readable.is_none().then(|| "--hex".into()));
        let words = readable.unwrap_or_else(|| words.into_iter().map(hexed).collect());
        [vec!["teesched-launch".into(), "enter".into()], options, vec!["--".into()], words].concat()
    }

    fn trusted_files(&self) -> Result<Vec<String>> {
        let own = [(SHIM, Some(teesched_enclave::SHIM)), (SCRIPT, self.job.script.as_deref())];
        let own = own.into_iter().filter_map(|(name, bytes)| Some((name, sha256_hex(bytes?))));
        let own = own.map(|(name, digest)| Ok((format!("file:{name}"), digest)));
        let nodes =
            self.trusted.digests.iter().map(|(path, digest)| Ok((uri(path)?, digest.clone())));
        let entry = |(uri, digest): (String, String)| table(&[("uri", &uri), ("sha256", &digest)]);
        own.chain(nodes).map(|file: Result<_>| file.map(entry)).collect()
    }

    /// Each trusted path has a mount of its own. Under SGX, Gramine must be able to list every
    /// directory on its way to a file, and it makes up those above a mount.
    fn mounts(&self) -> Result<Vec<String>> {
        let (path, links) = (format!("/{SHARED_LINKS}"), format!("dev:{SHARED_LINKS}"));
        let shared = table(&[("type", "untrusted_shm"), ("path", &path), ("uri", &links)]);
        let trusted = |path: &PathBuf| Ok(table(&[("path", text(path)?), ("uri", &uri(path)?)]));
        [Ok(shared)].into_iter().chain(self.trusted.roots.iter().map(trusted)).collect()
    }
}

fn uri(path: &Path) -> Result<String> {
    Ok(format!("file:{HOST}{}", text(path)?))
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

fn table(fields: &[(&str, &str)]) -> String {
    let fields = fields.iter().map(|(key, value)| format!("{key} = {}", quoted(value)));
    format!("{{ {} }}", fields.collect::<Vec<_>>().join(", "))
}

fn list(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().fold("[\n".to_owned(), |list, item| list + "  " + &item + ",\n") + "]"
}
