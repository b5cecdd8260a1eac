//! The node's hardware: its TEEs, devices, CPUs and NUMA layout.

pub mod clock;
pub mod cpus;
pub mod detect;
pub mod devices;
pub mod hardware;
pub mod numa;
