//! `qemu.quote_socket`: where Intel's quote generation service listens.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum QuoteSocket {
    Unix(PathBuf),
    Vsock { cid: u32, port: u32 },
}

impl TryFrom<String> for QuoteSocket {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let Some(address) = text.strip_prefix("vsock:") else { return Ok(Self::Unix(text.into())) };
        let parse = || {
            let (cid, port) = address.split_once(':')?;
            Some(Self::Vsock { cid: cid.parse().ok()?, port: port.parse().ok()? })
        };
        parse().ok_or(format!("{text:?} is no address; write vsock:CID:PORT, as in vsock:1:4050"))
    }
}

impl fmt::Display for QuoteSocket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(path) => path.display().fmt(f),
            Self::Vsock { cid, port } => write!(f, "vsock:{cid}:{port}"),
        }
    }
}

impl From<QuoteSocket> for String {
    fn from(socket: QuoteSocket) -> Self {
        socket.to_string()
    }
}
