//! What the shim and its twin say to each other. The build makes the shim's header from this file.
//!
//! The shim sends a [`Request`] and then its inputs. The twin sends a [`Reply`] and then its output.

// The shim makes and reads some of these, and no Rust does.
#![allow(dead_code)]

use bytemuck::{Pod, Zeroable};

/// Both sides keep their own descriptors from this number on. It is below every limit that
/// Gramine is given, and above what programs choose for themselves.
pub const FIRST_RESERVED: i32 = 892;
pub const RESERVED_COUNT: i32 = 8;
/// Where the twin holds a program, and after it the program's interpreter, while they are loaded.
pub const PROGRAM_FD: i32 = 898;
/// Gramine's own limit.
pub const MAX_DESCRIPTORS: i32 = 65536;
pub const CALL_NUMBERS: usize = 512;
/// The shim follows the pipes on descriptors below this.
pub const PIPE_DESCRIPTORS: usize = 1024;
pub const MAX_SEGMENTS: usize = 64;
/// The most that one request reads.
pub const MAX_READ: usize = 262_144;
/// The unit of `times` and of `/proc`.
pub const TICK_NS: i64 = 10_000_000;

/// A request that is not a plain system call. Each names its arguments; inputs are in capitals.
#[repr(i64)]
#[derive(Clone, Copy, bytemuck::CheckedBitPattern)]
pub enum Op {
    /// pid, its id on the node. A new shim asks what to load. The output is a [`Start`], then the twin's descriptors.
    Start = 1000,
    /// folder, PATH, flags, [`Carried`]. The output is the words that replace `argv[0]`, if any.
    Exec,
    /// Waits until no signal is on its way to the process's group. The result is the set of those
    /// that were.
    Forking,
    /// Whether the child will run a program at once. The output is an [`Invitation`].
    Fork,
    /// pid, and from the child its id on the node. Names the child of the last fork. The child's
    /// result is the set of signals that it has missed.
    Forked,
    /// pid, whether a signal killed it. The process has waited for a child. The output is its [`Usage`].
    Waited,
    /// A thread's id, its id on the node.
    Thread,
    /// A thread's id, or 0 for the process. The output is its [`Usage`], and that of the children.
    Usage,
    /// A thread's id or 0, TEXT, descriptor. Opens a corrected copy of Gramine's text.
    Stat,
    /// pid, group. The process, or a child of it, joins a group.
    Join,
    /// group or 0 for the process's own. The output is its members. Until [`Op::Signalled`], no
    /// process of the job forks or changes its group.
    Members,
    /// signal. It has been sent to those members.
    Signalled,
    /// A system call's number. The process was refused it.
    Refused,
    /// The exit code. Closes every file. The result is 1 if the job's first process leaves others behind.
    Exit,
    /// Waits a little for those others.
    Linger,
    /// folder, PATH, flags, mode, descriptor. After [`Answer::Again`] the twin may hold the descriptor.
    Open,
    /// descriptor, new descriptor.
    Duplicate,
    /// descriptor.
    Close,
    /// The result is the id of a new pipe's first end. The second has the next.
    Pipe,
    /// id, turn. The process is about to use a pipe's end for the first time since a fork.
    Turn,
    /// descriptor, count, offset or -1.
    Read,
    /// descriptor, DATA, offset or -1.
    Write,
    /// POLLFDS. Never waits.
    Poll,
    /// descriptor. It was given to epoll.
    Watch,
    /// descriptor, PATH, whether it does not block. Gramine had no socket of this name.
    Connect,
    /// descriptor, whether for a shared mapping. The output is a path at which Gramine can open the
    /// file. The result is its flags.
    Expose,
    /// descriptor. As [`Op::Expose`], if the file may be leased. The detail is its position.
    Lease,
    /// descriptor, offset, length, address, address of the trampolines or 0. The result is their
    /// size. With an address, the output is the trampolines and then each [`Patch`] in order, and
    /// the detail is the address of the last.
    Patches,
    /// descriptor or -1, offset, length, address. A writable shared mapping was made.
    Mapped,
    /// address, length.
    Unmapped,
    /// address, length.
    Sync,
    /// A [`Lack`]. The job ends.
    Stop,
}

/// What the shim found that an enclave cannot do.
#[repr(i64)]
#[derive(Clone, Copy, bytemuck::CheckedBitPattern, strum::Display)]
pub enum Lack {
    #[strum(to_string = "could not be loaded; raise --mem")]
    Memory,
    #[strum(to_string = "shares memory with a process that it forks; use threads, or a VM")]
    SharedMemory,
    #[strum(to_string = "could not reach the node on 127.0.0.1; use fewer processes, or a VM")]
    Listening,
    #[strum(to_string = "could not fork, since Gramine must copy all the memory that it has \
        reserved, and no pipe that it has half read; set MALLOC_ARENA_MAX=1, read from a file, or \
        use a VM")]
    Fork,
    #[strum(to_string = "suspends a process, which Gramine cannot do; use a VM")]
    Suspending,
    #[strum(to_string = "limits CPU time or address space, which Gramine ignores; use `timeout` \
        and --mem")]
    Limit,
    #[strum(to_string = "has a pipe on a descriptor over 1023; keep fewer open, or use a VM")]
    Descriptors,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Request {
    /// A system call's number, or an [`Op`].
    pub call: i64,
    /// How long the twin may wait for a lock or a pipe before it answers [`Answer::Again`].
    pub patience_ms: i64,
    pub args: [i64; 6],
    /// The bytes that follow for each argument.
    pub lengths: [u64; 6],
}

#[repr(i64)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    Done,
    /// Done, on a file that can give more without waiting.
    More,
    /// The call would have waited longer. A write may have made progress.
    Again,
    /// The path is Gramine's, under the name in the output.
    Inside,
    /// The path names Gramine's descriptor `detail`.
    Descriptor,
    /// The read has claimed `result` bytes at the offset `detail`. Gramine must fetch them.
    Claimed,
    /// The path in the output is a link, which Gramine must remove once it is open.
    Link,
    /// The path in the output is the `stat` or `statm` of the thread `detail`, or with 0 the process's.
    Stat,
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Reply {
    /// An [`Answer`].
    pub answer: i64,
    /// As from a system call: an error is its number, negated.
    pub result: i64,
    pub detail: i64,
    pub length: u64,
}

/// Where on the loopback interface a twin waits, and what its shim must send first.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Invitation {
    pub port: u64,
    pub secret: [u8; 32],
}

/// What `getrusage` tells.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Usage {
    pub user_ns: i64,
    pub system_ns: i64,
    pub peak_kib: i64,
    pub minor_faults: i64,
    pub major_faults: i64,
    pub blocks_read: i64,
    pub blocks_written: i64,
}

/// A loadable part of an ELF file.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Segment {
    pub address: u64,
    pub offset: u64,
    pub file_size: u64,
    pub size: u64,
    pub protection: u64,
}

/// An ELF file. Addresses are as it was linked.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Image {
    pub is_movable: u64,
    pub entry: u64,
    pub headers: u64,
    pub header_count: u64,
    /// 0 for the interpreter of a static program.
    pub segment_count: u64,
    /// In the order of their addresses.
    pub segments: [Segment; MAX_SEGMENTS],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct PipeEnd {
    /// 0 where there is none.
    pub id: u32,
    pub turn: u16,
    pub has_turn: u16,
}

/// What a shim hands to the next one, across `execve`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Carried {
    pub signal_mask: u64,
    /// Soft and hard, as the program set it. Zeros if it has not.
    pub descriptor_limit: [u64; 2],
    pub pipes: [PipeEnd; PIPE_DESCRIPTORS],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Start {
    pub carried: Carried,
    /// Whether Gramine encrypts its pipes.
    pub takes_turns: u64,
    /// What programs see added to each process id.
    pub id_offset: i64,
    /// For each system call, whether to refuse it.
    pub is_lacking: [u8; CALL_NUMBERS],
    /// The program, then its interpreter.
    pub images: [Image; 2],
}

/// A jump to write over a program's code.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Patch {
    pub address: u64,
    pub target: u64,
}
