//! The owner's commands: making a broker, and enrolling its chips.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use teesched_verify::Standard;
use teesched_verify::chip::Chip;
use teesched_verify::input::{self, Input};

use super::rules::{self, ANY_CHIP, ANYONE, Emulated, USUAL_DAYS, USUAL_RELEASES};
use super::store::Store;
use crate::keyring::Keyring;
use crate::{now, premises, seconds};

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
    if let Some(keyring) = keyring {
        store.allow(&keyring.signing.public().to_string(), "the broker's owner")?;
        keyring.remember_broker(&store.key)?;
    } else {
        store.allow(ANYONE, "")?;
    }
    println!("made a broker in {}; its key is {}", dir.display(), store.key);
    Ok(())
}

/// Each of `chips` is an id, or a file of evidence. None is enrolled unless all can be.
pub fn enrol(store: &Store, chips: &[String], name: &str) -> Result<()> {
    let read = |word: &String| {
        let path = Path::new(word);
        let chip = match rules::chip(word) {
            Err(_) if path.exists() => signer_of(store, path).map(Some),
            chip => chip,
        };
        chip.with_context(|| format!("cannot enrol {word}"))
    };
    for chip in chips.iter().map(read).collect::<Result<Vec<_>>>()? {
        if let Some(chip) = chip {
            store.enrol(&chip.to_string(), name)?;
            println!("enrolled {chip}");
        } else {
            store.enrol(ANY_CHIP, "")?;
            println!("enrolled any chip, wherever it is");
        }
    }
    Ok(())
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
            let evidence = receipt.evidence.context("it holds no report; give another receipt")?;
            (evidence.report, evidence.certificates)
        }
        _ => bail!("it is no report, quote or receipt; give one of those, or the chip's id"),
    };
    let known = store.endorsements()?;
    let (guest, _) = known.check(&report, &table, &Standard::at(now()));
    let guest = guest.context("it is no SEV-SNP or TDX guest's report; check the path")?;
    guest.chip.context("it does not name its chip; put its certificate in the broker's certs/")
}
