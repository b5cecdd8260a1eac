//! The `command` back end: the job is appended to a command that the site gives.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use teesched_common::site::Platform;

use crate::backend::{Backend, Outcome, shell_words};
use crate::job::Job;
use crate::process;
use crate::programs::system_program;
use crate::signals::SignalWatcher;

pub struct Wrapper;

impl Backend for Wrapper {
    fn missing(&self, platform: &Platform) -> Vec<anyhow::Error> {
        let program = platform.command.iter().take(1);
        program.filter_map(|name| system_program(Path::new(name)).err()).collect()
    }

    fn describe(&self, job: &Job) -> Result<String> {
        let mut words: Vec<OsString> = site_words(job)?.into_iter().map(Into::into).collect();
        words.extend(job_words(job, &job.program));
        Ok(shell_words(&words))
    }

    fn run(&self, job: &Job, signals: &mut SignalWatcher) -> Result<Outcome> {
        let started = Instant::now();
        let words = site_words(job)?;
        let wrapper = system_program(Path::new(&words[0]))?;
        let script = job
            .script
            .as_deref()
            .map(|text| process::read_only_copy("slurm_script", text))
            .transpose()
            .context("cannot hold the script")?;
        let program = script.as_ref().map_or_else(
            || job.program.clone(),
            |file| format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()).into(),
        );
        let child = process::prepare(job, &wrapper)
            .args(&words[1..])
            .args(job_words(job, &program))
            .envs(sizes(job).map(|(name, n)| (format!("TEESCHED_{}", name.to_uppercase()), n)))
            .spawn()
            .with_context(|| format!("cannot run {}", wrapper.display()))?;
        Ok(Outcome {
            status: process::supervise(child, signals)?,
            elapsed: started.elapsed(),
            settings: BTreeMap::from([("command".into(), words.into())]),
            ..Outcome::default()
        })
    }
}

/// Each of the enclave's sizes, by the name of its placeholder.
fn sizes(job: &Job) -> impl Iterator<Item = (&str, String)> {
    let sizes = job.enclave.iter().flat_map(|enclave| {
        let values = [enclave.size_mib, enclave.threads.into(), enclave.edmm.into()];
        ["enclave_mib", "enclave_threads", "edmm"].into_iter().zip(values)
    });
    sizes.map(|(name, value)| (name, value.to_string()))
}

/// The site's command with its placeholders filled in.
fn site_words(job: &Job) -> Result<Vec<String>> {
    let mut words = job.platform.command.clone();
    for word in &mut words {
        for (name, value) in sizes(job) {
            *word = word.replace(&format!("{{{name}}}"), &value);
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
