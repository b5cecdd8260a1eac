//! The key broker: it keeps the keys of jobs and data sets, and gives them to a guest that all of
//! their policies allow.

pub mod approve;
mod deposit;
pub mod erase;
mod exchange;
pub mod judge;
mod lines;
pub mod list;
pub mod records;
mod release;
pub mod requests;
pub mod review;
pub mod revoke;
pub mod rules;
pub mod server;
pub mod setup;
pub mod store;
mod study;
mod throttle;

/// An error that is the caller's fault, and may be told to them.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Refusal(String);

macro_rules! refuse {
    ($($why:tt)*) => { anyhow::bail!($crate::broker::Refusal(format!($($why)*))) };
}
use refuse;
