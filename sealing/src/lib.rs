//! The user's and the data owner's side of sealed jobs.

pub mod broker;
mod client;
mod keyring;
pub mod seal;
mod staging;
pub mod unseal;

use std::time::{SystemTime, UNIX_EPOCH};

const EMULATED: &str = "an emulated guest protects nothing, so anyone who can reach the broker \
    can read this job and forge its result";

/// Unix time.
fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs())
}

/// Text from another machine must not be able to forge a line or drive the terminal.
fn printable(text: &str) -> String {
    text.chars().take(2000).map(|c| if c.is_control() { '?' } else { c }).collect()
}
