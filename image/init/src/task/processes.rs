//! The processes of one task: this supervisor's descendants, orphans included.

use std::fs;

use teesched_common::procfs;
use teesched_protocol::Audience;

use crate::system;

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

pub fn end_all() {
    while let Ok((ended, _)) = system::reap(libc::WNOHANG) {
        if ended == 0 {
            signal(libc::SIGKILL, Audience::All, 0);
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    }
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
    let threads = procfs::numbered_entries(&format!("/proc/{pid}/task"));
    let lists = threads.filter_map(|id| procfs::read(format!("/proc/{pid}/task/{id}/children")));
    let list = lists.collect::<Vec<_>>().join(" ");
    list.split_whitespace().filter_map(|word| word.parse().ok()).collect()
}
