//! The processes below one that takes in orphans.

use std::path::PathBuf;

use teesched_common::procfs;

use crate::system;

/// Parents first.
pub fn descendants(pid: i32) -> Vec<i32> {
    let mut found = children(pid);
    let mut next = 0;
    while let Some(&pid) = found.get(next) {
        found.extend(children(pid));
        next += 1;
    }
    found
}

pub fn own_descendants() -> Vec<i32> {
    descendants(std::process::id() as i32)
}

pub fn children(pid: i32) -> Vec<i32> {
    let threads = procfs::numbered_entries(&format!("/proc/{pid}/task"));
    let lists = threads.filter_map(|id| procfs::read(format!("/proc/{pid}/task/{id}/children")));
    let list = lists.collect::<Vec<_>>().join(" ");
    list.split_whitespace().filter_map(|word| word.parse().ok()).collect()
}

pub fn program(pid: i32) -> PathBuf {
    std::fs::read_link(format!("/proc/{pid}/exe")).unwrap_or_default()
}

/// A negative id is a group's. nix cannot send a real-time signal.
pub fn signal(pids: impl IntoIterator<Item = i32>, number: i32) {
    for pid in pids {
        // SAFETY: it takes plain integers.
        unsafe { libc::kill(pid, number) };
    }
}

/// Kills and reaps all of this process's descendants.
pub fn end_all() {
    while let Ok((ended, _)) = system::reap(libc::WNOHANG) {
        if ended == 0 {
            signal(own_descendants(), libc::SIGKILL);
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    }
}
