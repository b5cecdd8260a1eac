//! The `command` back end: the job is appended to a command that the site gives.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::backend::{Backend, Outcome, ReportData, shell_words};
use crate::job::{Job, is_executable};
use crate::process;
use crate::signals::Signals;

/// Where a site's command is looked for. The job's own PATH must not choose its launcher.
pub const SYSTEM_PATH: [&str; 6] =
    ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"];

pub struct Wrapper;

impl Backend for Wrapper {
    fn describe(&self, job: &Job) -> Result<String> {
        let mut words: Vec<OsString> = site_words(job)?.into_iter().map(Into::into).collect();
        words.extend(job_words(job, &job.program));
        Ok(shell_words(&words))
    }

    fn run(&self, job: &Job, _: &ReportData, signals: &mut Signals) -> Result<Outcome> {
        let started = Instant::now();
        let words = site_words(job)?;
        let wrapper = system_program(Path::new(&words[0]))?;
        let script = job
            .script
            .as_deref()
            .map(|text| seal("slurm_script", text))
            .transpose()
            .context("cannot hold the script")?;
        let program = script.as_ref().map_or_else(
            || job.program.clone(),
            |file| format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()).into(),
        );
        let child = process::prepare(job, &wrapper)
            .args(&words[1..])
            .args(job_words(job, &program))
            .envs(sizes(job).into_iter().map(|size| (size.variable, size.value)))
            .spawn()
            .with_context(|| format!("cannot run {}", wrapper.display()))?;
        Ok(Outcome {
            status: process::supervise(child, signals)?,
            elapsed: started.elapsed(),
            settings: BTreeMap::from([("command".into(), words.into())]),
            evidence: None,
            lost_output: None,
        })
    }
}

/// Finds a program that the site file names, by its absolute path or in the system's directories.
pub fn system_program(name: &Path) -> Result<PathBuf> {
    let mut candidates = SYSTEM_PATH.iter().map(|folder| Path::new(folder).join(name));
    candidates.find(|path| is_executable(path)).with_context(|| {
        format!(
            "{} is not installed on this node; install it, or give its full path in teesched.toml",
            name.display()
        )
    })
}

struct Size {
    placeholder: &'static str,
    variable: &'static str,
    value: String,
}

fn sizes(job: &Job) -> Vec<Size> {
    let size = |placeholder, variable, n: u64| Size { placeholder, variable, value: n.to_string() };
    job.enclave.as_ref().map_or_else(Vec::new, |enclave| {
        vec![
            size("{enclave_mib}", "TEESCHED_ENCLAVE_MIB", enclave.size_mib),
            size("{enclave_threads}", "TEESCHED_ENCLAVE_THREADS", enclave.threads.into()),
            size("{edmm}", "TEESCHED_EDMM", enclave.edmm.into()),
        ]
    })
}

/// The site's command with its placeholders filled in.
fn site_words(job: &Job) -> Result<Vec<String>> {
    let mut words = job.platform.command.clone();
    if words.is_empty() {
        bail!("its `command` is empty; name the program that wraps a job in teesched.toml");
    }
    let sizes = sizes(job);
    for word in &mut words {
        for size in &sizes {
            *word = word.replace(size.placeholder, &size.value);
        }
        if word.contains("{enclave_") || word.contains("{edmm}") {
            bail!(
                "cannot fill in {word:?}; SGX platforms have {{enclave_mib}}, \
                 {{enclave_threads}} and {{edmm}}, and others have no placeholders"
            );
        }
    }
    Ok(words)
}

fn job_words(job: &Job, program: &Path) -> Vec<OsString> {
    // `env` and its like take any word with = in it for a variable, and would run the next one.
    let looks_assigned = program.as_os_str().as_bytes().contains(&b'=');
    let shield: &[&str] = if looks_assigned { &["/usr/bin/nice", "-n0"] } else { &[] };
    let shield = shield.iter().map(OsString::from);
    shield.chain([program.into()]).chain(job.argv[1..].iter().cloned()).collect()
}

/// The bytes in a file that cannot change, and that goes when the launcher does.
pub fn seal(name: &str, bytes: &[u8]) -> std::io::Result<File> {
    let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
    let mut file = File::from(memfd_create(name, flags)?);
    file.write_all(bytes)?;
    let seals = SealFlag::F_SEAL_WRITE | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SHRINK;
    fcntl(&file, FcntlArg::F_ADD_SEALS(seals))?;
    // Some kernels refuse to execute a file that is open for writing.
    File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))
}
