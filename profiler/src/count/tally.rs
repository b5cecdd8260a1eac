//! Adding up the messages of the Valgrind tool, which profiler/counter/trace.c lays out.

use std::collections::{HashMap, HashSet};
use std::os::unix::process::ExitStatusExt;

use anyhow::{Result, bail, ensure};
use teesched_common::profile::{COUNTER, Profile, Source, TLB_REACH_MIB};

use super::stack::Stack;
use crate::repeat::Ending;

const HEADER_WORDS: usize = 7;
const MAX_TOUCHES: u64 = 512 - HEADER_WORDS as u64;
/// The tool samples one page, and one line, from each group of this many.
const PAGE_GROUP: u64 = 32;
const LINE_GROUP: u64 = 512;
/// The tool's `enum event`.
const STARTED: u64 = 1;
const EXECUTING: u64 = 2;
const UNDECODABLE: u64 = 3;
const PRIVILEGED: u64 = 4;
const REFUSED_MEMORY: u64 = 5;
const FINISHED: u64 = 6;
/// A touch has fewer bits than this. Those above tell address spaces apart.
const TOUCH_BITS: u32 = 36;

/// All processes share one memory and one cache, as they would on a node.
pub struct Tally {
    pub instructions: u64,
    accesses: u64,
    stores: u64,
    serial_loads: u64,
    pages: Stack,
    lines: Stack,
    /// The address space that each process has now, and how many there have been.
    space_of: HashMap<u64, u64>,
    spaces: u64,
    /// The latest event of each process, and those that were refused memory.
    latest: HashMap<u64, u64>,
    refused: HashSet<u64>,
}

impl Tally {
    pub fn new() -> Self {
        Self {
            instructions: 0,
            accesses: 0,
            stores: 0,
            serial_loads: 0,
            pages: Stack::new(4096, PAGE_GROUP),
            lines: Stack::new(64, LINE_GROUP),
            space_of: HashMap::new(),
            spaces: 0,
            latest: HashMap::new(),
            refused: HashSet::new(),
        }
    }

    /// Takes the whole messages at the start of `bytes`, and returns their length.
    pub fn read(&mut self, bytes: &[u8]) -> Result<usize> {
        let word = |bytes: &[u8]| u64::from_ne_bytes(bytes.try_into().unwrap_or_default());
        let mut rest = bytes;
        while let Some((header, body)) = rest.split_at_checked(8 * HEADER_WORDS) {
            let [pid, event, instructions, accesses, stores, serial_loads, length] =
                std::array::from_fn(|i| word(&header[8 * i..8 * i + 8]));
            ensure!(length <= MAX_TOUCHES, "the counter is of another version of teesched");
            let Some((touches, after)) = body.split_at_checked(8 * length as usize) else { break };
            rest = after;
            let space = self.note(pid, event)?;
            self.instructions += instructions;
            self.accesses += accesses;
            self.stores += stores;
            self.serial_loads += serial_loads;
            for touch in touches.chunks_exact(8).map(word) {
                let stack = if touch & 1 == 0 { &mut self.pages } else { &mut self.lines };
                stack.touch(space << TOUCH_BITS | touch >> 1);
            }
        }
        Ok(bytes.len() - rest.len())
    }

    /// Returns the process's address space.
    fn note(&mut self, pid: u64, event: u64) -> Result<u64> {
        self.latest.insert(pid, event);
        match event {
            STARTED => {
                self.spaces += 1;
                self.space_of.insert(pid, self.spaces);
                self.refused.remove(&pid);
            }
            REFUSED_MEMORY => _ = self.refused.insert(pid),
            UNDECODABLE => bail!(
                "the command uses an instruction that Valgrind lacks; if that is AVX-512, \
                 profile a build for AVX2"
            ),
            PRIVILEGED => bail!("Valgrind cannot run the setuid or setgid program that it starts"),
            _ => {}
        }
        Ok(self.space_of.get(&pid).copied().unwrap_or(0))
    }

    pub fn has_started(&self) -> bool {
        self.spaces > 0
    }

    /// What Valgrind did to a process that failed, as far as its messages show.
    pub fn trouble(&self, ending: &Ending) -> Option<&'static str> {
        let pid = ending.process.pid as u64;
        // Valgrind outlives any other signal for long enough to report.
        if ending.status.success() || ending.status.signal() == Some(libc::SIGKILL) {
            return None;
        }
        match self.latest.get(&pid).copied()? {
            _ if self.refused.contains(&pid) => Some("which has too little address space for it"),
            FINISHED => None,
            // Between two programs, a signal finds no Valgrind to catch it.
            EXECUTING if ending.status.code().is_some() => Some("which could not start it"),
            _ => ending.status.code().map(|_| "which gave up on it"),
        }
    }

    /// Whether a program went without memory that it asked for, and the run then touched far less
    /// than it does natively. Some programs give up with exit code 0.
    pub fn went_without(&self, resident_mib: f64) -> bool {
        !self.refused.is_empty() && (self.pages.first_touches() as f64) / 256.0 < resident_mib / 2.0
    }

    pub fn cache_misses(&self, size_mib: f64) -> u64 {
        self.lines.misses_at(size_mib) + self.lines.first_touches()
    }

    /// What hardware counters measured stays.
    pub fn add_to(&self, profile: &mut Profile) {
        let source = Source::exact(COUNTER);
        profile.page_misses = Some(self.pages.curve());
        profile.line_misses = Some(self.lines.curve());
        profile.credit(&["page_misses", "line_misses"], &source);
        let first_touches = self.pages.first_touches();
        for (key, count) in [
            ("first_touches", Some(first_touches)),
            ("serial_loads", Some(self.serial_loads)),
            ("instructions", Some(self.instructions)),
            ("loads", Some(self.accesses - self.stores)),
            ("stores", Some(self.stores)),
            ("mem_accesses", Some(self.accesses)),
            ("dtlb_misses", Some(self.pages.misses_at(TLB_REACH_MIB) + first_touches)),
            ("llc_misses", profile.machine.llc_mib.map(|mib| self.cache_misses(mib))),
        ] {
            if let (Some(total @ None), Some(_)) = (profile.total_mut(key), count) {
                *total = count;
                profile.credit(&[key], &source);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(pid: u64, event: u64, touches: &[u64]) -> Vec<u8> {
        let header = [pid, event, 10, 4, 1, 0, touches.len() as u64];
        header.iter().chain(touches).flat_map(|word| word.to_ne_bytes()).collect()
    }

    #[test]
    fn half_a_message_waits_and_hardware_counts_stay() {
        let (mut tally, whole) = (Tally::new(), message(7, STARTED, &[2, 4]));
        assert_eq!(tally.read(&[&whole[..], &whole[..60]].concat()).unwrap(), whole.len());
        let mut profile = Profile { instructions: Some(12), ..Profile::default() };
        tally.add_to(&mut profile);
        assert_eq!((profile.instructions, profile.loads), (Some(12), Some(3)));
        assert_eq!((profile.first_touches, profile.llc_misses), (Some(2 * PAGE_GROUP), None));
    }
}
