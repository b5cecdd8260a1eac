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
    /// Those outside `--nodelist`, which serve a job that needs more than it names.
    others: Vec<usize>,
}

/// A job's share of the queue.
#[derive(Debug, Clone)]
pub struct Booking {
    nodes: Vec<usize>,
    /// Each resource's place in a node's stock, and how much one task of an array takes
    /// on all of its nodes.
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
        let mut queue =
            Self { load, nodes: load.partition(platform)?.nodes.clone(), others: Vec::new() };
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
            let is_allowed = |node: &Node| !is_in(&placement.excluded, node);
            let is_named =
                |node: &Node| placement.nodes.is_empty() || is_in(&placement.nodes, node);
            let is_other = |&at: &usize| !is_named(&load.nodes[at]) && is_allowed(&load.nodes[at]);
            let others = queue.nodes.iter().copied().filter(is_other).collect();
            let fault =
                queue.keep(Reason::NamedNodes, |_, node| is_named(node) && is_allowed(node));
            queue.others = others;
            fault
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
        self.others.retain(|&at| test(at, &self.load.nodes[at]));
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

    pub fn smallest(&self, name: &str) -> Option<f64> {
        self.stocks(self.resource(name)?).map(|stock| stock.size).reduce(f64::min)
    }

    pub fn count(&self) -> u32 {
        (self.nodes.len() + self.others.len()) as u32
    }

    /// Keeps the nodes that are up and that `fit`, or gives the reason why they are too few.
    fn keep_enough(
        &mut self,
        wanted: u32,
        named: usize,
        too_large: Reason,
        fit: impl Fn(usize, &Node) -> bool,
    ) -> Option<Reason> {
        // Slurm gives the job every node that it names, unless it asks for fewer.
        let required = if wanted as usize >= named { named } else { 0 };
        if wanted as usize <= named {
            self.others.clear();
        }
        let is_short = |queue: &Self| queue.nodes.len() < required || queue.count() < wanted;
        if self.nodes.len() < required {
            return Some(Reason::NamedNodes);
        }
        if self.count() > 0 && is_short(self) {
            return Some(Reason::FewNodes { nodes: wanted, has: self.count() });
        }
        let none_fits = self.keep(too_large.clone(), fit).is_some();
        if none_fits || (self.count() > 0 && is_short(self)) {
            return Some(if none_fits || self.nodes.len() < required {
                too_large
            } else {
                Reason::FewNodes { nodes: wanted, has: self.count() }
            });
        }
        self.keep(Reason::Down, |_, node| !node.down);
        if is_short(self) {
            let up = self
                .count()
                .min(wanted.saturating_sub(required.saturating_sub(self.nodes.len()) as u32));
            return Some(if up == 0 { Reason::Down } else { Reason::FewUp { nodes: wanted, up } });
        }
        self.nodes.append(&mut self.others);
        None
    }

    /// The wait of a job that takes `run_s`. `None`, with a reason, if too few nodes can run it.
    pub fn join(
        mut self,
        platform: &Platform,
        request: &Request,
        limits: &Limits,
        run_s: f64,
        reasons: &mut Vec<Reason>,
    ) -> Option<(f64, Booking)> {
        // A range starts as soon as its fewest nodes are free. Each is taken to get an even share.
        let nodes = limits.footprint.spread.fewest_nodes;
        let cpus = limits.all_cpus.div_ceil(nodes);
        let own_mib = limits.all_mem_mib.map(|mib| mib.div_ceil(nodes.into()));
        let mem_mib = own_mib.map(|mib| mib as f64).or_else(|| self.largest("mem_mib"));
        let mut needs: Vec<(usize, f64)> =
            [("cpus", f64::from(cpus)), ("mem_mib", mem_mib.unwrap_or(0.0))]
                .into_iter()
                .chain(limits.gres(platform).map(|(name, count)| (name, count as f64)))
                .filter_map(|(name, amount)| Some((self.resource(name)?, amount)))
                .filter(|(_, amount)| *amount > 0.0)
                .collect();
        // Where Slurm chooses the layout, a node that is too small for an even share gets less.
        let least = limits.least_cpus.unwrap_or(limits.footprint.spread.least_cpus).min(cpus);
        let share = |at: usize| match self.load.resources[at].as_str() {
            "cpus" => f64::from(least) / f64::from(cpus),
            "mem_mib" if limits.mem_per_cpu_mib.is_some() => f64::from(least) / f64::from(cpus),
            _ => 1.0,
        };
        let least: Vec<_> =
            needs.iter().map(|&(at, all)| (at, (all * share(at)).floor())).collect();
        let holds = |node: &Node| least.iter().all(|&(at, amount)| amount <= node.stock[at].size);
        let one_holds =
            needs.iter().all(|&(at, amount)| self.stocks(at).any(|stock| amount <= stock.size));
        // A job that takes a whole node is sized for the largest, but is content with a smaller one.
        let may_shrink = request.exclusive || limits.mem_mib.is_none();
        let fits = |_, node: &Node| one_holds && (may_shrink || holds(node));
        let too_large = Reason::NodeSize { cpus, mib: own_mib.unwrap_or(0) };
        let placement = &request.placement;
        if let Some(fault) = self.keep_enough(nodes, placement.nodes.len(), too_large, fits) {
            reasons.push(fault);
            return None;
        }
        let array = placement.array.unwrap_or(Array { tasks: 1, at_once: 1 });
        let queued_s = self.backlog_s(&needs, nodes).max(placement.begin_s);
        let start_s = self.around_reservations(request, limits, nodes, queued_s);
        let turns = (f64::from(array.tasks)
            / self.room_for(&needs, nodes).min(array.at_once.into()))
        .ceil();
        let wait_s = start_s - placement.begin_s + (turns - 1.0) * run_s;
        // A profile is its user's to edit, so others wait for no more than Slurm would give the job.
        let run_s = limits.time_limit_min.map_or(run_s, |limit| run_s.min(f64::from(limit) * 60.0));
        for (_, amount) in &mut needs {
            *amount *= f64::from(nodes);
        }
        Some((wait_s, Booking { nodes: self.nodes, needs, array, run_s, turns }))
    }

    /// How many such jobs the idle platform would hold.
    fn room_for(&self, needs: &[(usize, f64)], nodes: u32) -> f64 {
        let on = |&at: &usize| {
            let stock = &self.load.nodes[at].stock;
            let counts = needs.iter().map(|&(resource, amount)| stock[resource].size / amount);
            counts.fold(f64::INFINITY, f64::min).floor().max(1.0)
        };
        (self.nodes.iter().map(on).sum::<f64>() / f64::from(nodes)).floor().max(1.0)
    }

    /// Nothing if the job fits now, beside those that wait. Otherwise the time that the scarcest
    /// resource needs for the work that it has, or that the last of the job's nodes needs for its own.
    fn backlog_s(&self, needs: &[(usize, f64)], nodes: u32) -> f64 {
        let is_free = |&at: &usize| {
            let stock = &self.load.nodes[at].stock;
            needs
                .iter()
                .all(|&(resource, amount)| stock[resource].free >= amount.min(stock[resource].size))
        };
        let (mut has_room, mut longest_s) =
            (self.nodes.iter().filter(|at| is_free(at)).nth(nodes as usize - 1).is_some(), 0.0f64);
        for &(resource, amount) in needs {
            let (mut size, mut spare, mut work) = (0.0, 0.0, 0.0);
            for stock in self.stocks(resource) {
                size += stock.size;
                spare += stock.free - stock.asked;
                work += stock.work;
            }
            // Shares of a job do not add up to exactly one.
            has_room &= spare + 1e-6 >= amount * f64::from(nodes);
            longest_s = longest_s.max(if size > 0.0 { work / size } else { 0.0 });
        }
        let own_s = |at: &usize| {
            let stocks = needs.iter().map(|&(resource, _)| self.load.nodes[*at].stock[resource]);
            let busy = stocks.filter(|stock| stock.size > 0.0 && !is_free(at));
            busy.map(|stock| stock.work / stock.size).fold(0.0, f64::max)
        };
        match nodes {
            _ if has_room => 0.0,
            1 => longest_s,
            _ => longest_s.max(self.last_of(nodes, own_s)),
        }
    }

    /// When so many nodes are ready, from the `time` of each.
    fn last_of(&self, nodes: u32, time: impl Fn(&usize) -> f64) -> f64 {
        if nodes == 1 {
            return self.nodes.iter().map(time).fold(f64::MAX, f64::min);
        }
        let mut times: Vec<f64> = self.nodes.iter().map(time).collect();
        *times.select_nth_unstable_by(nodes as usize - 1, f64::total_cmp).1
    }

    /// The first start from `earliest_s` on that is within the job's reservation, or else at which
    /// enough nodes are clear of other people's for the whole time limit.
    fn around_reservations(
        &self,
        request: &Request,
        limits: &Limits,
        nodes: u32,
        earliest_s: f64,
    ) -> f64 {
        let (now, all) = (request.cluster.now, &self.load.reservations);
        let own = request.placement.reservations.iter().filter_map(|name| all.get(*name));
        if !request.placement.reservations.is_empty() {
            return own.map(|r| r.start - now).reduce(f64::min).unwrap_or(0.0).max(earliest_s);
        }
        let minutes = limits.least_time_min.or(limits.time_limit_min);
        let length_s = minutes.map_or(f64::INFINITY, |minutes| f64::from(minutes) * 60.0);
        let on = |at: &usize, mut start: f64| {
            while let Some(in_the_way) = all.values().find(|r| {
                let overlaps = r.start < start + length_s && start < r.end;
                r.whole_nodes && overlaps && r.nodes.binary_search(at).is_ok()
            }) {
                start = in_the_way.end;
            }
            start
        };
        if all.is_empty() {
            return earliest_s;
        }
        // A node that was clear earlier may not be once the last one is. Each round ends at the end
        // of a later reservation.
        let mut start = now + earliest_s;
        loop {
            let next = self.last_of(nodes, |at| on(at, start));
            if nodes == 1 || next <= start || !next.is_finite() {
                return next - now;
            }
            start = next;
        }
    }
}
