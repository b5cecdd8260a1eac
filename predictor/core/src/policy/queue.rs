//! Which of a platform's nodes could run a job, and how long it would wait for them.
//!
//! The wait is rough: it leaves out priority, fair share and backfill.

use teesched_common::load::{Load, Node, Stock};
use teesched_common::site::Platform;
use teesched_common::slurm::array::Array;

use super::constraint::needed_features;
use super::{Limits, Reason, Request};

/// The nodes that a job may use on one platform.
pub(super) struct Queue<'a> {
    load: &'a Load,
    nodes: Vec<usize>,
}

/// A job's share of the queue.
#[derive(Debug, Clone)]
pub struct Booking {
    nodes: Vec<usize>,
    /// Each resource's place in a node's stock, and how much one task takes.
    needs: Vec<(usize, f64)>,
    array: Array,
    run_s: f64,
    /// How many of an array's tasks would run one after another.
    pub(super) turns: f64,
}

impl Booking {
    /// Counts the job as waiting, so that those who follow it see a longer queue.
    pub fn add_to(&self, load: &mut Load) {
        let share = 1.0 / self.nodes.len() as f64;
        for &node in &self.nodes {
            for &(resource, amount) in &self.needs {
                let stock = &mut load.nodes[node].stock[resource];
                stock.asked += share * amount * f64::from(self.array.at_once);
                stock.work += share * amount * f64::from(self.array.tasks) * self.run_s;
            }
        }
    }
}

impl<'a> Queue<'a> {
    /// `None` without a snapshot, or with a reason if no node is left.
    pub fn of(
        platform: &Platform,
        request: &Request<'a>,
        reasons: &mut Vec<Reason>,
    ) -> Option<Self> {
        let load = request.cluster.load?;
        let mut queue = Self { load, nodes: load.partition(platform)?.nodes.clone() };
        let placement = &request.placement;
        // One that is newer than the snapshot could have any node.
        let in_reservation = |at: usize, name: &&str| {
            let known = load.reservations.get(*name);
            known.is_none_or(|r| !r.confines || r.nodes.binary_search(&at).is_ok())
        };
        let features = request.constraint.map(needed_features).unwrap_or_default();
        let is_in = |names: &[&str], node: &Node| names.binary_search(&node.name.as_str()).is_ok();
        let fault = (queue.keep(Reason::Reservation, |at, _| {
            let names = &placement.reservations;
            names.is_empty() || names.iter().any(|name| in_reservation(at, name))
        }))
        .or_else(|| {
            queue.keep(Reason::NamedNodes, |_, node| {
                (placement.nodes.is_empty() || is_in(&placement.nodes, node))
                    && !is_in(&placement.excluded, node)
            })
        })
        .or_else(|| {
            queue.keep(Reason::Features, |_, node| {
                features.iter().all(|wanted| node.features.iter().any(|own| own == wanted))
            })
        });
        let found = fault.is_none().then_some(queue);
        reasons.extend(fault);
        found
    }

    /// Drops the nodes that fail `test`, and gives `reason` if that was all of them.
    fn keep(&mut self, reason: Reason, test: impl Fn(usize, &Node) -> bool) -> Option<Reason> {
        let had_any = !self.nodes.is_empty();
        self.nodes.retain(|&at| test(at, &self.load.nodes[at]));
        (had_any && self.nodes.is_empty()).then_some(reason)
    }

    fn resource(&self, name: &str) -> Option<usize> {
        self.load.resources.iter().position(|known| known == name)
    }

    fn stocks(&self, resource: usize) -> impl Iterator<Item = &Stock> {
        self.nodes.iter().map(move |&at| &self.load.nodes[at].stock[resource])
    }

    /// The most of a resource that one node has.
    pub fn largest(&self, name: &str) -> Option<f64> {
        self.stocks(self.resource(name)?).map(|stock| stock.size).reduce(f64::max)
    }

    /// The wait of a job that takes `run_s`. `None`, with a reason, if no node can run it.
    pub fn join(
        mut self,
        platform: &Platform,
        request: &Request,
        limits: &Limits,
        run_s: f64,
        reasons: &mut Vec<Reason>,
    ) -> Option<(f64, Booking)> {
        let mem_mib = limits.mem_mib.map(|mib| mib as f64).or_else(|| self.largest("mem_mib"));
        let needs: Vec<(usize, f64)> =
            [("cpus", f64::from(limits.cpus)), ("mem_mib", mem_mib.unwrap_or(0.0))]
                .into_iter()
                .chain(limits.gres(platform).map(|(name, count)| (name, count as f64)))
                .filter_map(|(name, amount)| Some((self.resource(name)?, amount)))
                .filter(|(_, amount)| *amount > 0.0)
                .collect();
        let holds = |node: &Node| needs.iter().all(|&(at, amount)| amount <= node.stock[at].size);
        // A job that takes a whole node is sized for the largest, but is content with a smaller one.
        let may_shrink = (request.exclusive || limits.mem_mib.is_none())
            && needs.iter().all(|&(at, amount)| self.stocks(at).any(|stock| amount <= stock.size));
        let fits = |_, node: &Node| may_shrink || holds(node);
        let too_large = Reason::NodeSize { cpus: limits.cpus, mib: limits.mem_mib.unwrap_or(0) };
        let fault = self.keep(too_large, fits).or_else(|| self.keep(Reason::Down, |_, n| !n.down));
        if fault.is_some() || self.nodes.is_empty() {
            reasons.push(fault.unwrap_or(Reason::Down));
            return None;
        }
        let placement = &request.placement;
        let array = placement.array.unwrap_or(Array { tasks: 1, at_once: 1 });
        let queued_s = self.backlog_s(&needs).max(placement.begin_s);
        let start_s = self.around_reservations(request, limits, queued_s);
        let turns =
            (f64::from(array.tasks) / self.room_for(&needs).min(array.at_once.into())).ceil();
        let wait_s = start_s - placement.begin_s + (turns - 1.0) * run_s;
        // A profile is its user's to edit, so others wait for no more than Slurm would give the job.
        let run_s = limits.time_limit_min.map_or(run_s, |limit| run_s.min(f64::from(limit) * 60.0));
        Some((wait_s, Booking { nodes: self.nodes, needs, array, run_s, turns }))
    }

    /// How many such jobs the idle platform would hold.
    fn room_for(&self, needs: &[(usize, f64)]) -> f64 {
        let on = |&at: &usize| {
            let stock = &self.load.nodes[at].stock;
            let counts = needs.iter().map(|&(resource, amount)| stock[resource].size / amount);
            counts.fold(f64::INFINITY, f64::min).floor().max(1.0)
        };
        self.nodes.iter().map(on).sum()
    }

    /// Nothing if the job fits now, beside those that wait. Otherwise the time that the scarcest
    /// resource needs for the work that it has.
    fn backlog_s(&self, needs: &[(usize, f64)]) -> f64 {
        let is_free = |&at: &usize| {
            let stock = &self.load.nodes[at].stock;
            needs
                .iter()
                .all(|&(resource, amount)| stock[resource].free >= amount.min(stock[resource].size))
        };
        let (mut has_room, mut longest_s) = (self.nodes.iter().any(is_free), 0.0f64);
        for &(resource, amount) in needs {
            let (mut size, mut spare, mut work) = (0.0, 0.0, 0.0);
            for stock in self.stocks(resource) {
                size += stock.size;
                spare += stock.free - stock.asked;
                work += stock.work;
            }
            // Shares of a job do not add up to exactly one.
            has_room &= spare + 1e-6 >= amount;
            longest_s = longest_s.max(if size > 0.0 { work / size } else { 0.0 });
        }
        if has_room { 0.0 } else { longest_s }
    }

    /// The first start from `earliest_s` on that is within the job's reservation, or else at which
    /// a node is clear of other people's for the whole time limit.
    fn around_reservations(&self, request: &Request, limits: &Limits, earliest_s: f64) -> f64 {
        let (now, all) = (request.cluster.now, &self.load.reservations);
        let own = request.placement.reservations.iter().filter_map(|name| all.get(*name));
        if !request.placement.reservations.is_empty() {
            return own.map(|r| r.start - now).reduce(f64::min).unwrap_or(0.0).max(earliest_s);
        }
        let minutes = limits.least_time_min.or(limits.time_limit_min);
        let length_s = minutes.map_or(f64::INFINITY, |minutes| f64::from(minutes) * 60.0);
        let on = |at: &usize| {
            let mut start = now + earliest_s;
            while let Some(in_the_way) = all.values().find(|r| {
                let overlaps = r.start < start + length_s && start < r.end;
                r.whole_nodes && overlaps && r.nodes.binary_search(at).is_ok()
            }) {
                start = in_the_way.end;
            }
            start - now
        };
        if all.is_empty() { earliest_s } else { self.nodes.iter().map(on).fold(f64::MAX, f64::min) }
    }
}
