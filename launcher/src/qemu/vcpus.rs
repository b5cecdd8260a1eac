//! A guest's vCPUs: the topology that it is told, where they run, and how they idle.

use teesched_common::site::Platform;

use crate::node::cpus::Cpus;

/// An interrupt's usual form has eight bits for its destination, and 255 means all.
const LAST_PLAIN_APIC_ID: u32 = 254;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Vcpus {
    pub count: u32,
    sockets: u32,
    /// Of each core.
    pub threads: u32,
    /// The node's CPU for each vCPU, in QEMU's order. Empty if they float.
    pub pinned: Vec<u32>,
    pub idle_poll: bool,
}

impl Vcpus {
    pub fn plan(platform: &Platform, count: u32, own: &Cpus) -> Self {
        // With more vCPUs than CPUs, one that spins would hold up one that has work.
        let idle_poll = platform.idle_poll() && count <= own.count();
        let floating = Self { count, sockets: 1, threads: 1, pinned: Vec::new(), idle_poll };
        // Among more CPUs than it asked for, a job cannot tell its own from another job's.
        let (pinned, threads) = if count == own.count() {
            (own.cores().flatten().copied().collect(), alike(own.cores().map(Vec::len)))
        } else if count as usize == own.cores().count() && !own.whole_node {
            (own.cores().map(|threads| threads[0]).collect(), Some(1))
        } else {
            return floating;
        };
        if !platform.pin_vcpus() {
            return floating;
        }
        // QEMU can describe only a regular machine.
        let is_regular = threads.and(alike(own.sockets.iter().map(Vec::len))).is_some();
        let sockets = if is_regular { own.sockets.len() as u32 } else { 1 };
        Self { sockets, threads: threads.unwrap_or(1), pinned, ..floating }
    }

    fn cores(&self) -> u32 {
        self.count / self.sockets / self.threads
    }

    /// The value of QEMU's `-smp`.
    pub fn option(&self) -> String {
        let Self { count, sockets, threads, .. } = *self;
        if (sockets, threads) == (1, 1) {
            return count.to_string();
        }
        format!("{count},sockets={sockets},cores={},threads={threads}", self.cores())
    }

    /// Hides a topology whose gaps would put some vCPU beyond the reach of plain interrupts.
    pub fn close_gaps(&mut self) {
        if self.need_extended_interrupts() && self.count <= LAST_PLAIN_APIC_ID + 1 {
            (self.sockets, self.threads) = (1, 1);
        }
    }

    /// Whether some vCPU is beyond the reach of plain interrupts. Each level of the topology has
    /// whole bits of an APIC id, so there are gaps.
    pub fn need_extended_interrupts(&self) -> bool {
        let (cores, threads) = (self.cores(), self.threads);
        let last_core = (self.sockets - 1) * cores.next_power_of_two() + cores - 1;
        last_core * threads.next_power_of_two() + threads - 1 > LAST_PLAIN_APIC_ID
    }
}

/// The size that all have, if they have the same.
fn alike(mut sizes: impl Iterator<Item = usize>) -> Option<u32> {
    let first = sizes.next()?;
    sizes.all(|size| size == first).then_some(first as u32)
}

#[cfg(test)]
mod tests {
    use teesched_common::procfs::parse_list;
    use teesched_common::site::Tee;

    use super::*;

    /// On two sockets of 96 cores, whose second threads are CPUs 192 to 383.
    fn plan(count: u32, allowed: &str) -> Vcpus {
        let own = Cpus::grouped(&parse_list(allowed), |cpu| (cpu % 192 / 96, cpu % 192));
        Vcpus::plan(&Platform { tee: Tee::SevSnp, ..Platform::default() }, count, &own)
    }

    #[test]
    fn the_guest_is_told_the_topology_that_it_is_pinned_to() {
        for (count, allowed, option, pinned) in [
            (4, "0-1,192-193", "4,sockets=1,cores=2,threads=2", &[0, 192, 1, 193][..]),
            (4, "95-96,287-288", "4,sockets=2,cores=1,threads=2", &[95, 287, 96, 288]),
            (2, "0-1,192-193", "2", &[0, 1]),
            (3, "0-1,192", "3", &[0, 192, 1]),
            (3, "94-96", "3", &[94, 95, 96]),
            (4, "0-383", "4", &[]),
        ] {
            let vcpus = plan(count, allowed);
            assert_eq!((vcpus.option().as_str(), &vcpus.pinned[..]), (option, pinned));
            assert!(vcpus.idle_poll);
        }
    }

    #[test]
    fn vcpus_that_share_cpus_neither_poll_nor_are_pinned() {
        let vcpus = plan(4, "0-1");
        assert!(!vcpus.idle_poll && vcpus.pinned.is_empty());
    }

    #[test]
    fn two_unbound_jobs_are_not_pinned_to_the_same_half_of_a_node() {
        let own =
            Cpus { whole_node: true, ..Cpus::grouped(&parse_list("0-7"), |cpu| (0, cpu % 4)) };
        let platform = Platform { tee: Tee::SevSnp, ..Platform::default() };
        assert_eq!([4, 8].map(|count| Vcpus::plan(&platform, count, &own).pinned.len()), [0, 8]);
    }

    #[test]
    fn gaps_count_towards_the_limit_of_plain_interrupts() {
        assert!(!plan(255, "0-383").need_extended_interrupts());
        assert!(plan(256, "0-383").need_extended_interrupts());
        assert!(!plan(192, "0-191").need_extended_interrupts());
        let own = Cpus::grouped(&parse_list("0-239"), |cpu| (cpu / 80, cpu / 2));
        let three_sockets =
            Vcpus::plan(&Platform { tee: Tee::Sev, ..Platform::default() }, 240, &own);
        assert!(three_sockets.need_extended_interrupts());
    }
}
