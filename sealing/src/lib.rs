//! The user's and the data owner's side of sealed jobs.

pub mod broker;
mod client;
mod keyring;
pub mod measure;
mod places;
pub mod premises;
pub mod seal;
mod staging;
pub mod unseal;

use std::time::{SystemTime, UNIX_EPOCH};

const EMULATED: &str = "an emulated guest protects nothing, so anyone who can reach the broker \
    can read this and forge a result";

/// Unix time.
fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs())
}

/// From a time as sbatch's --time takes it.
fn seconds(text: &str) -> anyhow::Result<u64> {
    let minutes = teesched_common::units::minutes(text)?;
    anyhow::ensure!(minutes > 0, "that is no limit; give a time, such as 30-0");
    Ok(60 * minutes)
}

/// Text from another machine must not be able to forge a line or drive the terminal.
fn printable(text: &str) -> String {
    text.chars()
        .take(2000)
        .map(|c| if teesched_bundle::data::is_plain(c) { c } else { '?' })
        .collect()
}
