//! The key broker: it keeps each job's key, and gives it to a guest that the job's policy allows.

pub mod judge;
mod lines;
pub mod requests;
pub mod rules;
pub mod server;
pub mod setup;
pub mod store;
mod throttle;
