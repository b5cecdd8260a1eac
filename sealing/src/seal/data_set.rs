//! `data seal`: making a data set, and depositing its key.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use teesched_bundle::archive::Item;
use teesched_bundle::broker::{Deposit, Subject};
use teesched_bundle::bytes::{Digest, digest};
use teesched_bundle::data::{Description, FORMAT, Kind, Part, Secret, file};
use teesched_bundle::disk::Disk;
use teesched_bundle::manifest::MAX_BYTES;
use teesched_common::process::umask;

use super::root::Source;
use super::{inputs, policy};
use crate::keyring::{Keyring, OwnSet};
use crate::staging::Staging;
use crate::{client, measure, places, premises};

pub const EXAMPLES: &str = "examples:
  teesched data seal cohort/ --broker URL -o study/cohort
  teesched data seal genome/ --public -o study/ref
  teesched data seal --root tools.sif -o study/tools";
const OF_SECRETS: [&str; 8] = [
    "broker",
    "expires",
    "releases",
    "min_tcb",
    "allow_emulated",
    "measurement",
    "image",
    "vcpu_type",
];

/// Encrypt a directory into a data set, and deposit its key with a broker. Run it on your own
/// machine, and copy the set to the cluster once. Another person's job gets the key only after
/// `teesched broker approve`.
#[derive(clap::Args)]
#[group(skip)]
#[command(after_help = EXAMPLES)]
#[command(mut_arg("expires", |arg| arg.help("The set can be read for this time, written as for \
    sbatch's --time [default: the broker's most]")))]
#[command(mut_arg("releases", |arg| arg.help("The most --releases of a job that reads it \
    [default: the broker's most]")))]
pub struct Options {
    /// A directory, or one file
    #[arg(required_unless_present = "root")]
    source: Option<PathBuf>,
    /// A new directory. Its base name is the set's name
    #[arg(short, long, value_name = "SET")]
    output: PathBuf,
    /// As `broker serve` prints it [default: $TEESCHED_BROKER]
    #[arg(long, value_name = "URL")]
    broker: Option<String>,
    /// Do not encrypt it: guests check it, and anyone can read it
    #[arg(long, conflicts_with_all = OF_SECRETS)]
    public: bool,
    /// Make a public set of this root, for several jobs' `seal --root`
    #[arg(long, conflicts_with_all = OF_SECRETS, conflicts_with = "source")]
    root: Option<PathBuf>,
    #[command(flatten)]
    premises: premises::Options,
    #[command(flatten, next_help_heading = policy::HEADING)]
    policy: policy::Options,
    #[command(flatten, next_help_heading = policy::HEADING)]
    guest: measure::Options,
}

pub fn run(options: &Options) -> Result<()> {
    let (output, source) = (&options.output, options.source.as_deref().unwrap_or(Path::new("")));
    let name = places::name(output)?;
    // Removing what is there, as the usual advice goes, could destroy the only copy of the data.
    ensure!(
        Staging::check_free(output, "-o").is_ok(),
        "{} already exists, and a data set needs a directory of its own; give a new one, such as -o study/{name}",
        output.display()
    );
    let is_secret = !options.public && options.root.is_none();
    let (id, how) = if is_secret {
        let url = client::url(options.broker.as_deref())?;
        let keyring = Keyring::open_or_create(&options.premises)?;
        let items = inputs::list_set(source, Some(&keyring))?;
        (
            secret(&items, output, &keyring, &url, &options.policy, &options.guest)?,
            options.policy.remark(),
        )
    } else {
        let (id, disk) = public(source, options.root.as_deref(), output)?;
        (id, format!(", which is public, with the hash {}", disk.hash))
    };
    println!(
        "sealed the data set {name} ({id:.16}){how}; copy {} to the cluster",
        output.display()
    );
    Ok(())
}

fn write(items: &[Item], is_secret: bool, path: &Path) -> Result<Part> {
    Part::write(items, is_secret, &File::create(path)?).context("cannot seal the data set")
}

/// Returns the text that it wrote.
fn describe(disk: Disk, kind: Kind, staging: &Staging) -> Result<String> {
    let text = serde_json::to_string_pretty(&Description { format: FORMAT, disk, kind })?;
    let limit = MAX_BYTES >> 10;
    ensure!(
        text.len() as u64 <= MAX_BYTES,
        "the root's variables are over {limit} KiB; remove some"
    );
    fs::write(staging.path().join(file::DESCRIPTION), &text)?;
    Ok(text)
}

/// Of `root` if there is one, else of `source`. Returns the set's id and its disk.
fn public(source: &Path, root: Option<&Path>, output: &Path) -> Result<(Digest, Disk)> {
    let (mode, keyring) = (0o777 & !umask(), Keyring::open().ok());
    let (staging, disk, kind) = if let Some(root) = root {
        let (root, staging) = (Source::find(root)?, Staging::new(output)?);
        let keys = keyring.as_ref().map(|keyring| &*keyring.folder);
        root.check_apart([staging.path()].into_iter().chain(keys))?;
        let (disk, variables) = root.share(&staging.path().join(file::DISK))?;
        (staging, disk, Kind::Root { variables })
    } else {
        let (items, staging) = (inputs::list_set(source, keyring.as_ref())?, Staging::new(output)?);
        let disk = write(&items, false, &staging.path().join(file::DISK))?.disk;
        (staging, disk, Kind::Public)
    };
    let id = digest(describe(disk, kind, &staging)?.as_bytes());
    staging.finish(mode).map(|()| (id, disk))
}

/// Returns the set's id.
pub fn secret(
    items: &[Item],
    output: &Path,
    keyring: &Keyring,
    url: &str,
    policy: &policy::Options,
    guest: &measure::Options,
) -> Result<Digest> {
    let (mode, name, guest) = (0o777 & !umask(), places::name(output)?, guest.wishes()?);
    let (broker, limits) = client::introduce(url, keyring, |most| policy.asked_by_set(most))?;
    let staging = Staging::new(output)?;
    let Part { disk, key } = write(items, true, &staging.path().join(file::DISK))?;
    let (owner, recipient) = (keyring.signing.public(), keyring.results.to_public().to_string());
    let allow_emulated = policy.allow_emulated;
    let secret = Secret { name, broker: broker.clone(), owner, recipient, allow_emulated };
    let description = describe(disk, Kind::Secret(secret), &staging)?;
    let id = digest(description.as_bytes());
    let deposit = Deposit {
        key: key.context("the set has no key")?.to_string(),
        policy: policy.of(id, policy.measurement.clone(), &limits),
        subject: Some(Subject::Data { description, guest }),
    };
    client::deposit(&broker, keyring, &deposit)?;
    keyring.remember_set(&id, &OwnSet { broker: broker.key, allow_emulated })?;
    staging.finish(mode).map(|()| id)
}
