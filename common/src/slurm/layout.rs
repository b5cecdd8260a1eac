//! A job's nodes and tasks, and the ways in which Slurm may lay the tasks out.

/// What Slurm is asked for. A number is 0 where it is not given.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Layout {
    /// The ends of `--nodes`.
    pub min_nodes: u32,
    pub max_nodes: u32,
    /// How many different nodes `--nodelist` has.
    pub named_nodes: u32,
    pub tasks: u32,
    /// Beside `tasks`, it is only the most.
    pub tasks_per_node: u32,
    pub cpus_per_task: u32,
    /// `--mincpus`.
    pub node_cpus: u32,
    pub overcommit: bool,
    pub no_kill: bool,
    /// `--spread-job`.
    pub spreads: bool,
}

/// How many nodes a job may get, and how many CPUs on each. Slurm chooses when the job starts, and
/// often fills the first nodes and leaves one task for the last.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Spread {
    pub fewest_nodes: u32,
    pub most_nodes: u32,
    pub least_cpus: u32,
    pub most_cpus: u32,
    /// On all of the fewest nodes.
    pub all_cpus: u32,
}

impl Spread {
    pub fn even(nodes: u32, cpus: u32) -> Self {
        Self {
            fewest_nodes: nodes,
            most_nodes: nodes,
            least_cpus: cpus,
            most_cpus: cpus,
            all_cpus: cpus.saturating_mul(nodes),
        }
    }

    /// Some node has at least so many.
    pub fn mean_cpus(&self) -> u32 {
        self.all_cpus.div_ceil(self.fewest_nodes)
    }
}

impl Layout {
    pub fn task_cpus(&self) -> u32 {
        self.cpus_per_task.max(1)
    }

    /// The fewest and the most nodes, where one has `room` for so many tasks. Without `--nodes`, a
    /// job gets the fewest that hold it, unless it asks to be spread.
    pub fn nodes(&self, room: Option<u32>) -> (u32, u32) {
        let each = self.most_tasks(room.filter(|_| !self.overcommit));
        let needed = self.tasks.div_ceil(each).max(self.min_nodes).max(1);
        if self.max_nodes == 0 {
            let nodes = needed.max(self.named_nodes);
            return (nodes, if self.spreads { nodes.max(self.tasks) } else { nodes });
        }
        let most = self.max_nodes.max(self.min_nodes);
        (needed.min(most), most)
    }

    fn most_tasks(&self, room: Option<u32>) -> u32 {
        let limits = [Some(self.tasks_per_node), room].into_iter().flatten();
        limits.filter(|&tasks| tasks > 0).min().unwrap_or(u32::MAX)
    }

    /// The least and the most tasks on one of these nodes.
    pub fn tasks_on(&self, (fewest, most): (u32, u32), room: Option<u32>) -> (u32, u32) {
        if self.tasks == 0 {
            return (self.tasks_per_node.max(1), self.tasks_per_node.max(1));
        }
        let busiest = (self.tasks.saturating_sub(fewest - 1))
            .min(self.most_tasks(room.filter(|_| !self.overcommit)))
            .max(self.tasks.div_ceil(fewest));
        (self.tasks.saturating_sub(busiest.saturating_mul(most - 1)).max(1), busiest)
    }

    pub fn spread(&self, nodes: (u32, u32), room: Option<u32>) -> Spread {
        let cpus = |tasks: u32| {
            let tasks = if self.overcommit { 1 } else { tasks };
            tasks.saturating_mul(self.task_cpus()).max(self.node_cpus)
        };
        let (least, most) = self.tasks_on(nodes, room);
        // Slurm may give a node CPUs for `tasks_per_node`, however few tasks it has.
        let most = most.max(self.tasks_per_node.min(room.unwrap_or(u32::MAX)));
        Spread {
            fewest_nodes: nodes.0,
            most_nodes: nodes.1,
            least_cpus: cpus(least),
            most_cpus: cpus(most),
            all_cpus: cpus(self.tasks).max(cpus(least).saturating_mul(nodes.0)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_layout_bounds_the_nodes_and_the_cpus_of_each() {
        let of = |[min_nodes, max_nodes, tasks, tasks_per_node]: [u32; 4], room| {
            let asked = Layout { min_nodes, max_nodes, tasks, tasks_per_node, ..Layout::default() };
            let layout = Layout { cpus_per_task: 2, ..asked };
            let got = layout.spread(layout.nodes(room), room);
            [got.fewest_nodes, got.most_nodes, got.least_cpus, got.most_cpus, got.all_cpus]
        };
        assert_eq!(of([3, 3, 7, 0], Some(4)), [3, 3, 2, 8, 14]);
        assert_eq!(of([3, 3, 7, 0], None), [3, 3, 2, 10, 14]);
        assert_eq!(of([0, 0, 10, 0], Some(4)), [3, 3, 4, 8, 20]);
        assert_eq!(of([0, 0, 4, 0], Some(4)), [1, 1, 8, 8, 8]);
        assert_eq!(of([1, 4, 8, 0], Some(4)), [2, 4, 2, 8, 16]);
        assert_eq!(of([2, 4, 0, 3], Some(4)), [2, 4, 6, 6, 12]);
        assert_eq!(of([0, 0, 5, 2], Some(4)), [3, 3, 2, 4, 10]);
        assert_eq!(of([2, 2, 3, 4], Some(4)), [2, 2, 2, 8, 6]);
        // More than fits is left for the limits to refuse.
        assert_eq!(of([2, 2, 10, 0], Some(4)), [2, 2, 10, 10, 20]);
    }
}
