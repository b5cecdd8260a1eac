//! The link between a job's nodes: one TCP connection for each pair of keepers. It carries their
//! guests' frames, which WireGuard has already encrypted, and a few messages of their own.

mod carrier;
mod meeting;

pub use carrier::{Link, Lost, News};
pub use meeting::{Convener, Invitation, Meeting, Part, Plan, deliver};
