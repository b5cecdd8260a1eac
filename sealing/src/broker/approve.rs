//! `broker approve`: the owner reads a job, and agrees to it. Its bundle may be hostile.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::json;
use teesched_bundle::archive::Fault;
use teesched_bundle::broker::{Guest, Subject};
use teesched_bundle::bytes::digest;
use teesched_bundle::job::Job;
use teesched_bundle::manifest::{MAX_BYTES, Manifest, file};
use teesched_bundle::{envelope, keys};
use teesched_common::files;
use terminal_size::terminal_size_of;

use super::records::{Approval, Record};
use super::review::{Review, shown};
use super::store::Store;
use super::study::Study;
use crate::measure::{self, Boot};
use crate::staging::Staging;
use crate::{now, places};

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The broker's directory
    dir: PathBuf,
    /// As the analyst's `seal` wrote it
    bundle: PathBuf,
    /// Do not ask
    #[arg(long)]
    yes: bool,
    /// Before asking, write the script and the analyst's input files into this new directory
    #[arg(long, value_name = "DIR")]
    unpack: Option<PathBuf>,
    #[command(flatten, next_help_heading = "The guest that you trust")]
    guest: measure::Options,
}

pub fn run(options: &Options) -> Result<()> {
    // An error may quote the analyst's text too.
    approve(options).map_err(|error| anyhow!(shown(format!("{error:#}").as_bytes())))
}

fn approve(options: &Options) -> Result<()> {
    let (store, bundle) = (&Store::open(&options.dir)?, &options.bundle);
    let study = Study { store, rules: &store.rules()? };
    let name = places::name(bundle)?;
    let id = digest(&files::read_bytes(&bundle.join(file::MANIFEST), MAX_BYTES)?);
    let find = || {
        let record = store.record(&id)?.filter(|record| !record.is_set()).with_context(|| {
            let bundle = bundle.display();
            format!("{bundle} was changed, or was sealed for another broker; ask for it again")
        })?;
        ensure!(
            record.approval.is_some() || store.started_tasks(&id).is_empty(),
            "the job needed no approval and has already run, in a guest of its user's choice; ask for a new bundle"
        );
        study.standing(&record).map(|upstream| (record, upstream))
    };
    let (record, upstream) = find()?;
    let manifest = record.manifest()?;
    let manifest = manifest.context("the job is of an earlier release, and needs no approval")?;
    if let Some(why) = study.lapse_of_all(&record, &upstream)? {
        bail!(why);
    }
    let measurements = measurements(options, &manifest, &record, &upstream)?;
    let root = check_root(bundle, &manifest)?;
    let staging = options
        .unpack
        .as_deref()
        .map_or_else(Staging::scratch, |to| Staging::for_option(to, "--unpack"))?;
    let job = open(bundle, &manifest, &record, staging.path())?;
    let (files, record) = (staging.path(), &record);
    let review =
        Review { study, record, manifest: &manifest, upstream: &upstream, job: &job, files, root };
    let mut out = io::stdout();
    out.write_all(
        review.text(terminal_size_of(&out).map(|(width, _)| width.0.into()))?.as_bytes(),
    )?;
    if options.unpack.is_some() {
        staging.finish(0o700)?;
    }
    if !options.yes {
        write!(out, "\nApprove this job? [y/N] ").and_then(|()| out.flush())?;
        let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
        let agrees = ["y", "yes"].contains(&&*answer.trim().to_lowercase());
        ensure!(agrees, "the job was not approved; answer yes, or give --yes");
    }

    let _records = store.hold_records()?;
    let mut record = find()?.0;
    let depositor = record.depositor;
    store.log(json!({"event": "approved", "manifest": id, "job": name, "depositor": depositor}))?;
    record.approval = Some(Approval { time: now(), name, measurements });
    store.save(&record)?;
    Ok(writeln!(out, "approved {}", shown(record.title().as_bytes()))?)
}

/// The analyst chose the guest, and one of their own making could give the data away. So it must be
/// one that the owner trusts, and the owner computes its measurements.
fn measurements(
    options: &Options,
    manifest: &Manifest,
    job: &Record,
    upstream: &[Record],
) -> Result<Option<Vec<String>>> {
    // What the analyst asks for a set of their own counts for nothing.
    let others = || upstream.iter().filter(|source| source.depositor != job.depositor);
    let sets: Vec<_> = others().filter(|source| source.is_set()).collect();
    let unnamed = sets.iter().filter(|set| set.policy.measurements.is_empty());
    let guest = |set: &&Record| match &set.subject {
        Some(Subject::Data { guest, .. }) => guest.clone(),
        _ => Guest::default(),
    };
    let mut wishes: Vec<Guest> = unnamed.map(guest).collect();
    let has_spoken = |other: &Record| sets.iter().any(|set| set.depositor == other.depositor);
    wishes.extend((sets.is_empty() || !others().all(has_spoken)).then(Guest::default));
    if wishes.is_empty() {
        return Ok(None);
    }
    let mut boot = Boot::of_bundle(&options.bundle, manifest)?;
    let (identity, mut allowed) = (boot.identity(), None::<Vec<String>>);
    for Guest { image, vcpu_types } in wishes {
        let trusted = image.map_or_else(|| options.guest.identity(), Ok)?;
        let remedy = match image {
            Some(_) => "the image that its data set was sealed with",
            None => "your release of teesched, or give --image if you trust theirs",
        };
        ensure!(
            identity == trusted,
            "the job was sealed with another guest than yours, which could give the data away; ask \
             the analyst to seal it with {remedy}"
        );
        let types = if vcpu_types.is_empty() { options.guest.vcpu_types() } else { vcpu_types };
        let mut own = boot.measurements(manifest.cpus, &types)?;
        own.retain(|one| allowed.as_ref().is_none_or(|others| others.contains(one)));
        ensure!(
            !own.is_empty() || manifest.allow_emulated,
            "the job does not boot teesched's own firmware; ask the analyst to seal it with that, \
             or seal the data with --measurement"
        );
        allowed = Some(own);
    }
    Ok(allowed)
}

/// Returns its file, which the owner may want to look into.
fn check_root(bundle: &Path, manifest: &Manifest) -> Result<PathBuf> {
    let path = manifest.root_path(bundle);
    ensure!(
        path.is_file() && File::open(&path).is_ok_and(|file| manifest.root.is_whole_in(&file)),
        "the job's root, {}, is missing or was changed; ask for it again",
        path.display()
    );
    Ok(path)
}

/// Unpacks the payload as the guest will.
fn open(bundle: &Path, manifest: &Manifest, record: &Record, folder: &Path) -> Result<Job> {
    let key =
        record.key.as_deref().context("the job's key has been erased; ask for a new bundle")?;
    let path = bundle.join(file::PAYLOAD);
    let changed = || format!("{} is missing or was changed; ask for it again", path.display());
    ensure!(path.is_file(), changed());
    let (payload, key) = (File::open(&path).with_context(changed)?, keys::identity(key)?);
    let job: Job = match envelope::open(payload, &manifest.payload, &key, folder) {
        Err(Fault::Altered) => bail!(changed()),
        Err(fault) => bail!("{fault}; make room, or set TMPDIR"),
        Ok(job) => job,
    };
    ensure!(
        job.is_all_of(folder),
        "the job holds more than a script and inputs, so teesched did not seal it; do not run it"
    );
    Ok(job)
}
