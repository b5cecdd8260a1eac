//! What the Slurm plugins do, in safe Rust behind the C interface of `include/teesched.h`.

mod abi;
mod client;
pub mod controller;
pub mod host;
mod last_good;
pub mod node;
pub mod options;
mod users;

/// Runs `work`, turning a panic into `None`.
fn unwound<T>(work: impl FnOnce() -> T) -> Option<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).ok()
}
