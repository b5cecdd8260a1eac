//! What init asks of the file server, by `ioctl` on a shared file, where virtiofs has no message.

use nix::{request_code_none, request_code_read};

const KIND: u8 = 0xe7;

/// Does `flock` with this argument on the node, without waiting. Returns 0 or the error number.
pub const FLOCK: u32 = request_code_none!(KIND, 0xa1) as u32;
/// Waits until some thread is waiting for a lock. Fills in [`Waiters`] and returns their number.
pub const WAITERS: u32 = request_code_read!(KIND, 0xa2, size_of::<Waiters>()) as u32;
/// Ends the wait of the request with this number, whose thread has a signal to handle.
pub const INTERRUPT: u32 = request_code_none!(KIND, 0xa3) as u32;
/// While the argument is 1, the calling thread's `sync` does not flush the node's disks.
pub const SHALLOW_SYNC: u32 = request_code_none!(KIND, 0xa4) as u32;

pub const MAX_WAITERS: usize = 240;
/// Each has the number of a request, and the id of the thread that made it.
pub type Waiters = [[u64; 2]; MAX_WAITERS];
