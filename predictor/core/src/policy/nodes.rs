//! How many of a platform's nodes a job gets, and what it has on each.

use std::borrow::Cow;

use teesched_common::site::{Platform, Requirement, Site};
use teesched_common::slurm::layout::{Layout, Spread};

use super::queue::Queue;
use super::rules::{self, Rules};
use super::{Limits, Reason, Request};

/// A platform's largest node, as far as it is known.
#[derive(Debug, Clone, Copy)]
pub(super) struct Node {
    pub cpus: Option<u32>,
    /// The most that Slurm would give a job there, with the platform's share.
    pub mem_mib: Option<u64>,
}

impl Node {
    pub fn of(platform: &Platform, rules: &Rules, queue: Option<&Queue>) -> Self {
        let largest = |resource| queue.and_then(|queue| queue.largest(resource));
        let cpus = largest("cpus").map(|cpus| cpus as u32).or(platform.max_cpus);
        let by_cpus = rules.memory.max_per_cpu_mib.zip(cpus);
        let by_cpus = by_cpus.map(|(mib, cpus)| mib.saturating_mul(cpus.into()));
        let all = [platform.max_mem_mib, largest("mem_mib").map(|mib| mib as u64), by_cpus];
        Self { cpus, mem_mib: all.into_iter().flatten().min() }
    }
}

/// A job on one platform's nodes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Footprint {
    pub spread: Spread,
    /// Whether Slurm cannot give a node more than the spread's most CPUs. It can if they rest on
    /// `max_cpus` alone, since a node may be larger.
    pub(super) is_bounded: bool,
    /// What the busiest node is expected to have. Memory may hold it below the most.
    cpus: Option<u32>,
    tasks: Option<u32>,
}

impl Footprint {
    /// An error if the platform cannot give the job its number of nodes.
    pub(super) fn of(
        platform: &Platform,
        request: &Request,
        requirement: &Requirement,
        rules: &Rules,
        queue: Option<&Queue>,
        node: Node,
    ) -> Result<Self, Reason> {
        let layout = request.layout.unwrap_or(Layout {
            min_nodes: request.nodes,
            cpus_per_task: request.cpus.unwrap_or(0),
            ..Layout::default()
        });
        // As it is natively, with no overhead: a script for one node must not be split over two.
        let by_cpus = node.cpus.map(|cpus| cpus / layout.task_cpus());
        let task_mib =
            request.mem_per_cpu_mib.unwrap_or(0).saturating_mul(layout.task_cpus().into());
        let by_memory = queue
            .filter(|_| task_mib > 0)
            .and_then(|queue| queue.largest("mem_mib"))
            .map(|mib| (mib / task_mib as f64) as u32);
        let room = by_cpus.into_iter().chain(by_memory).min();
        let nodes = if platform.links_nodes() && !requirement.is_sealed() {
            let (fewest, most) = within(layout.nodes(room), rules, queue)?;
            (fewest, if layout.no_kill { fewest } else { most })
        } else if layout.nodes(None).0 > 1 {
            return Err(Reason::OneNode { sealed: requirement.is_sealed() });
        } else {
            within((1, 1), rules, queue)?
        };
        if nodes.1 == 1 {
            let whole = node.cpus.filter(|_| request.exclusive);
            let shared = (layout.overcommit && !requirement.is_sealed())
                .then(|| layout.spread(nodes, None).most_cpus);
            let cpus = shared.or(request.cpus).max(whole);
            let spread = Spread::even(1, cpus.unwrap_or(1).max(1));
            return Ok(Self { spread, is_bounded: true, cpus, tasks: request.tasks });
        }
        if layout.no_kill {
            return Err(Reason::NoKill);
        }
        let mut spread = layout.spread(nodes, by_cpus);
        let mut cpus = layout.spread(nodes, room).most_cpus;
        if let Some(largest) = node.cpus.filter(|_| request.exclusive) {
            let smallest = queue.and_then(|queue| queue.smallest("cpus"));
            spread.least_cpus = spread.least_cpus.max(smallest.map_or(largest, |cpus| cpus as u32));
            spread.most_cpus = spread.most_cpus.max(largest);
            spread.all_cpus = spread.all_cpus.max(spread.least_cpus.saturating_mul(nodes.0));
            cpus = spread.most_cpus;
        }
        let is_known = request.cpus.is_some() || request.exclusive;
        Ok(Self {
            spread,
            is_bounded: queue.is_some()
                || (!request.exclusive && spread == layout.spread(nodes, None)),
            cpus: is_known.then_some(cpus),
            tasks: request.tasks.map(|_| layout.tasks_on(nodes, room).1),
        })
    }
}

/// The job's nodes before a platform is chosen. Only its profile is judged by them.
pub(super) fn likely(site: &Site, request: &Request, requirement: &Requirement) -> u32 {
    let may_spread = |layout: Layout| layout.nodes(Some(1)).1 > 1;
    if request.profile.is_none() || !request.layout.is_some_and(may_spread) {
        return request.nodes;
    }
    let is_open = |platform: &&Platform| {
        platform.links_nodes()
            && request.platform.is_none_or(|name| name == platform.name)
            && requirement.missing_from(platform).next().is_none()
    };
    let on = |platform: &Platform| {
        let rules = rules::apply(platform, request, &mut Vec::new());
        let queue = Queue::of(platform, request, &mut Vec::new());
        let node = Node::of(platform, &rules, queue.as_ref());
        Footprint::of(platform, request, requirement, &rules, queue.as_ref(), node).ok()
    };
    let footprints = site.platforms.values().filter(is_open).filter_map(on);
    footprints.map(|footprint| footprint.spread.most_nodes).min().unwrap_or(1)
}

/// A range of nodes, cut to what the job may have.
fn within(
    (fewest, most): (u32, u32),
    rules: &Rules,
    queue: Option<&Queue>,
) -> Result<(u32, u32), Reason> {
    let (limit, whose) = rules.nodes;
    if most < rules.min_nodes {
        return Err(Reason::MinNodes { least: rules.min_nodes });
    }
    let fewest = fewest.max(rules.min_nodes);
    if fewest > limit {
        return Err(Reason::MaxNodes { nodes: fewest, limit, whose });
    }
    let present = queue.map_or(u32::MAX, Queue::count);
    Ok((fewest, most.min(limit).min(present).max(fewest)))
}

impl Request<'_> {
    /// The layout with a fixed number of nodes, if a range will not do. Slurm would count tasks
    /// from CPUs that are added, so it must be told a number of tasks, which suits one of nodes.
    pub(super) fn narrowed(&self, limits: &Limits) -> Option<Layout> {
        let Spread { fewest_nodes, most_nodes, .. } = limits.footprint.spread;
        let is_needed = fewest_nodes < most_nodes && limits.added_cpus > 0 && !self.exclusive;
        let layout =
            self.layout.filter(|own| is_needed && own.tasks.max(own.tasks_per_node) == 0)?;
        Some(Layout { min_nodes: fewest_nodes, max_nodes: fewest_nodes, ..layout })
    }

    /// The request as the job's busiest node has it.
    pub fn on(&self, footprint: &Footprint) -> Cow<'_, Self> {
        let Footprint { spread, cpus, tasks, .. } = *footprint;
        if (spread.most_nodes, cpus, tasks) == (self.nodes.max(1), self.cpus, self.tasks) {
            return Cow::Borrowed(self);
        }
        let total =
            self.mem_per_cpu_mib.zip(cpus).map(|(mib, cpus)| mib.saturating_mul(cpus.into()));
        let (nodes, mem_mib) = (spread.most_nodes, total.or(self.mem_mib));
        Cow::Owned(Self { mem_mib, cpus, nodes, tasks, ..self.clone() })
    }
}
