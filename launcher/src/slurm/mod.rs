//! Slurm's part: turning the plugin's order into a job, and standing in for Slurm in a guest.

pub mod commands;
pub mod guest;
mod limits;
pub mod nodes;
mod pmi;
mod proxy;
pub mod receipt;
mod record;
pub mod relay;
pub mod sealed;
pub mod task;
