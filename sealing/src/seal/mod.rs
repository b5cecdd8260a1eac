//! Making a bundle, and depositing its key.

mod guest;
mod inputs;
mod policy;
mod root;
mod script;

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use teesched_bundle::broker::Deposit;
use teesched_bundle::bytes::digest;
use teesched_bundle::envelope;
use teesched_bundle::job::Job;
use teesched_bundle::keys::{self, Identity, Purpose, SigningKey};
use teesched_bundle::manifest::{BLOCK_BYTES, FORMAT, MAX_SCRATCH_MIB, Manifest, file, tags_mib};
use teesched_common::process::umask;
use teesched_common::sealed::{self, Header};
use teesched_common::units;

use crate::keyring::Keyring;
use crate::staging::Staging;
use crate::{EMULATED, client, premises};
use root::{Source, Start};
use script::Script;

const POLICY: &str = "Who gets the key";
const EXAMPLES: &str = "examples:
  teesched seal job.sh --root tools.sif --input cohort/ --broker URL -o bundle
  teesched seal job.sh --root oci:v2 --input a.bam b.bam --scratch 200G -o bundle -- chr7";

/// Encrypt a script and its inputs into a bundle, and deposit its key with a broker. Run it on your
/// own machine. The root and the script's #SBATCH lines are not secret. Copy the bundle to the
/// cluster, and submit its job.sbatch there.
#[derive(clap::Args)]
#[group(skip)]
#[command(after_help = EXAMPLES)]
pub struct Options {
    /// It finds its inputs in /input, by their base names, and writes to /output
    script: PathBuf,
    /// The script's arguments
    #[arg(last = true)]
    arguments: Vec<OsString>,
    /// A directory, a SIF, an OCI layout or an archive from `docker save`; PATH:TAG picks an image
    #[arg(long)]
    root: PathBuf,
    /// A file or a directory
    #[arg(long, value_name = "PATH", num_args = 1..)]
    input: Vec<PathBuf>,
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
    #[command(flatten, next_help_heading = POLICY)]
    policy: policy::Options,
    #[command(flatten, next_help_heading = POLICY)]
    guest: guest::Options,
}

fn scratch_mib(text: &str) -> Result<u32> {
    let mib = u32::try_from(units::mib(text)?).ok();
    mib.filter(|mib| (64..=MAX_SCRATCH_MIB).contains(mib)).context("give a size from 64M to 16T")
}

pub fn run(options: &Options) -> Result<()> {
    let url = options.broker_url()?;
    let mode = 0o777 & !umask();
    let script = Script::read(&options.script, &options.env)?;
    let cpus = script.cpus();
    let keyring = Keyring::open_or_create(&options.premises)?;
    let items = inputs::list(&options.script, &options.input, &keyring.file().metadata()?)?;
    let input_mib = inputs::stored_mib(&items);
    let source = Source::find(&options.root)?;
    options.check(&source, &keyring, input_mib)?;
    let image = options.guest.image(options.scratch.is_some())?;
    let (broker, limits) = client::introduce(&url, &keyring, |most| options.policy.asked(most))?;

    let staging = Staging::new(&options.output)?;
    let path = |name| staging.path().join(name);
    let guest =
        options.guest.install(&image, staging.path(), cpus, options.policy.allow_emulated)?;
    let (root, start) =
        source.build(&items, &script.of_user, &script.commands, &path(file::ROOT))?;
    let (job, key) = (options.job(&script, start)?, Identity::generate());
    let out = File::create(path(file::PAYLOAD))?;
    let payload = envelope::seal(out, &key.to_public(), &job, items.into_iter().map(Ok))
        .context("cannot encrypt the inputs")?;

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
        payload,
        result_recipient: keyring.results.to_public().to_string(),
        result_signer: SigningKey::from_pkcs8(&job.result_key)?.public(),
    };
    let text = serde_json::to_vec_pretty(&manifest)?;
    let digest = digest(&text);
    let policy = options.policy.of(digest, guest.measurements, &limits);
    let header = Header {
        format: sealed::FORMAT,
        manifest: digest.0,
        root_mib: (u64::from(manifest.root.blocks) * BLOCK_BYTES).div_ceil(1 << 20) as u32,
        input_mib: input_mib.try_into()?,
        on_disk: options.scratch.is_some(),
        tags_mib: options.scratch.map_or(0, tags_mib),
        requeues: options.requeues,
        expires: Some(policy.expires),
        fixed: Some(script.fixed.clone()),
    };
    fs::write(path(file::MANIFEST), &text)?;
    let signature = keyring.signing.sign(Purpose::Manifest, &text);
    fs::write(path(file::MANIFEST_SIGNATURE), signature.to_string())?;
    fs::write(path(sealed::BATCH_SCRIPT), script.batch_script(&header)?)?;

    let deposit = Deposit { key: keys::secret_text(&key), policy };
    client::deposit(&manifest.broker, &keyring, &deposit)?;
    staging.finish(mode)?;
    keyring.remember_bundle(&options.output, &digest)?;
    if !options.policy.allow_emulated {
        keyring.remember_real_job()?;
    }
    let trial = if options.policy.allow_emulated {
        format!(" as a trial ({EMULATED})")
    } else {
        String::new()
    };
    let batch_script = options.output.join(sealed::BATCH_SCRIPT);
    println!(
        "sealed job {digest:.16}{trial}; on the cluster, run: sbatch {}",
        batch_script.display()
    );
    Ok(())
}

impl Options {
    fn broker_url(&self) -> Result<String> {
        let given = [self.broker.clone(), std::env::var("TEESCHED_BROKER").ok()];
        let url = given.into_iter().flatten().find(|url| !url.is_empty());
        url.context("there is no broker; give --broker URL, or set TEESCHED_BROKER")
    }

    fn check(&self, source: &Source, keyring: &Keyring, input_mib: u64) -> Result<()> {
        let has_no_name = |entry: &&String| entry.find('=').is_none_or(|at| at == 0);
        if let Some(entry) = self.env.iter().find(has_no_name) {
            bail!("--env {entry:?} is not NAME=VALUE; give both");
        }
        if let Some(mib) = self.scratch.filter(|mib| u64::from(*mib) <= input_mib) {
            bail!("--scratch is {mib} MiB, and the inputs alone take {input_mib}; give more");
        }
        let Source::Directory(tree) = source else { return Ok(()) };
        let output = teesched_common::files::folder_of(&self.output);
        let own = [&*self.script, &keyring.folder, output];
        for path in own.into_iter().chain(self.input.iter().map(PathBuf::as_path)) {
            ensure!(
                !path.canonicalize().is_ok_and(|path| path.starts_with(tree)),
                "{} is inside the root, which is not encrypted; move it out of {}",
                path.display(),
                tree.display()
            );
        }
        Ok(())
    }

    fn job(&self, script: &Script, start: Start) -> Result<Job> {
        let environment = script.of_slurm.iter().chain(&start.environment).chain(&script.of_user);
        Ok(Job {
            name: self.script.file_name().unwrap_or_default().to_string_lossy().into(),
            prefix: start.prefix,
            arguments: self.arguments.clone(),
            environment: environment.map(Into::into).collect(),
            stand_ins: start.lacking,
            result_key: SigningKey::generate()?,
        })
    }
}
