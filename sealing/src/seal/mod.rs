//! Making a bundle, and depositing its key.

pub mod data_set;
mod guest;
mod inputs;
mod policy;
mod reads;
mod root;
mod script;
mod tools;
mod trial;

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use teesched_bundle::broker::{Deposit, Subject};
use teesched_bundle::bytes::{Digest, digest};
use teesched_bundle::disk::BLOCK_BYTES;
use teesched_bundle::job::Job;
use teesched_bundle::keys::{self, Identity, Purpose};
use teesched_bundle::manifest::{FORMAT, MAX_BYTES, MAX_SCRATCH_MIB, Manifest, file, tags_mib};
use teesched_bundle::tasks::Tasks;
use teesched_bundle::{data, envelope};
use teesched_common::process::umask;
use teesched_common::sealed::{self, Header};
use teesched_common::units;

use crate::keyring::Keyring;
use crate::staging::Staging;
use crate::{client, places, premises};
use reads::Reads;
use root::{Source, Start};
use script::Script;

const EXAMPLES: &str = "examples:
  teesched seal job.sh --root tools.sif --input cohort/ --broker URL -o bundle
  teesched seal job.sh --root oci:v2 --input a.bam b.bam --scratch 200G -o bundle -- chr7
  teesched seal align.sh --root tools.sif --data cohort --keep --broker URL -o align
  teesched seal align.sh --root tools.sif --data test/cohort --try -o result";

/// Encrypt a script and its inputs into a bundle, and deposit its key with a broker. Run it on your
/// own machine. The root and the script's #SBATCH lines are not secret. Copy the bundle to the
/// cluster, and submit its job.sbatch there.
#[derive(Clone, clap::Args)]
#[group(skip)]
#[command(after_help = EXAMPLES)]
pub struct Options {
    /// It finds its inputs in /input, by their base names, and writes to /output
    script: PathBuf,
    /// The script's arguments
    #[arg(last = true)]
    arguments: Vec<OsString>,
    /// A directory, a SIF, an OCI layout, an archive from `docker save` or what `data seal --root`
    /// wrote; PATH:TAG picks an image
    #[arg(long)]
    root: PathBuf,
    /// A file or a directory
    #[arg(long, value_name = "PATH", num_args = 1..)]
    input: Vec<PathBuf>,
    /// A data set, or the bundle of a job with --keep. The script reads it in /data, by its base name
    #[arg(long, value_name = "SET", num_args = 1..)]
    data: Vec<PathBuf>,
    /// Leave /output on the cluster as a data set, for later jobs, and do not return it
    #[arg(long, conflicts_with = "hide_status")]
    keep: bool,
    /// Run the job now, in an emulated guest on this machine, and write its result to -o. Give test
    /// data to --data, as plain directories
    #[arg(long = "try")]
    is_trial: bool,
    /// With --try, only these of an array's tasks
    #[arg(long, value_name = "LIST", value_parser = Tasks::parse, requires = "is_trial")]
    tasks: Option<Tasks>,
    /// As `broker serve` prints it [default: $TEESCHED_BROKER]
    #[arg(long, value_name = "URL")]
    broker: Option<String>,
    /// A new directory
    #[arg(short, long, value_name = "BUNDLE")]
    output: PathBuf,
    /// A secret variable for the script
    #[arg(long, value_name = "NAME=VALUE")]
    env: Vec<String>,
    /// Keep the job's files on an encrypted disk of this size, and not in its memory
    #[arg(long, value_name = "SIZE", value_parser = scratch_mib)]
    scratch: Option<u32>,
    /// End as COMPLETED whatever the script did, so that the cluster does not learn of a failure
    #[arg(long)]
    hide_status: bool,
    /// How often to requeue the job if the broker cannot be reached
    #[arg(long, value_name = "N", default_value_t = 2)]
    requeues: u32,
    #[command(flatten)]
    premises: premises::Options,
    #[command(flatten, next_help_heading = policy::HEADING)]
    policy: policy::Options,
    #[command(flatten, next_help_heading = policy::HEADING)]
    guest: guest::Options,
}

fn scratch_mib(text: &str) -> Result<u32> {
    let mib = u32::try_from(units::mib(text)?).ok();
    mib.filter(|mib| (64..=MAX_SCRATCH_MIB).contains(mib)).context("give a size from 64M to 16T")
}

/// Returns the exit code, which under `--try` is the job's.
pub fn run(options: &Options) -> Result<u8> {
    if options.is_trial {
        return trial::run(options);
    }
    let url = client::url(options.broker.as_deref())?;
    let script = Script::read(&options.script, &options.env)?;
    let keyring = Keyring::open_or_create(&options.premises)?;
    let (id, needs_approval) = make(options, &script, &keyring, &url)?;
    let first = if needs_approval {
        "once the data's owner has run `teesched broker approve`, "
    } else {
        ""
    };
    println!(
        "sealed job {id:.16}{}; {first}on the cluster, run: sbatch {}",
        options.policy.remark(),
        options.output.join(sealed::BATCH_SCRIPT).display()
    );
    Ok(0)
}

/// Returns the job's id, and whether it reads another person's data.
fn make(
    options: &Options,
    script: &Script,
    keyring: &Keyring,
    url: &str,
) -> Result<(Digest, bool)> {
    let (output, cpus, mode) = (&options.output, script.cpus(), 0o777 & !umask());
    let (name, reads) = (places::name(output)?, Reads::of(&options.data, output)?);
    let items = inputs::list(&options.script, &options.input, keyring)?;
    let input_mib = inputs::stored_mib(&items);
    let source = Source::find(&options.root)?;
    options.check(&source, keyring, input_mib)?;
    let is_shared = matches!(source, Source::Shared(..));
    let shared_root = is_shared.then(|| places::way(output, &options.root)).transpose()?;
    let image = options.guest.image(options.scratch.is_some(), !options.data.is_empty())?;
    let (broker, limits) =
        client::introduce(url, keyring, |most| options.policy.asked_by_job(most))?;

    let staging = Staging::new(output)?;
    let path = |name| staging.path().join(name);
    let guest = options.guest.install(&image, staging.path(), cpus, &options.policy)?;
    let (root, start) =
        source.build(&items, &script.of_user, &script.commands, &path(file::ROOT))?;
    let (job, key) = (options.job(script, start), Identity::generate());
    let out = File::create(path(file::PAYLOAD))?;
    let payload = envelope::seal(out, &key.to_public(), &job, items.into_iter().map(Ok))
        .context("cannot encrypt the inputs")?;

    let (own, recipient) = (keyring.signing.public(), keyring.results.to_public().to_string());
    let has_others = reads.depositors.iter().any(|other| *other != own);
    let manifest = Manifest {
        format: FORMAT,
        broker,
        allow_emulated: options.policy.allow_emulated,
        cpus,
        scratch_mib: options.scratch,
        hide_status: options.hide_status,
        signal: script.fixed.signal,
        kernel: guest.kernel,
        initramfs: guest.initramfs,
        kernel_options: Some(guest.kernel_options),
        firmware: guest.firmware,
        root,
        shared_root,
        payload,
        result_recipient: recipient,
        result_signer: None,
        depositor: Some(own),
        tasks: script.tasks.clone(),
        data: reads.inputs,
        origins: reads.origins,
        keep: options.keep,
    };
    let text = serde_json::to_string_pretty(&manifest)?;
    ensure!(
        text.len() as u64 <= MAX_BYTES,
        "the job's lists of tasks take over {} KiB; write --array in ranges, such as 1-500",
        MAX_BYTES >> 10
    );
    let id = digest(text.as_bytes());
    Manifest::parse(text.as_bytes())?;
    let policy = options.policy.of(id, guest.measurements, &limits);
    let header = Header {
        format: sealed::FORMAT,
        manifest: id.0,
        root_mib: (u64::from(manifest.root.blocks) * BLOCK_BYTES).div_ceil(1 << 20) as u32,
        input_mib: input_mib.try_into()?,
        on_disk: options.scratch.is_some(),
        tags_mib: options.scratch.map_or(0, tags_mib),
        disks: data::disks(&manifest.data) as u32,
        requeues: options.requeues,
        expires: Some(policy.expires),
        fixed: Some(script.fixed.clone()),
    };
    fs::write(path(file::MANIFEST), &text)?;
    let signature = keyring.signing.sign(Purpose::Manifest, text.as_bytes());
    fs::write(path(file::MANIFEST_SIGNATURE), signature.to_string())?;
    fs::write(path(sealed::BATCH_SCRIPT), script.batch_script(&header)?)?;

    let subject = Some(Subject::Job { name, manifest: text });
    let deposit = Deposit { key: keys::secret_text(&key), policy, subject };
    client::deposit(&manifest.broker, keyring, &deposit)?;
    staging.finish(mode)?;
    keyring.remember_bundle(output, &id)?;
    if !options.policy.allow_emulated {
        keyring.remember_real_job()?;
    }
    Ok((id, has_others || manifest.is_guarded()))
}

impl Options {
    fn check(&self, source: &Source, keyring: &Keyring, input_mib: u64) -> Result<()> {
        let has_no_name = |entry: &&String| entry.find('=').is_none_or(|at| at == 0);
        if let Some(entry) = self.env.iter().find(has_no_name) {
            bail!("--env {entry:?} is not NAME=VALUE; give both");
        }
        if let Some(mib) = self.scratch.filter(|mib| u64::from(*mib) <= input_mib) {
            bail!("--scratch is {mib} MiB, and the inputs alone take {input_mib}; give more");
        }
        let own = [&*self.script, &keyring.folder, teesched_common::files::folder_of(&self.output)];
        source.check_apart(own.into_iter().chain(self.input.iter().map(PathBuf::as_path)))
    }

    fn job(&self, script: &Script, start: Start) -> Job {
        let environment = script.of_slurm.iter().chain(&start.environment).chain(&script.of_user);
        Job {
            name: self.script.file_name().unwrap_or_default().to_string_lossy().into(),
            prefix: start.prefix,
            arguments: self.arguments.clone(),
            environment: environment.map(Into::into).collect(),
            stand_ins: start.lacking,
        }
    }
}
