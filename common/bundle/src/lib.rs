//! What the user, the broker, the launcher and the guest of a sealed job share.
//! docs/sealing-protocol.md describes it as a whole.

pub mod archive;
pub mod broker;
pub mod bytes;
pub mod data;
pub mod disk;
pub mod envelope;
mod erofs;
pub mod grant;
pub mod job;
pub mod keys;
pub mod manifest;
mod pipe;
pub mod results;
pub mod root;
pub mod tasks;
pub mod tls;
