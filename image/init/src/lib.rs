//! Setting a guest's kernel up, which a sealed guest's init does too.

pub mod attest;
pub mod network;
pub mod system;

/// Init's own directory, which stays in sight when the node's files cover the initramfs.
pub const HOME: &str = "/dev/teesched";
pub const SUPERVISOR: &str = "teesched-task";
pub const MODPROBE: &str = "modprobe";
