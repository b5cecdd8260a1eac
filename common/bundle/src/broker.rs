//! The broker's messages. A connection carries three lines of JSON: its greeting, one request and
//! its reply.

use std::io::{self, BufRead, Write};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use teesched_common::receipt::launch::VcpuType;

use crate::bytes::{Bytes, Digest};
use crate::data::Part;
use crate::disk::Disk;
use crate::keys::{PublicKey, Signature};
use crate::tasks::Run;

/// The version of these messages. A queued bundle's guest speaks the one that it was sealed with.
pub const PROTOCOL: u32 = 1;
/// Room for a quote, or a report and its certificates, in hexadecimal.
pub const MAX_REQUEST_BYTES: u64 = 128 << 10;
/// Room for the keys of a job's disks.
pub const MAX_REPLY_BYTES: u64 = 4 << 20;
/// What an emulated guest gives as its measurement.
pub const EMULATED_MEASUREMENT: [u8; 48] = [0; 48];

pub type Nonce = Bytes<32>;
/// What binds a receipt to its Slurm job and decision.
pub type SlurmJob = Bytes<64>;

#[derive(Serialize, Deserialize)]
pub struct Greeting {
    pub format: u32,
    /// Good for this connection only.
    pub nonce: Nonce,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum Request {
    /// Asks whether this key may deposit, before the work of sealing.
    Introduce { depositor: PublicKey },
    /// `deposit` is a [`Deposit`] as JSON, and the signature is of [`deposit_statement`].
    Deposit { depositor: PublicKey, deposit: String, signature: Signature },
    /// `recipient` is the age key that the guest has just made. With a `job`, the broker signs
    /// that it accepted the guest. The guest of an older manifest has no `run`, and gets only its key.
    Release {
        manifest: Digest,
        recipient: String,
        evidence: Evidence,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        job: Option<SlurmJob>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        run: Option<Run>,
    },
    /// Makes a disk what the run's task has kept. The run's signer signs [`commit_statement`].
    Commit { manifest: Digest, run: Run, part: Part, signature: Signature },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reply {
    Welcome {
        /// How many the broker's owner has listed. The client of 0.1 needs it.
        measurements: usize,
        /// `None` from a broker that is too old to have limits, floors or enrolled chips.
        limits: Option<Limits>,
    },
    Deposited,
    /// The job's key, encrypted to the guest's.
    Released(#[serde(with = "hex")] Vec<u8>),
    /// For a release with a run.
    Started {
        /// [`Start`] as JSON, encrypted to the guest's key.
        #[serde(with = "hex")]
        start: Vec<u8>,
        /// The broker's signature of [`Run::statement`].
        certificate: Signature,
        /// That of a grant.
        signature: Option<Signature>,
    },
    /// For a commit: the first disk that was committed for the task.
    Kept(Disk),
    Refused(String),
    /// The broker's own fault: ask again later.
    Unavailable(String),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Start {
    Keys(Keys),
    /// An earlier run has committed this disk, so there is nothing to do.
    Kept(Disk),
}

#[derive(Serialize, Deserialize)]
pub struct Keys {
    pub job: String,
    /// The disks of each of the manifest's data sets.
    pub data: Vec<Vec<Part>>,
}

/// The most that a broker's owner lets a job ask for.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Limits {
    pub emulated: bool,
    /// Seconds from the deposit.
    pub lifetime: u64,
    pub releases: u32,
}

/// A lifetime in seconds, as `--expires` takes it.
pub fn expires_text(lifetime: u64) -> String {
    format!("{}-{:02}:{:02}", lifetime / 86400, lifetime / 3600 % 24, lifetime / 60 % 60)
}

impl Limits {
    /// Why a job that asks for so much is not taken.
    pub fn excess(&self, asked: &Self) -> Option<String> {
        let fault = if asked.emulated && !self.emulated {
            "it takes no job that allows an emulated guest; leave --allow-emulated out, or use a \
             broker made with `teesched broker init DIR --allow-emulated`"
                .into()
        } else if asked.lifetime > self.lifetime {
            let most = expires_text(self.lifetime);
            format!("it keeps no key for so long; give --expires {most} or less, or ask its owner")
        } else if asked.releases > self.releases {
            let most = self.releases;
            format!("it gives no key so often; give --releases {most} or less, or ask its owner")
        } else {
            return None;
        };
        Some(fault)
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Deposit {
    pub key: String,
    pub policy: Policy,
    /// `None` for a job whose manifest is older than format 3.
    pub subject: Option<Subject>,
}

/// What a key opens. Each text has the policy's `manifest` as its digest.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum Subject {
    Job { name: String, manifest: String },
    Data { description: String, guest: Guest },
}

/// What a data set's owner asks of a guest when they approve a job. Where they have said nothing,
/// the options of `broker approve` count.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Guest {
    /// The digest of an image's boot files.
    pub image: Option<Digest>,
    pub vcpu_types: Vec<VcpuType>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Policy {
    /// The id of a job or of a data set.
    pub manifest: Digest,
    /// In hexadecimal. A guest must also have one of those that the broker's owner has listed.
    pub measurements: Vec<String>,
    /// Unix time.
    pub expires: u64,
    /// For each task.
    pub releases: u32,
    /// The least SEV-SNP firmware, as `teesched verify --min-tcb` takes it.
    pub min_tcb: Option<Vec<u8>>,
    pub allow_emulated: bool,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum Evidence {
    /// An SEV-SNP report with the host's table of certificates, or a TDX quote.
    Hardware {
        #[serde(with = "hex")]
        report: Vec<u8>,
        #[serde(with = "hex")]
        certificates: Vec<u8>,
    },
    /// What a report would say. Nothing signs it, so anyone can make it up.
    Emulated { debug: bool, measurement: Bytes<48>, launch_data: Digest, report_data: Bytes<64> },
}

/// What a guest puts in its report, which ties the report to one connection, job and key.
pub fn report_data(
    nonce: &Nonce,
    manifest: &Digest,
    job: Option<&SlurmJob>,
    run: Option<&Run>,
    recipient: &str,
) -> Bytes<64> {
    let version = 1 + u8::from(job.is_some()) + 2 * u8::from(run.is_some());
    let label = format!("teesched release {version}\0");
    let job = job.map_or(&[][..], |job| &job.0);
    let run = run.map(|run| run.statement(manifest)).unwrap_or_default();
    let parts = [label.as_bytes(), &nonce.0, &manifest.0, job, &run, recipient.as_bytes()];
    let hash = ring::digest::digest(&ring::digest::SHA512, &parts.concat());
    Bytes(std::array::from_fn(|index| hash.as_ref()[index]))
}

pub fn deposit_statement(broker: &PublicKey, nonce: &Nonce, deposit: &str) -> Vec<u8> {
    [&broker.0, &nonce.0, deposit.as_bytes()].concat()
}

pub fn commit_statement(nonce: &Nonce, manifest: &Digest, run: &Run, part: &Part) -> Vec<u8> {
    let (Disk { blocks, hash }, key) = (part.disk, part.key.map(|key| key.0).unwrap_or_default());
    [&nonce.0[..], &run.statement(manifest), &blocks.to_le_bytes(), &hash.0, &key].concat()
}

pub fn write_line(mut stream: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    stream.write_all(&line).and_then(|()| stream.flush())
}

/// A line that is too long or not a `T` is `InvalidInput`. The error never quotes it.
pub fn read_line<T: DeserializeOwned>(stream: impl BufRead, limit: u64) -> io::Result<T> {
    let invalid = |why: String| io::Error::new(io::ErrorKind::InvalidInput, why);
    let mut line = Vec::new();
    let count = stream.take(limit).read_until(b'\n', &mut line)? as u64;
    match line.last() {
        Some(b'\n') => serde_json::from_slice(&line)
            .map_err(|e| invalid(format!("the message is malformed at byte {}", e.column()))),
        _ if count == limit => {
            Err(invalid(format!("the message is over the limit of {} KiB", limit >> 10)))
        }
        _ => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}
