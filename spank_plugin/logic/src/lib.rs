//! What the Slurm plugins do, in safe Rust behind the C interface in `abi`.

mod abi;
pub mod client;
pub mod controller;
pub mod daemon;
mod last_good;
pub mod node;
pub mod options;
mod users;

/// Runs `work`, turning a panic into `None`.
fn catch_panic<T>(work: impl FnOnce() -> T) -> Option<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).ok()
}
