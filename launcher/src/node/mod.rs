//! The node's hardware: its TEEs, its devices and its NUMA layout.

pub mod detect;
pub mod devices;
pub mod hardware;
pub mod numa;
