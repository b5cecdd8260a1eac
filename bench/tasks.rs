//! `tasks BUNDLE`: stands in for the emulated guests of all of a sealed array's tasks, at once.
//! Each calls the broker as a guest does. With `--keep`, it keeps a file with its own number.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Barrier;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use teesched_bundle::broker::{
    EMULATED_MEASUREMENT, Evidence, Nonce, Reply, Request, Start, commit_statement, report_data,
};
use teesched_bundle::bytes::{Bytes, Digest, digest};
use teesched_bundle::data::Part;
use teesched_bundle::keys::{self, Identity, Purpose, SigningKey};
use teesched_bundle::manifest::{Manifest, file};
use teesched_bundle::tasks::{Run, Task, launch_data};
use teesched_bundle::tls::{self, Call};
use teesched_bundle::{archive, results};

fn call(job: &Manifest, request: impl Fn(&Nonce) -> Request) -> Result<Reply> {
    let once = || {
        let call = Call::start(tls::dial(&job.broker.address)?, &[job.broker.key])?;
        let request = request(&call.nonce);
        call.ask(&request)
    };
    let mut first_failure = None;
    for failures in 1.. {
        match once() {
            Err(_)
                if first_failure.get_or_insert_with(Instant::now).elapsed() < tls::KEY_PATIENCE =>
            {
                thread::sleep(tls::pause(failures));
            }
            reply => return Ok(reply?),
        }
    }
    bail!("the broker did not answer")
}

fn run(bundle: &Path, job: &Manifest, id: Digest, task: Task) -> Result<()> {
    let (own, key) = (Identity::generate(), SigningKey::fresh()?);
    let (recipient, run) = (own.to_public().to_string(), Run { task, signer: key.public() });
    let reply = call(job, |nonce| {
        let evidence = Evidence::Emulated {
            debug: false,
            measurement: Bytes(EMULATED_MEASUREMENT),
            launch_data: launch_data(&id, task),
            report_data: report_data(nonce, &id, None, Some(&run), &recipient),
        };
        let recipient = recipient.clone();
        Request::Release { manifest: id, recipient, evidence, job: None, run: Some(run) }
    })?;
    let Reply::Started { start, .. } = reply else { bail!("{reply:?}") };
    let Start::Keys(_) = serde_json::from_str(&keys::unwrap(&start, &own)?)? else {
        bail!("the task has run before");
    };
    if !job.keep {
        return Ok(());
    }
    let (output, folder) = (tempfile::tempdir()?, results::folder(bundle, task));
    fs::write(output.path().join("task"), format!("{}\n", task.unwrap_or(0)))?;
    let items = archive::list(Path::new(""), output.path(), false).collect::<Result<Vec<_>>>()?;
    fs::create_dir_all(&folder)?;
    let part = Part::write(&items, true, &File::create(folder.join(results::KEPT))?)?;
    let reply = call(job, |nonce| {
        let signature = key.sign(Purpose::Commit, &commit_statement(nonce, &id, &run, &part));
        Request::Commit { manifest: id, run, part, signature }
    })?;
    if matches!(reply, Reply::Kept(disk) if disk == part.disk) {
        Ok(())
    } else {
        bail!("{reply:?}")
    }
}

fn main() -> Result<()> {
    teesched_common::process::raise_file_limit();
    let bundle = PathBuf::from(std::env::args_os().nth(1).context("give a bundle")?);
    let text = fs::read(bundle.join(file::MANIFEST))?;
    let (id, job) = (digest(&text), Manifest::parse(&text)?);
    let start = Barrier::new(job.each_task().len());
    let (bundle, job, start) = (&bundle, &job, &start);
    let faults: Vec<_> = thread::scope(|scope| {
        let guest = |task| {
            scope.spawn(move || {
                start.wait();
                run(bundle, job, id, task)
            })
        };
        let guests: Vec<_> = job.each_task().into_iter().map(guest).collect();
        guests
            .into_iter()
            .filter_map(|guest| guest.join().expect("it does not panic").err())
            .collect()
    });
    faults.first().map_or(Ok(()), |first| bail!("{} tasks were lost: {first:#}", faults.len()))
}
