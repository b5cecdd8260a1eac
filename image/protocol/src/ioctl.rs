//! What init asks of the file server, by `ioctl` on a shared file, where virtiofs has no message.

use std::ffi::{CStr, OsString};

use nix::{request_code_none, request_code_read};
use serde::{Deserialize, Serialize};

const KIND: u8 = 0xe7;

/// Does `flock` with this argument on the node, without waiting. Returns 0 or the error number.
pub const FLOCK: u32 = request_code_none!(KIND, 0xa1) as u32;
/// Waits until some thread is waiting for a lock. Fills in [`Waiters`] and returns their number.
pub const WAITERS: u32 = request_code_read!(KIND, 0xa2, size_of::<Waiters>()) as u32;
/// Ends the wait of the request with this number, whose thread has a signal to handle.
pub const INTERRUPT: u32 = request_code_none!(KIND, 0xa3) as u32;
/// While the argument is 1, the calling thread's `sync` does not flush the node's disks.
pub const SHALLOW_SYNC: u32 = request_code_none!(KIND, 0xa4) as u32;
/// Waits for an [`Errand`]. Fills in a message that holds its number, a `u32`, and the errand.
pub const ERRAND: u32 = request_code_read!(KIND, 0xa5, ERRAND_BYTES) as u32;
/// Ends an errand. The argument's high half is its number, and the low half the answer, or 0.
pub const DONE: u32 = request_code_none!(KIND, 0xa6) as u32;
/// An attribute of every file, since `ioctl` needs an open one. It holds the error number that a
/// write would get, or 0, as an `i32`.
pub const WRITE_ERROR: &CStr = c"system.teesched_write_error";

/// Room for the longest path.
pub const ERRAND_BYTES: usize = 4200;

/// What the file server needs of the guest, and cannot ask its kernel for.
#[derive(Debug, Serialize, Deserialize)]
pub enum Errand {
    /// Hand over all that was written through mappings.
    Flush,
    /// Look this file up again, and drop its cached pages, mapped ones too.
    Refresh { path: OsString, inode: u64 },
    /// If these bytes of this thread's present read go to a shared mapping of a file, put them
    /// there, and answer 1.
    ReadIntoMapping { thread: u32, offset: u64, length: u32 },
    /// Say how many bytes this thread is writing in its present system call.
    WriteLength(u32),
    /// Say what mode this thread has asked for, before its umask, for the file that it is making.
    Mode(u32),
}

pub const MAX_WAITERS: usize = 240;
/// Each has the number of a request, and the id of the thread that made it.
pub type Waiters = [[u64; 2]; MAX_WAITERS];
