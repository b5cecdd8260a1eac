//! Whether a run is a server, whose idle time is only a wait for its clients.

use std::collections::HashSet;

use crate::procfs::{open_files, read, socket_inode};
use crate::tree::Tree;

/// For each table of /proc/net: the column that marks a socket as waiting for clients, that mark,
/// and the column of the inode. A UDP socket is left out, since any look-up of a name has one.
const TABLES: [(&str, usize, &str, usize); 3] =
    [("tcp", 3, "0A", 9), ("tcp6", 3, "0A", 9), ("unix", 3, "00010000", 6)];
/// The tables are slow to read on a busy host, so the looks are this many times further apart.
const SPACING: f64 = 1.5;
const FIRST_LOOK_S: f64 = 0.05;

#[derive(Debug, Default)]
pub struct Listening {
    pub seen: bool,
    last_look_s: f64,
}

impl Listening {
    /// Call when the run is idle.
    pub fn look(&mut self, elapsed_s: f64, tree: &Tree) {
        if !self.seen && elapsed_s >= FIRST_LOOK_S.max(SPACING * self.last_look_s) {
            self.last_look_s = elapsed_s;
            self.seen = listens(tree);
        }
    }
}

fn listens(tree: &Tree) -> bool {
    let mut own = HashSet::new();
    let mut holder = None;
    for (pid, _) in tree.members() {
        for inode in open_files(pid).filter_map(|file| socket_inode(&file)) {
            own.insert(inode.to_string());
            holder = Some(pid);
        }
    }
    holder.is_some_and(|pid| {
        TABLES.iter().any(|&(table, state, mark, inode)| {
            read(format!("/proc/{pid}/net/{table}")).unwrap_or_default().lines().any(|line| {
                let cells: Vec<_> = line.split_whitespace().collect();
                cells.get(state) == Some(&mark)
                    && cells.get(inode).is_some_and(|i| own.contains(*i))
            })
        })
    })
}
