//! The broker's messages. A connection carries three lines of JSON: its greeting, one request and
//! its reply.

use std::io::{self, BufRead, Write};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::bytes::{Bytes, Digest};
use crate::keys::{PublicKey, Signature};

/// The version of these messages. A queued bundle's guest speaks the one that it was sealed with.
pub const PROTOCOL: u32 = 1;
/// Room for a quote, or a report and its certificates, in hexadecimal.
pub const MAX_LINE_BYTES: u64 = 128 << 10;
/// What an emulated guest gives as its measurement.
pub const EMULATED_MEASUREMENT: [u8; 48] = [0; 48];

pub type Nonce = Bytes<32>;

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
    /// `recipient` is the age key that the guest has just made.
    Release { manifest: Digest, recipient: String, evidence: Evidence },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reply {
    /// With the number of measurements that the broker's owner has listed.
    Welcome {
        measurements: usize,
    },
    Deposited,
    /// The job's key, encrypted to the guest's.
    Released(#[serde(with = "hex")] Vec<u8>),
    Refused(String),
    /// The broker's own fault: ask again later.
    Unavailable(String),
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Deposit {
    pub key: String,
    pub policy: Policy,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Policy {
    pub manifest: Digest,
    /// In hexadecimal. If there are none, those that the broker's owner has listed apply.
    pub measurements: Vec<String>,
    /// Unix time.
    pub expires: u64,
    pub releases: u32,
    /// The least SEV-SNP firmware, as `teesched verify --min-tcb` takes it.
    pub min_tcb: Option<Vec<u8>>,
    pub allow_emulated: bool,
}

#[derive(Serialize, Deserialize)]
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
pub fn report_data(nonce: &Nonce, manifest: &Digest, recipient: &str) -> Bytes<64> {
    let parts = [b"teesched release 1\0", &nonce.0[..], &manifest.0, recipient.as_bytes()];
    let hash = ring::digest::digest(&ring::digest::SHA512, &parts.concat());
    Bytes(std::array::from_fn(|index| hash.as_ref()[index]))
}

pub fn deposit_statement(broker: &PublicKey, nonce: &Nonce, deposit: &str) -> Vec<u8> {
    [&broker.0, &nonce.0, deposit.as_bytes()].concat()
}

pub fn write_line(mut stream: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    stream.write_all(&line).and_then(|()| stream.flush())
}

/// A line that is too long or not a `T` is `InvalidInput`. The error never quotes it.
pub fn read_line<T: DeserializeOwned>(stream: impl BufRead) -> io::Result<T> {
    let invalid = |why: String| io::Error::new(io::ErrorKind::InvalidInput, why);
    let mut line = Vec::new();
    let count = stream.take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? as u64;
    match line.last() {
        Some(b'\n') => serde_json::from_slice(&line)
            .map_err(|e| invalid(format!("the message is malformed at byte {}", e.column()))),
        _ if count == MAX_LINE_BYTES => {
            Err(invalid(format!("the message is over the limit of {} KiB", MAX_LINE_BYTES >> 10)))
        }
        _ => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}
