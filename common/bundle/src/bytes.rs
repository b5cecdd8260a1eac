//! Keys, digests and signatures, which are written in hexadecimal.

use std::fmt;
use std::str::FromStr;

use anyhow::{Result, anyhow};
use ring::rand::{SecureRandom, SystemRandom};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Bytes<const N: usize>(pub [u8; N]);

/// A BLAKE3 hash.
pub type Digest = Bytes<32>;

pub fn digest(content: &[u8]) -> Digest {
    Bytes(blake3::hash(content).into())
}

impl<const N: usize> Bytes<N> {
    pub fn random() -> Result<Self> {
        let mut bytes = [0; N];
        SystemRandom::new().fill(&mut bytes).map_err(|_| anyhow!("there are no random numbers"))?;
        Ok(Self(bytes))
    }
}

impl<const N: usize> fmt::Display for Bytes<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&hex::encode(self.0))
    }
}

impl<const N: usize> FromStr for Bytes<N> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut bytes = [0; N];
        hex::decode_to_slice(text, &mut bytes)
            .map_err(|_| format!("it is not {} hexadecimal digits", 2 * N))?;
        Ok(Self(bytes))
    }
}

impl<const N: usize> TryFrom<String> for Bytes<N> {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl<const N: usize> From<Bytes<N>> for String {
    fn from(bytes: Bytes<N>) -> Self {
        bytes.to_string()
    }
}
