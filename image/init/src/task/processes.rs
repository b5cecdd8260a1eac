//! The processes of one task: this supervisor's descendants, orphans included.

use std::fs;
use std::path::Path;

use nix::errno::Errno;
use teesched_protocol::Audience;

/// The value that goes with a signal for everybody: that is how `srun` knows not to pass it on.
pub const BROADCAST: usize = 0x7ee;

pub fn signal(number: i32, audience: Audience, leader: i32) {
    let is_srun = |pid: &i32| {
        fs::read_link(format!("/proc/{pid}/exe")).is_ok_and(|program| program.ends_with("srun"))
    };
    let (chosen, value) = match audience {
        Audience::Leader => (vec![leader], 0),
        Audience::Steps => (descendants().into_iter().filter(is_srun).collect(), 0),
        Audience::All => (descendants(), BROADCAST),
    };
    for pid in chosen {
        // SAFETY: it takes plain values.
        unsafe { libc::sigqueue(pid, number, libc::sigval { sival_ptr: value as *mut _ }) };
    }
}

/// Returns the wait status of `leader`.
pub fn wait_for(leader: i32) -> nix::Result<i32> {
    loop {
        match reap(0)? {
            (pid, status) if pid == leader => return Ok(status),
            _ => {}
        }
    }
}

pub fn end_all() {
    while let Ok((ended, _)) = reap(libc::WNOHANG) {
        if ended == 0 {
            signal(libc::SIGKILL, Audience::All, 0);
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    }
}

/// nix's `wait` cannot report a death by real-time signal.
fn reap(flags: i32) -> nix::Result<(i32, i32)> {
    let mut status = 0;
    // SAFETY: the pointer is to a live integer.
    Errno::result(unsafe { libc::waitpid(-1, &raw mut status, flags) }).map(|pid| (pid, status))
}

/// Parents first.
fn descendants() -> Vec<i32> {
    let mut found = children(std::process::id() as i32);
    let mut next = 0;
    while let Some(&pid) = found.get(next) {
        found.extend(children(pid));
        next += 1;
    }
    found
}

fn children(pid: i32) -> Vec<i32> {
    let of_thread = |thread: &Path| -> Vec<i32> {
        let list = fs::read_to_string(thread.join("children")).unwrap_or_default();
        list.split_whitespace().filter_map(|word| word.parse().ok()).collect()
    };
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    threads.flat_map(|thread| of_thread(&thread.path())).collect()
}
