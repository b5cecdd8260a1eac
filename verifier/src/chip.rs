//! The name of the one processor that signed a report.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result};

use crate::hexadecimal;

pub const VLEK: &str = "vlek:";
const AMD_BYTES: usize = 64;
/// From Turin on, zeros fill the rest of a report's field.
const TURIN_BYTES: usize = 8;
const PPID_BYTES: usize = 16;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Chip {
    /// AMD's chip id, or Intel's PPID.
    Id(Vec<u8>),
    /// Any chip of a cloud provider, by the name in its VLEK.
    Provider(String),
}

impl Chip {
    pub fn with_id(id: &[u8]) -> Self {
        let is_padded = id.len() == AMD_BYTES && id[TURIN_BYTES..].iter().all(|byte| *byte == 0);
        Self::Id(if is_padded { &id[..TURIN_BYTES] } else { id }.into())
    }

    pub fn of_provider(name: &str) -> Self {
        Self::Provider(name.to_lowercase().replace(char::is_whitespace, "_"))
    }
}

impl FromStr for Chip {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim().to_lowercase();
        if let Some(name) = text.strip_prefix(VLEK).filter(|name| !name.is_empty()) {
            return Ok(Self::of_provider(name));
        }
        let is_id = |id: &Vec<u8>| {
            [AMD_BYTES, TURIN_BYTES, PPID_BYTES].contains(&id.len()) && id.iter().any(|b| *b != 0)
        };
        hexadecimal::bytes(&text).ok().filter(is_id).map(|id| Self::with_id(&id)).context(
            "it is no chip's id; give AMD's 128 or 16 hexadecimal digits, Intel's 32, or \
             vlek:PROVIDER, as `teesched verify` shows them",
        )
    }
}

impl fmt::Display for Chip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Id(id) => f.write_str(&hex::encode(id)),
            Self::Provider(name) => write!(f, "{VLEK}{name}"),
        }
    }
}
