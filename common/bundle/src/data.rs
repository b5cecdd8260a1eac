//! Data sets: what their directory says of them, and how a manifest names them.

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::archive::Item;
use crate::bytes::Digest;
use crate::disk::{self, Disk, Key};
use crate::erofs;
use crate::keys::{Broker, PublicKey};
use crate::tasks::{self, Task, Tasks};

pub const FORMAT: u32 = 1;
/// Of a job. Each is a device of its guest.
pub const MAX_SETS: usize = 16;
/// The disks in all of a job's sets. What an array kept has one for each task.
const MAX_DISKS: usize = 4096;
const MAX_NAME_BYTES: usize = 200;

/// The files of a data set.
pub mod file {
    pub const DESCRIPTION: &str = "data.json";
    pub const DISK: &str = "data.img";
}

/// Its digest is the set's id.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Description {
    pub format: u32,
    pub disk: Disk,
    pub kind: Kind,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum Kind {
    Secret(Secret),
    Public,
    /// A squashfs. The variables are those of an OCI config.
    Root {
        variables: Vec<String>,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Secret {
    /// The one that its broker knows.
    pub name: String,
    pub broker: Broker,
    pub owner: PublicKey,
    /// The owner's age recipient.
    pub recipient: String,
    pub allow_emulated: bool,
}

impl Description {
    pub fn parse(text: &[u8]) -> Result<Self> {
        let damaged = "it is damaged; copy it again";
        let json: serde_json::Value = serde_json::from_slice(text).context(damaged)?;
        let is_newer = json["format"].as_u64() > Some(FORMAT.into());
        ensure!(!is_newer, "it was sealed by a newer teesched; upgrade this one");
        serde_json::from_value(json).ok().context(damaged)
    }
}

impl Secret {
    pub fn origin(&self, id: Digest) -> Origin {
        Origin { id, name: self.name.clone(), recipient: self.recipient.clone() }
    }
}

/// A set that a job reads.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Input {
    /// Under `/data`.
    pub name: String,
    /// From the bundle's directory to the set's.
    pub path: String,
    /// The set's, or that of the job which keeps it.
    pub id: Digest,
    pub source: Source,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum Source {
    Secret,
    Public(Disk),
    Kept { tasks: Option<Tasks> },
}

impl Input {
    pub fn is_public(&self) -> bool {
        matches!(self.source, Source::Public(_))
    }

    /// Why it cannot be read, if these of its tasks have kept nothing.
    pub fn incomplete(&self, lacking: impl Iterator<Item = Task>) -> String {
        let which = match tasks::listed(lacking.flatten()) {
            list if list.is_empty() => "it".into(),
            list => format!("its tasks {list:.200}"),
        };
        format!("incomplete: the job {} has failed or not ended; run {which} first", self.name)
    }

    /// One for each of its disks.
    pub fn tasks(&self) -> Vec<Task> {
        match &self.source {
            Source::Kept { tasks } => tasks::each(tasks.as_ref()),
            _ => vec![None],
        }
    }
}

/// Those of all a job's sets.
pub fn disks(inputs: &[Input]) -> usize {
    inputs.iter().map(|input| input.tasks().len()).sum()
}

pub fn check_inputs(inputs: &[Input]) -> Result<()> {
    let sets = inputs.len();
    ensure!(
        sets <= MAX_SETS,
        "the job reads {sets} data sets, and the limit is {MAX_SETS}; seal several as one"
    );
    ensure!(
        disks(inputs) <= MAX_DISKS,
        "the job reads what {} tasks kept, and the limit is {MAX_DISKS}; give each task more samples",
        disks(inputs)
    );
    for (place, Input { name, .. }) in inputs.iter().enumerate() {
        check_name(name)?;
        ensure!(
            inputs[..place].iter().all(|other| other.name != *name),
            "two data sets are called {name}; give one of their directories another name"
        );
    }
    Ok(())
}

/// A secret set that a job's data comes from, at once or through other jobs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Origin {
    pub id: Digest,
    pub name: String,
    /// Its owner, who can open the job's results.
    pub recipient: String,
}

/// Each once, in the order that a manifest has.
pub fn in_order(mut origins: Vec<Origin>) -> Vec<Origin> {
    origins.sort_by_key(|origin| origin.id.0);
    origins.dedup();
    origins
}

/// One disk of a set, as a guest needs it.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Part {
    pub disk: Disk,
    /// `None` for a public set's.
    pub key: Option<Key>,
}

impl Part {
    /// See [`erofs::stream`] for `items`, and [`disk::write`] for `store`.
    pub fn make(
        items: &[Item],
        is_secret: bool,
        store: impl Fn(u64, &[u8]) -> std::io::Result<()> + Sync,
    ) -> Result<Self> {
        let (mut stream, blocks) = erofs::stream(items)?;
        let key = is_secret.then(Key::random).transpose()?;
        let disk = disk::write(&mut stream, blocks, key.as_ref(), store)?;
        // Empty files at its end have yet to be checked.
        std::io::copy(&mut stream, &mut std::io::sink())?;
        Ok(Self { disk, key })
    }

    pub fn write(items: &[Item], is_secret: bool, file: &File) -> Result<Self> {
        Self::make(items, is_secret, |at, bytes| file.write_all_at(bytes, at))
    }
}

/// Whether a terminal shows it, and does nothing else.
pub fn is_plain(letter: char) -> bool {
    // After another letter, the escape lets an accent pass.
    "\\'\"".contains(letter) || format!("a{letter}").escape_debug().count() == 2
}

/// For a job or a data set.
pub fn check_name(name: &str) -> Result<()> {
    ensure!(
        (1..=MAX_NAME_BYTES).contains(&name.len())
            && ![".", ".."].contains(&name)
            && name.chars().all(|letter| letter != '/' && is_plain(letter)),
        "{:.60} cannot name a job or a data set; give its directory a name of up to \
         {MAX_NAME_BYTES} bytes, with no control character",
        format!("{name:?}")
    );
    Ok(())
}
