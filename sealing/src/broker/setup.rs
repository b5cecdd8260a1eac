//! The owner's commands: making a broker, and enrolling its chips.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use teesched_bundle::broker::Evidence;
use teesched_bundle::grant::Grant;
use teesched_common::receipt::Receipt;
use teesched_verify::Standard;
use teesched_verify::chip::Chip;
use teesched_verify::input::{self, Input};

use super::lines;
use super::rules::{self, ANY_CHIP, ANYONE, Emulated, USUAL_DAYS, USUAL_RELEASES};
use super::store::Store;
use crate::keyring::Keyring;
use crate::{now, premises, printable, seconds};

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// For its keys, settings and log
    dir: PathBuf,
    /// Also take jobs that allow an emulated guest, which protects nothing: for trials only
    #[arg(long)]
    allow_emulated: bool,
    /// The latest --expires that a job gets
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    #[arg(default_value = format!("{USUAL_DAYS}-0").leak() as &str)]
    max_expires: u64,
    /// The most --releases that a job gets
    #[arg(long, value_name = "N", default_value_t = USUAL_RELEASES)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    max_releases: u32,
    #[command(flatten)]
    premises: premises::Options,
    /// Take anyone's jobs, as the sandbox's broker does
    #[arg(long, hide = true)]
    anyone: bool,
}

/// Makes a broker that takes this user's jobs, or anyone's.
pub fn init(options: &Options) -> Result<()> {
    let Options { dir, allow_emulated, max_expires, max_releases, premises, anyone } = options;
    premises.check(dir)?;
    let keyring = (!anyone).then(|| Keyring::open_or_create(premises)).transpose()?;
    let emulated = if *allow_emulated { Emulated::Yes } else { Emulated::No };
    let store = Store::create(dir, &rules::first_files(emulated, *max_expires, *max_releases))?;
    if premises.keys_on_cluster {
        store.allow_on_cluster()?;
    }
    if let Some(keyring) = keyring {
        store.allow(&keyring.signing.public().to_string(), "the broker's owner")?;
        keyring.remember_broker(&store.key)?;
    } else {
        store.allow(ANYONE, "")?;
    }
    println!("made a broker in {}; its key is {}", dir.display(), store.key);
    Ok(())
}

/// Opens a broker that is to serve. Its directory may have been moved since it was made.
pub fn open_to_serve(dir: &Path, premises: &premises::Options) -> Result<Store> {
    if !Store::may_be_on_cluster(dir) {
        premises.check(dir)?;
    }
    Store::open(dir)
}

/// Each of `chips` is a file of evidence, or lines as in `chips`. None is enrolled unless all can be.
pub fn enrol(store: &Store, chips: &[String], name: &str) -> Result<()> {
    let mut found = Vec::new();
    let failed = |what: &str| format!("cannot enrol {:.300}", printable(what));
    for word in chips {
        let (path, before) = (Path::new(word), found.len());
        if rules::chip(word).is_err() && path.exists() {
            found.push((Some(signer_of(store, path).with_context(|| failed(word))?), name.into()));
            continue;
        }
        for line in lines::split(word).filter(|line| !line.is_empty()) {
            let chip = rules::chip(&line).with_context(|| failed(&line))?;
            found.push((chip, format!("{} {name}", lines::first_word(&line).1)));
        }
        ensure!(found.len() > before, "{word:?} names no chip; give an id, or a receipt's path");
    }
    for (chip, name) in found {
        if let Some(chip) = chip {
            store.enrol(&chip.to_string(), name.trim())?;
            println!("enrolled {chip}");
        } else {
            store.enrol(ANY_CHIP, "")?;
            println!("enrolled any chip, wherever it is");
        }
    }
    Ok(())
}

/// With its certificates. A sealed job's is in its release.
fn report_in(receipt: &Receipt) -> Option<(Vec<u8>, Vec<u8>)> {
    let Some(sealed) = &receipt.sealed else {
        return receipt.evidence.clone().map(|own| (own.report, own.certificates));
    };
    match serde_json::from_value::<Grant>(sealed.release.clone()?).ok()?.evidence {
        Evidence::Hardware { report, certificates } => Some((report, certificates)),
        Evidence::Emulated { .. } => None,
    }
}

fn signer_of(store: &Store, path: &Path) -> Result<Chip> {
    ensure!(
        !store.is_refused(path),
        "anyone can put a report in refused/; take the id from the site's inventory, or from a \
         run that you watched"
    );
    let (report, table) = match input::read(path)? {
        Input::Evidence(report) => (report, Vec::new()),
        Input::Receipt(receipt, _) => {
            report_in(&receipt).context("it holds no report; give another receipt")?
        }
        _ => bail!("it is no report, quote or receipt; give one of those, or the chip's id"),
    };
    let known = store.endorsements()?;
    let (guest, _) = known.check(&report, &table, &Standard::at(now()));
    let guest = guest.context("it is no SEV-SNP or TDX guest's report; check the path")?;
    guest.chip.context("it does not name its chip; put its certificate in the broker's certs/")
}
