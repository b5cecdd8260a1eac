//! The key broker: it keeps each job's key, and gives it to a guest that the job's policy allows.

pub mod judge;
mod limits;
pub mod requests;
pub mod server;
pub mod store;

use std::path::Path;

use anyhow::Result;

use crate::keyring::Keyring;
use store::{ANYONE, Store};

/// Makes a broker that takes this user's jobs, or anyone's.
pub fn init(directory: &Path, anyone: bool) -> Result<()> {
    let keyring = (!anyone).then(Keyring::open_or_create).transpose()?;
    let store = Store::create(directory)?;
    if let Some(keyring) = keyring {
        store.allow(&keyring.signing.public().to_string(), "the broker's owner")?;
        keyring.remember_broker(&store.key)?;
    } else {
        store.allow(ANYONE, "")?;
    }
    println!("made a broker in {}; its key is {}", directory.display(), store.key);
    Ok(())
}
