//! Slurm's part: turning the plugin's order into a job, and standing in for Slurm in a guest.

mod commands;
mod limits;
pub mod receipt;
pub mod relay;
mod scheduler;
pub mod task;

pub use scheduler::Slurm;
