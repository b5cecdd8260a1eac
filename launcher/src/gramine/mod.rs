//! The `gramine` back end: each process of the job runs in an SGX enclave of its own.
//!
//! An emulated platform uses gramine-direct, which is the same library OS without the enclave.

mod advice;
mod entry;
mod install;
mod manifest;
mod stage;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufReader};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use nix::errno::Errno;
use nix::sys::stat::fstat;
use serde_json::Value;
use teesched_common::decision::Enclave;
use teesched_common::process::warn;
use teesched_common::receipt::Evidence;
use teesched_common::site::Platform;
use teesched_predictor::sizing;

pub use self::entry::Entry;
use self::install::Installation;
pub use self::install::usual_version;
use self::manifest::Manifest;
use self::stage::Stage;
use crate::backend::{Backend, Outcome};
use crate::job::Job;
use crate::process;
use crate::signals::{Event, SignalWatcher};

const SYSTEM_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
const LOG: &str = "log";
/// Where SIGSTRUCT holds MRENCLAVE (Intel SDM, volume 3D).
const ENCLAVE_HASH: std::ops::Range<usize> = 960..992;
/// Gramine lets only SIGTERM in. These warn a job, so they must not kill its enclaves instead.
const UNDELIVERABLE: [i32; 2] = [libc::SIGUSR1, libc::SIGUSR2];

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
        if let Some(script) = &job.script {
            stage.write(stage::SCRIPT, script, 0o500)?;
        }
        let mut settings = settings(&gramine, enclave);
        if !job.platform.emulated {
            settings.insert("measurement".into(), sign(&gramine, &stage)?.into());
        }

        let errors = stage.error_stream()?;
        let (status, lost_output) =
            supervise(start(job, &gramine, &stage)?, signals, errors.master.as_fd())?;

        let quote = fs::read(stage.path(stage::OUT).join(entry::QUOTE)).ok();
        let never_ran = quote.is_none() && !was_stopped(status);
        let log = BufReader::new(File::open(stage.path(LOG))?);
        let mut notes = advice::from_log(log, enclave, never_ran);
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
        Ok(Outcome { status, elapsed, settings, evidence, lost_output, ..Outcome::default() })
    }
}

fn plan<'a>(job: &'a Job, gramine: &'a Installation) -> Result<Manifest<'a>> {
    let attests = job.platform.gramine.attestation && !job.platform.emulated;
    let identity = |stream| fstat(stream).ok().map(|file| (file.st_dev, file.st_ino));
    let (stdout, stderr) = (io::stdout(), io::stderr());
    let enclave = job.enclave.as_ref().context("the job has no enclave size; submit it again")?;
    let [gib, limit] = [enclave.size_mib, sizing::largest_mib(&job.platform)].map(|mib| mib >> 10);
    ensure!(gib <= limit, "an enclave of {gib} GiB is over the limit of {limit} GiB; lower --mem");
    Ok(Manifest {
        job,
        enclave,
        gramine,
        report_data: job.report_data.as_ref().filter(|_| attests),
        // Left as one stream, they keep their order.
        reopen_stderr: identity(stdout.as_fd()) != identity(stderr.as_fd()),
    })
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

fn start(job: &Job, gramine: &Installation, stage: &Stage) -> Result<Child> {
    let mut command = process::prepare(job, &gramine.runner);
    // The runner is a bash script outside the enclave, which obeys GDB, PERF and BASH_ENV.
    command.env_clear().env("PATH", SYSTEM_PATH).arg("job").current_dir(stage.root());
    command.stderr(File::options().append(true).create(true).open(stage.path(LOG))?);
    // SAFETY: the closure only makes system calls.
    unsafe {
        command.pre_exec(|| {
            for signal in UNDELIVERABLE {
                libc::signal(signal, libc::SIG_IGN);
            }
            Ok(())
        });
    }
    command.spawn().with_context(|| format!("cannot run {}", gramine.runner.display()))
}

/// Waits for Gramine, passing signals in and the job's error stream out. Also returns why
/// that stream could not be written.
fn supervise(
    mut child: Child,
    signals: &mut SignalWatcher,
    errors: BorrowedFd,
) -> Result<(ExitStatus, Option<Errno>)> {
    let (mut buffer, mut lost) = ([0; 4096], None);
    loop {
        let ended = child.try_wait()?;
        // Enough to empty the terminal, while a flood still cannot hold up a signal.
        for _ in 0..64 {
            let Ok(length @ 1..) = nix::unistd::read(errors, &mut buffer) else { break };
            // A closed error stream must not stall the job.
            let written = process::write_all(io::stderr().as_fd(), &buffer[..length]);
            lost = lost.or(written.err().filter(|error| *error != Errno::EPIPE));
        }
        if let Some(status) = ended {
            return Ok((status, lost));
        }
        if !process::readable([Some(signals.as_fd()), Some(errors)], None)?[0] {
            continue;
        }
        match signals.wait()? {
            Event::ForLeader(signal) | Event::ForAll(signal) if UNDELIVERABLE.contains(&signal) => {
                warn(format!("signal {signal} cannot enter an enclave; use --signal=TERM"));
            }
            Event::ForLeader(signal) => {
                // SAFETY: the child has not been reaped, so the id is still its own.
                unsafe { libc::kill(child.id() as i32, signal) };
            }
            Event::ForAll(_) | Event::Child => {}
        }
    }
}

/// Whether somebody ended the job. Gramine exits with 128 plus a signal that it delivered.
fn was_stopped(status: ExitStatus) -> bool {
    let signal = status.signal().or(status.code().map(|code| code - 128));
    signal.is_some_and(|n| [libc::SIGHUP, libc::SIGINT, libc::SIGTERM].contains(&n))
}
