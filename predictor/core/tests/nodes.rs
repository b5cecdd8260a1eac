//! Decisions on jobs with several nodes.

use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use teesched_common::load::{Load, MemoryRules, Node, Partition, Reservation, Stock};
use teesched_common::site::Site;
use teesched_common::slurm::array::Array;
use teesched_common::slurm::layout::Layout;
use teesched_predictor::model::Model;
use teesched_predictor::policy::{Cluster, Offer, Placement, Reason, Request, decide};

const CPUS: u32 = 16;
const HOUR_S: f64 = 3600.0;

fn site() -> Site {
    let text = "[platform.snp]\ntee = \"sev-snp\"\npartition = \"snp\"\nkey_slot_gres = \"keys\"\n";
    Site::from_toml(text, Path::new("teesched.toml")).unwrap()
}

/// Idle nodes with so many CPUs, 4 GiB for each CPU and two key slots.
fn idle(cpus: &[u32]) -> Load {
    let stock = |size| Stock { size, free: size, asked: 0.0, work: 0.0 };
    let node = |(at, &cpus): (usize, &u32)| Node {
        name: format!("n{at}"),
        features: Vec::new(),
        down: false,
        stock: [f64::from(cpus), f64::from(cpus) * 4096.0, 2.0].map(stock).into(),
    };
    let partition = Partition {
        name: "snp".into(),
        state: "UP".into(),
        nodes: (0..cpus.len()).collect(),
        ..Partition::default()
    };
    Load {
        resources: ["cpus", "mem_mib", "keys"].map(String::from).into(),
        nodes: cpus.iter().enumerate().map(node).collect(),
        platforms: [("snp".into(), partition)].into(),
        ..Load::default()
    }
}

fn layout(min_nodes: u32, max_nodes: u32, tasks: u32) -> Layout {
    Layout { min_nodes, max_nodes, tasks, ..Layout::default() }
}

/// As the controller puts it.
fn request(layout: Layout, per_cpu_mib: u64, load: &Load) -> Request<'_> {
    let cpus = layout.tasks.max(1).saturating_mul(layout.task_cpus());
    Request {
        levels: vec!["restricted".into()],
        layout: Some(layout),
        cpus: Some(cpus),
        mem_mib: Some(per_cpu_mib.saturating_mul(cpus.into())),
        mem_per_cpu_mib: Some(per_cpu_mib),
        time_s: Some(HOUR_S),
        cluster: Cluster { load: Some(load), ..Cluster::default() },
        ..Request::default()
    }
}

fn answer(request: &Request) -> Result<Offer, Vec<Reason>> {
    let site = site();
    let choice = decide(&site, Model::shipped(), request).unwrap();
    let offer = choice.chosen().map(|(_, offer)| offer.clone());
    offer.ok_or_else(|| choice.candidates[0].reasons.clone())
}

fn nodes(layout: Layout, load: &Load) -> Result<(u32, u32), Vec<Reason>> {
    let spread = answer(&request(layout, 100, load))?.limits.footprint.spread;
    Ok((spread.fewest_nodes, spread.most_nodes))
}

fn wait_s(nodes: u32, load: &Load) -> f64 {
    let hour = Request { keep_time: true, ..request(layout(nodes, nodes, 0), 100, load) };
    answer(&hour).unwrap().wait_s.unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 1000, ..ProptestConfig::default() })]

    #[test]
    fn however_slurm_lays_the_tasks_out_each_node_has_its_memory_and_a_whole_overhead(
        fewest in 2..5u32,
        more in 0..3u32,
        spare in 0..20u32,
        cpus_per_task in 1..5u32,
        per_cpu_mib in 1..3500u64,
        max_per_cpu_mib in prop::option::of(3500..4096u64),
    ) {
        let room = CPUS / cpus_per_task;
        let tasks = (fewest + more + spare).min(fewest * room);
        let mut load = idle(&[CPUS; 8]);
        let memory = MemoryRules { max_per_cpu_mib, ..MemoryRules::default() };
        load.platforms.get_mut("snp").unwrap().memory = memory;
        let asked = Layout { cpus_per_task, ..layout(fewest, fewest + more, tasks) };
        let limits = match answer(&request(asked, per_cpu_mib, &load)) {
            Ok(offer) => offer.limits,
            Err(reasons) => {
                prop_assert!(max_per_cpu_mib.is_some() && per_cpu_mib > 2800, "{reasons:?}");
                return Ok(());
            }
        };
        let site = site();
        for nodes in fewest..=fewest + more {
            let leaves_enough = |own: &u32| (nodes - 1..=(nodes - 1) * room).contains(&(tasks - own));
            for own in (1..=room.min(tasks)).filter(leaves_enough) {
                let given = (own * cpus_per_task).max(limits.least_cpus.unwrap_or(0));
                let mib = limits.mem_per_cpu_mib.map(|mib| mib * u64::from(given)).or(limits.mem_mib).unwrap();
                let native_mib = per_cpu_mib * u64::from(own * cpus_per_task);
                prop_assert!(mib >= native_mib + site.platforms["snp"].overhead_mib(native_mib));
                prop_assert!(max_per_cpu_mib.is_none_or(|most| mib <= most * u64::from(given)));
            }
        }
    }
}

#[test]
fn a_job_gets_the_nodes_that_it_asks_for_or_the_fewest_that_hold_it() {
    let load = idle(&[CPUS; 100]);
    assert_eq!(nodes(layout(0, 0, 16), &load), Ok((1, 1)));
    assert_eq!(nodes(layout(0, 0, 33), &load), Ok((3, 3)));
    assert_eq!(nodes(layout(1, 8, 33), &load), Ok((3, 8)));
    assert_eq!(nodes(Layout { tasks_per_node: 4, ..layout(0, 0, 9) }, &load), Ok((3, 3)));
    assert_eq!(nodes(Layout { overcommit: true, ..layout(0, 0, 33) }, &load), Ok((1, 1)));
    assert_eq!(nodes(layout(2, 9, 0), &idle(&[CPUS; 4])), Ok((2, 4)));
    assert_eq!(nodes(layout(2, 2, 18), &idle(&[CPUS, 4])), Ok((2, 2)));
}

#[test]
fn the_limit_on_nodes_cuts_a_range_and_refuses_a_larger_job() {
    let load = idle(&[CPUS; 100]);
    assert_eq!(nodes(layout(64, 100, 0), &load), Ok((64, 64)));
    for asked in [layout(65, 65, 0), layout(0, 0, 64 * CPUS + 1)] {
        let reasons = nodes(asked, &load).unwrap_err();
        assert_eq!(reasons[0].to_string(), "65 nodes are over teesched's limit of 64");
    }
    let few = Reason::FewNodes { nodes: 3, has: 2 };
    assert_eq!(nodes(layout(3, 3, 0), &idle(&[CPUS; 2])), Err(vec![few]));
}

#[test]
fn a_job_that_would_outlive_a_node_has_only_one() {
    let load = idle(&[CPUS; 4]);
    let no_kill = |fewest| nodes(Layout { no_kill: true, ..layout(fewest, 4, 0) }, &load);
    assert_eq!((no_kill(1), no_kill(2)), (Ok((1, 1)), Err(vec![Reason::NoKill])));
}

#[test]
fn a_job_waits_for_the_last_of_its_nodes_to_have_a_key_slot() {
    let mut load = idle(&[CPUS; 3]);
    load.nodes[2].stock[2] = Stock { size: 2.0, free: 0.0, asked: 0.0, work: 6.0 * HOUR_S };
    assert_eq!([2, 3].map(|nodes| wait_s(nodes, &load).round() as u32), [0, 3 * 3600]);
}

#[test]
fn a_job_waits_until_enough_nodes_are_clear_of_reservations_at_once() {
    let mut load = idle(&[CPUS; 3]);
    for (node, start, end) in [(0, 0.0, 5.0), (1, 5.5, 9.0)] {
        let [start, end] = [start, end].map(|hours| hours * HOUR_S);
        let taken =
            Reservation { start, end, nodes: vec![node], confines: true, whole_nodes: true };
        load.reservations.insert(node.to_string(), taken);
    }
    assert_eq!([2, 3].map(|nodes| wait_s(nodes, &load).round() as u32), [0, 9 * 3600]);
}

#[test]
fn a_routed_job_takes_a_key_slot_on_each_node_from_those_that_follow() {
    let mut load = idle(&[CPUS; 3]);
    let waits = [(); 3].map(|()| {
        let offer = answer(&request(layout(3, 3, 0), 100, &load)).unwrap();
        offer.booking.unwrap().add_to(&mut load);
        offer.wait_s.unwrap() > HOUR_S
    });
    assert_eq!(waits, [false, false, true]);
}

#[test]
fn an_arrays_tasks_take_turns_at_the_nodes() {
    let load = idle(&[CPUS; 3]);
    let waits = |tasks| {
        let placement =
            Placement { array: Some(Array { tasks, at_once: tasks }), ..Placement::default() };
        let request = Request { placement, ..request(layout(2, 2, 0), 100, &load) };
        answer(&request).unwrap().wait_s.unwrap() > HOUR_S
    };
    assert_eq!([3, 4].map(waits), [false, true]);
}

#[test]
fn an_srun_takes_one_key_slot_on_a_node_and_an_salloc_one_for_each_task_there() {
    let load = idle(&[CPUS; 3]);
    let slots = |has_steps| {
        let request = Request { tasks: Some(4), has_steps, ..request(layout(3, 3, 4), 100, &load) };
        answer(&request).unwrap().limits.launchers
    };
    assert_eq!([false, true].map(slots), [1, 2]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn no_layout_that_a_client_can_send_gets_past_the_limit(
        counts in prop::array::uniform6(prop_oneof![Just(0), 1..4u32, 1..200u32, Just(u32::MAX)]),
        [overcommit, no_kill, spreads, exclusive] in any::<[bool; 4]>(),
        per_cpu_mib in prop_oneof![0..5000u64, Just(u64::MAX)],
        load in prop::sample::select(vec![0, 3, 100]).prop_map(|nodes| idle(&vec![CPUS; nodes])),
    ) {
        let [min_nodes, max_nodes, tasks, tasks_per_node, cpus_per_task, node_cpus] = counts;
        let asked = Layout {
            tasks_per_node, cpus_per_task, node_cpus, overcommit, no_kill, spreads,
            ..layout(min_nodes, max_nodes, tasks)
        };
        let job = Request { exclusive, ..request(asked, per_cpu_mib, &load) };
        for job in [Request { cluster: Cluster::default(), ..job.clone() }, job] {
            if let Ok(offer) = answer(&job) {
                let spread = offer.limits.footprint.spread;
                prop_assert!((min_nodes.max(1)..=spread.most_nodes).contains(&spread.fewest_nodes));
                prop_assert!(spread.most_nodes <= 64 && (spread.most_nodes == 1 || !no_kill));
            }
        }
    }
}
