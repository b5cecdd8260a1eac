//! The `gramine` back end: each process of the job runs in an SGX enclave of its own.
//!
//! An emulated platform uses gramine-direct, which is the same library OS without the enclave.

mod advice;
mod entry;
mod install;
mod manifest;
mod stage;
mod supervise;
mod trusted;
mod twin;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use os_pipe::{PipeReader, PipeWriter};
use serde_json::Value;
use teesched_common::decision::Enclave;
use teesched_common::process::warn;
use teesched_common::receipt::Evidence;
use teesched_common::site::Platform;
use teesched_common::sizing;

pub use self::entry::Entry;
use self::install::Installation;
pub use self::install::usual_version;
use self::manifest::Manifest;
use self::stage::Stage;
use self::supervise::Supervisor;
use self::trusted::Trusted;
pub use self::twin::{TWIN, Twin};
use crate::backend::{Backend, Outcome};
use crate::job::Job;
use crate::process;
use crate::signals::SignalWatcher;

const SYSTEM_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
/// Where SIGSTRUCT holds MRENCLAVE (Intel SDM, volume 3D).
const ENCLAVE_HASH: std::ops::Range<usize> = 960..992;

pub struct Gramine;

impl Backend for Gramine {
    fn missing(&self, platform: &Platform) -> Vec<anyhow::Error> {
        Installation::find(platform, None).err().into_iter().collect()
    }

    fn describe(&self, job: &Job) -> Result<String> {
        let gramine =
            Installation::find(&job.platform, Some(job)).unwrap_or_else(|_| Installation::usual());
        plan(job, &gramine)?.render()
    }

    fn run(&self, job: &Job, signals: &mut SignalWatcher) -> Result<Outcome> {
        let started = Instant::now();
        let gramine = Installation::find(&job.platform, Some(job))?;
        let manifest = plan(job, &gramine)?;
        let enclave = manifest.enclave;
        let stage = Stage::new()?;
        stage.write("job.manifest", manifest.render()?.as_bytes(), 0o400)?;
        stage.write(stage::SHIM, teesched_enclave::SHIM, 0o500)?;
        if let Some(script) = &job.script {
            stage.write(teesched_enclave::SCRIPT, script, 0o500)?;
        }
        let mut settings = settings(&gramine, enclave);
        if !job.platform.emulated {
            settings.insert("measurement".into(), sign(&gramine, &stage)?.into());
        }

        let (supervisor, log) = Supervisor::new()?;
        let invitation = twin::start(job, &stage, &manifest.trusted, &log)?;
        let runner = start(job, &gramine, &stage, invitation, log)?;
        let (status, log) = supervisor.wait(&runner, signals)?;

        let quote = fs::read(stage.path(stage::OUT).join(entry::QUOTE)).ok();
        let never_ran = quote.is_none() && !was_stopped(status);
        let mut notes = advice::from_log(&log, enclave, never_ran);
        if never_ran {
            notes.insert(0, format!("Gramine ended before the job started ({status})"));
            bail!("{}", notes.join("\nteesched: "));
        }
        // A full enclave only makes mmap fail, and Gramine logs nothing.
        let can_fill = !job.platform.emulated && !enclave.edmm;
        if can_fill && !status.success() && !was_stopped(status) && notes.is_empty() {
            notes.push(format!("if the job ran out of memory, {}", advice::too_small(enclave)));
        }
        for note in notes {
            warn(&note);
        }
        let evidence = quote.filter(|quote| !quote.is_empty());
        let evidence = evidence.map(|report| Evidence { report, certificates: Vec::new() });
        let elapsed = started.elapsed();
        Ok(Outcome { status, elapsed, settings, evidence, ..Outcome::default() })
    }
}

fn plan<'a>(job: &'a Job, gramine: &'a Installation) -> Result<Manifest<'a>> {
    let attests = job.platform.gramine.attestation && !job.platform.emulated;
    let enclave = job.enclave.as_ref().context("the job has no enclave size; submit it again")?;
    let [gib, limit] = [enclave.size_mib, sizing::largest_mib(&job.platform)].map(|mib| mib >> 10);
    ensure!(gib <= limit, "an enclave of {gib} GiB is over the limit of {limit} GiB; lower --mem");
    let report_data = job.report_data.as_ref().filter(|_| attests);
    Ok(Manifest { job, enclave, gramine, report_data, trusted: Trusted::of(&job.platform)? })
}

fn settings(gramine: &Installation, enclave: &Enclave) -> BTreeMap<String, Value> {
    BTreeMap::from([
        ("runner".into(), gramine.runner.to_string_lossy().into()),
        ("enclave_mib".into(), enclave.size_mib.into()),
        ("threads".into(), enclave.threads.into()),
        ("edmm".into(), enclave.edmm.into()),
        ("debug".into(), false.into()),
    ])
}

/// Signs the enclave and returns its measurement. The key is made for this launch and deleted at
/// once: one that every user could read would identify nobody.
fn sign(gramine: &Installation, stage: &Stage) -> Result<String> {
    let tool = |name: &str, arguments: &[&str]| {
        let program = gramine.runner.with_file_name(name);
        let output = Command::new(&program)
            .args(arguments)
            .env_clear()
            .envs([("PATH", SYSTEM_PATH.as_ref()), ("HOME", stage.root().as_os_str())])
            .current_dir(stage.root())
            .stdin(Stdio::null())
            .output()
            .with_context(|| format!("cannot run {}; install all of Gramine", program.display()))?;
        let said = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{name} failed ({}): {}", output.status, said.trim());
        Ok(())
    };
    tool("gramine-sgx-gen-private-key", &["key.pem"])?;
    let arguments = ["--manifest", "job.manifest", "--output", "job.manifest.sgx"];
    tool("gramine-sgx-sign", &[&arguments[..], &["--key", "key.pem"]].concat())?;
    fs::remove_file(stage.path("key.pem"))?;
    let sigstruct = fs::read(stage.path("job.sig")).unwrap_or_default();
    Ok(hex::encode(sigstruct.get(ENCLAVE_HASH).context("gramine-sgx-sign left no signature")?))
}

fn start(
    job: &Job,
    gramine: &Installation,
    stage: &Stage,
    invitation: PipeReader,
    log: PipeWriter,
) -> Result<Child> {
    let mut command = process::prepare(job, &gramine.runner);
    // The runner is a bash script outside the enclave, which obeys GDB, PERF and BASH_ENV.
    command.env_clear().env("PATH", SYSTEM_PATH).arg("job").current_dir(stage.root());
    command.stdin(invitation).stderr(log);
    // SAFETY: the closure only makes system calls.
    unsafe {
        command.pre_exec(|| {
            // Slurm sends these to every process. The supervisor must be the one to end the job.
            for signal in [libc::SIGUSR1, libc::SIGUSR2] {
                libc::signal(signal, libc::SIG_IGN);
            }
            Ok(())
        });
    }
    command.spawn().with_context(|| format!("cannot run {}", gramine.runner.display()))
}

/// Whether somebody ended the job. Gramine exits with 128 plus a signal that it delivered.
fn was_stopped(status: ExitStatus) -> bool {
    let signal = status.signal().or(status.code().map(|code| code - 128));
    signal.is_some_and(|n| [libc::SIGHUP, libc::SIGINT, libc::SIGTERM].contains(&n))
}
