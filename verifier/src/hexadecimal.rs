//! Measurements and other bytes, as people type and paste them.

use anyhow::{Context, Result};

/// An SEV-SNP launch digest, and each of TDX's registers.
pub const REGISTER_BYTES: usize = 48;

/// Commas and white space may divide them into parts, and each part may start with `0x`.
pub fn bytes(text: &str) -> Result<Vec<u8>> {
    let text = text.to_lowercase();
    let parts = text.split(|c: char| c == ',' || c.is_whitespace());
    let digits: String = parts.map(|part| part.strip_prefix("0x").unwrap_or(part)).collect();
    hex::decode(digits).ok().filter(|b| !b.is_empty()).context("give pairs of hexadecimal digits")
}

/// A guest's measurement, in the form that a policy holds.
pub fn measurement(text: &str) -> Result<String> {
    let fits = |bytes: &Vec<u8>| [REGISTER_BYTES, 4 * REGISTER_BYTES].contains(&bytes.len());
    bytes(text)
        .ok()
        .filter(fits)
        .map(hex::encode)
        .context("give 96 hexadecimal digits for SEV-SNP, or MRTD,RTMR0,RTMR1,RTMR2 for TDX")
}
