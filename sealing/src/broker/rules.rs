//! What a broker's owner allows. It is read anew for each request.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use teesched_bundle::broker::{Limits, expires_text};
use teesched_bundle::bytes::Bytes;
use teesched_bundle::keys::PublicKey;
use teesched_verify::chip::Chip;
use teesched_verify::floor::{self, Floor};
use teesched_verify::hexadecimal;

use super::lines::{self, check_note, first_word, starts_with_value};
use crate::seconds;

pub const DEPOSITORS: &str = "depositors";
pub const CHIPS: &str = "chips";
/// A folder, with an empty file for each key.
pub const REVOKED: &str = "revoked";
const MEASUREMENTS: &str = "measurements";
const FLOORS: &str = "floors";
const LIMITS: &str = "limits";
/// In place of a depositor's key, and of a chip's id. Each must have its line to itself.
pub const ANYONE: &str = "anyone";
pub const ANY_CHIP: &str = "any";
pub const USUAL_DAYS: u64 = 90;
pub const USUAL_RELEASES: u32 = 20;

/// Whether a key may go to an emulated guest, if its job allows that.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Emulated {
    No,
    Yes,
    /// Only for a job that was deposited before the broker had limits.
    Earlier,
}

pub struct Rules {
    /// With their names. `None` is anyone.
    pub depositors: Vec<(Option<PublicKey>, String)>,
    /// They may not deposit, whether they are listed or not.
    pub revoked: Vec<PublicKey>,
    pub measurements: Vec<String>,
    /// `None` is any chip that does not hide which it is.
    pub chips: Vec<Option<Chip>>,
    pub floors: Vec<Floor>,
    pub emulated: Emulated,
    /// Seconds from a job's deposit.
    pub lifetime: u64,
    pub releases: u32,
}

impl Default for Rules {
    fn default() -> Self {
        Self {
            depositors: Vec::new(),
            revoked: Vec::new(),
            measurements: Vec::new(),
            chips: Vec::new(),
            floors: Vec::new(),
            emulated: Emulated::No,
            lifetime: USUAL_DAYS * 86400,
            releases: USUAL_RELEASES,
        }
    }
}

/// The name and text of each file of a new broker.
pub fn first_files(
    emulated: Emulated,
    lifetime: u64,
    releases: u32,
) -> [(&'static str, String); 5] {
    let emulated = format!("{emulated:?}").to_lowercase();
    let expires = expires_text(lifetime);
    let limits = format!(
        "# Whether a job may allow an emulated guest, which protects nothing: no, yes, or earlier,\n\
         # for only the jobs that teesched 0.1 took.\n\
         emulated = {emulated}\n\
         # The most that a job gets of seal's --expires and --releases.\n\
         expires = {expires}\n\
         releases = {releases}\n"
    );
    let comment = |text| format!("# {text}\n");
    [
        (DEPOSITORS, comment("Who may deposit: on each line a key, and then any name.")),
        (MEASUREMENTS, comment("If any are listed, one on each line, a real guest must have one.")),
        (CHIPS, comment("The chips that may have a key: on each line an id, and then any name.")),
        (FLOORS, comment("Figures in place of the built-in firmware floors, as: turin snp=8")),
        (LIMITS, limits),
    ]
}

impl Rules {
    pub fn read(folder: &Path) -> Result<Self> {
        let mut rules = Self {
            depositors: lines::read(&folder.join(DEPOSITORS), depositor)?,
            measurements: lines::read(&folder.join(MEASUREMENTS), measurement)?,
            revoked: revoked(&folder.join(REVOKED))?,
            chips: lines::read(&folder.join(CHIPS), chip)?,
            ..Self::default()
        };
        lines::read(&folder.join(FLOORS), |line| {
            let floor = line.parse()?;
            if !rules.floors.contains(&floor) {
                rules.floors.push(floor);
            }
            floor::check_agreement(&rules.floors)
        })?;
        let mut seen = Vec::new();
        lines::read(&folder.join(LIMITS), |line| {
            let line = line.to_lowercase().replacen('=', " ", 1);
            let (name, value) = first_word(&line);
            ensure!(!seen.contains(&name.to_owned()), "{name} is set twice; remove one");
            seen.push(name.into());
            rules.set(name, value.trim_matches('"'))
        })?;
        Ok(rules)
    }

    fn set(&mut self, name: &str, value: &str) -> Result<()> {
        match (name, value) {
            ("emulated", "no" | "false") => self.emulated = Emulated::No,
            ("emulated", "yes" | "true") => self.emulated = Emulated::Yes,
            ("emulated", "earlier") => self.emulated = Emulated::Earlier,
            ("emulated", _) => bail!("write no, yes or earlier"),
            ("expires", _) => self.lifetime = seconds(value)?,
            ("releases", _) => {
                let count = value.parse().ok().filter(|count| *count > 0);
                self.releases = count.context("give a count of 1 or more")?;
            }
            _ => bail!("it is no limit; set emulated, expires or releases"),
        }
        Ok(())
    }

    pub fn limits(&self) -> Limits {
        let emulated = self.emulated == Emulated::Yes;
        Limits { emulated, lifetime: self.lifetime, releases: self.releases }
    }

    /// The name of a key that may deposit.
    pub fn depositor(&self, key: &PublicKey) -> Option<&str> {
        self.name_of(key).filter(|_| !self.revoked.contains(key))
    }

    /// For a message.
    pub fn title_of(&self, key: &PublicKey) -> String {
        let name = self.name_of(key).filter(|name| !name.is_empty());
        name.map_or(format!("{key:.16}"), |name| format!("{name} ({key:.16})"))
    }

    /// That of a key which is listed, even if it is revoked.
    pub fn name_of(&self, key: &PublicKey) -> Option<&str> {
        let entry = |wanted| self.depositors.iter().rfind(|(key, _)| *key == wanted);
        entry(Some(*key)).or_else(|| entry(None)).map(|(_, name)| name.as_str())
    }
}

pub fn public_key(text: &str) -> Result<PublicKey> {
    let key = hexadecimal::bytes(text).ok().and_then(|bytes| bytes.try_into().ok());
    key.map(Bytes).context("it is no key; give the 64 hexadecimal digits that `seal` printed")
}

fn revoked(folder: &Path) -> Result<Vec<PublicKey>> {
    let mut keys = Vec::new();
    if folder.try_exists()? {
        for entry in folder.read_dir()? {
            keys.extend(
                entry?.file_name().to_str().and_then(|name| name.parse::<PublicKey>().ok()),
            );
        }
    }
    Ok(keys)
}

fn depositor(line: &str) -> Result<(Option<PublicKey>, String)> {
    if line.eq_ignore_ascii_case(ANYONE) {
        return Ok((None, String::new()));
    }
    let (key, name) = first_word(line);
    let has_key = name.split(|c: char| !c.is_ascii_hexdigit()).any(|word| public_key(word).is_ok());
    ensure!(!has_key, "it holds two keys; give each its own line");
    Ok((Some(public_key(key)?), name.into()))
}

pub fn chip(line: &str) -> Result<Option<Chip>> {
    if line.eq_ignore_ascii_case(ANY_CHIP) {
        return Ok(None);
    }
    let (id, note) = first_word(line);
    check_note(note)?;
    id.parse().map(Some)
}

/// TDX's four registers may stand apart, and a note may follow.
fn measurement(line: &str) -> Result<String> {
    let mut note = line;
    while starts_with_value(note) {
        note = first_word(note).1;
    }
    check_note(note)?;
    hexadecimal::measurement(&line[..line.len() - note.len()])
}
