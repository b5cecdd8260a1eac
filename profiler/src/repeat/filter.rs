//! The seccomp filter that stops a repeat at each call that the guard decides on.
//!
//! Without a tracer those calls fail, so a repeat that outlives the profiler can do no harm.

use std::mem::offset_of;

use libc::{BPF_ABS, BPF_JEQ, BPF_JGT, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
use libc::{SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO, SECCOMP_RET_TRACE, seccomp_data, sock_filter};
use nix::errno::Errno;
use nix::sys::prctl;

use super::guard;
use super::tracee::X86_64;

/// `mseal`, of Linux 6.10. The calls after it include new ways to change files.
const LAST_KNOWN: u32 = 462;
/// These would reach files unseen. Programs do without them, as they do on older kernels.
const WITHHELD: [libc::c_long; 2] = [libc::SYS_io_uring_setup, libc::SYS_openat2];

pub struct Filter(Vec<sock_filter>);

impl Filter {
    /// It also stops at the `watched` calls.
    pub fn new(watched: &[libc::c_long]) -> Self {
        let step = |code: u32, k, jt, jf| sock_filter { code: code as u16, jt, jf, k };
        let load = |offset: usize| step(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0, 0);
        let equals =
            |value, then, otherwise| step(BPF_JMP | BPF_JEQ | BPF_K, value, then, otherwise);
        let answer = |action| step(BPF_RET | BPF_K, action, 0, 0);
        let absent = answer(SECCOMP_RET_ERRNO | libc::ENOSYS as u32);
        let (trace, allow) = (answer(SECCOMP_RET_TRACE), answer(SECCOMP_RET_ALLOW));
        let mut steps = vec![load(offset_of!(seccomp_data, arch)), equals(X86_64, 1, 0), trace];
        steps.push(load(offset_of!(seccomp_data, nr)));
        steps.extend([step(BPF_JMP | BPF_JGT | BPF_K, LAST_KNOWN, 0, 1), absent]);
        steps.extend(WITHHELD.into_iter().flat_map(|number| [equals(number as u32, 0, 1), absent]));
        // `send` is `sendto` with an address of no length.
        let length = load(offset_of!(seccomp_data, args) + 5 * 8);
        steps.extend([
            equals(libc::SYS_sendto as u32, 0, 4),
            length,
            equals(0, 0, 1),
            allow,
            trace,
        ]);
        let is_traced = |number| guard::decides(number) || watched.contains(&number);
        let decided = (0..=LAST_KNOWN).filter(|number| is_traced((*number).into()));
        steps.extend(decided.flat_map(|number| [equals(number, 0, 1), trace]));
        steps.push(allow);
        Self(steps)
    }

    /// For this process and all that it starts.
    pub fn install(&self) -> nix::Result<()> {
        prctl::set_no_new_privs()?;
        let program =
            libc::sock_fprog { len: self.0.len() as u16, filter: self.0.as_ptr().cast_mut() };
        // Before Linux 5.16, a filter without this flag disables speculative store bypass.
        let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW);
        // SAFETY: the kernel only reads the program, which is live.
        Errno::result(unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) })
            .map(drop)
    }
}
