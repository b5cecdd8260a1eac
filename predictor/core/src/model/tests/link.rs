use super::*;
use teesched_common::profile::{Crossing, Traffic};

/// Eight ranks for ten seconds, of which a quarter cross two nodes.
fn talking(messages: u64, bytes: u64) -> Profile {
    let at = |nodes, part| Crossing { nodes, messages: messages / part, bytes: bytes / part };
    let across = vec![at(2, 4), at(8, 1)];
    Profile {
        traffic: Some(Traffic { ranks: Some(8), across, uncounted: None }),
        machine: Machine { cpus: Some(8), ..Machine::default() },
        ..sample(10.0)
    }
}

fn snp() -> Platform {
    Platform::reference(Tee::SevSnp)
}

fn linked(model: &Model, profile: &Profile, nodes: u32) -> (f64, Prediction) {
    let on = |nodes| model.predict(&snp(), &Workload { nodes, ..profiled(profile) }).unwrap();
    (on(nodes).slowdown - on(1).slowdown, on(nodes))
}

fn calibrated(has_rdma: bool, emulated: bool) -> Model {
    let network = |round_trip_s| json!({"round_trip_s": round_trip_s, "gbit": 10});
    let link = json!({"inside": network(2e-3), "native": network(1e-3), "has_rdma": has_rdma});
    let own = json!({"platform": snp().name, "tee": "sev-snp", "emulated": emulated, "link": link});
    edited(|model| model["links"] = json!([own])).unwrap()
}

#[test]
fn the_link_costs_the_messages_and_bytes_that_cross() {
    let extra = |profile, nodes| linked(Model::shipped(), &profile, nodes).0;
    for (found, wanted) in [
        (extra(talking(40_000, 0), 8), 1.0),
        (extra(talking(40_000, 0), 2), 0.25),
        (extra(talking(40_000, 0), 5), 0.625),
        (extra(talking(0, 8_750_000_000), 8), 0.87),
    ] {
        assert!((found / wanted - 1.0).abs() < 0.02, "{found} for {wanted}");
    }
    let chatty = talking(40_000, 0);
    let one_node = |profile| on(Tee::SevSnp, &profiled(profile));
    assert_eq!(one_node(&chatty), one_node(&Profile { traffic: None, ..chatty.clone() }));
    let why = Model::shipped().explain(&snp(), &Workload { nodes: 8, ..profiled(&chatty) });
    assert_eq!(why.unwrap().causes[0].cause, "link");
}

#[test]
fn traffic_that_was_not_counted_is_not_silence() {
    let (_, silent) = linked(Model::shipped(), &talking(0, 0), 2);
    let (extra, unknown) = linked(Model::shipped(), &sample(10.0), 2);
    assert!(extra > 0.1 && width(&unknown) > 3.0 * width(&silent));
    assert!(unknown.warnings.contains(&Warning::TrafficUncounted));
}

#[test]
fn a_sites_link_is_set_against_what_a_native_job_would_use() {
    let chatty = talking(20_000, 0);
    for (has_rdma, wanted) in [(true, 2.0), (false, 0.5)] {
        let (extra, prediction) = linked(&calibrated(has_rdma, false), &chatty, 8);
        assert!((extra / wanted - 1.0).abs() < 0.02, "{extra}");
        assert!(!prediction.warnings.contains(&Warning::LinkRough));
    }
    assert!(linked(&calibrated(true, true), &chatty, 8).1.warnings.contains(&Warning::LinkRough));
}

#[test]
fn a_recording_between_guests_keeps_its_time_however_much_it_sent() {
    let site = Site::reference();
    for (messages, least, most) in [(20_000, 1.9, 2.6), (20_000_000, 5.0, 15.0)] {
        let across = vec![Crossing { nodes: 2, messages, bytes: 0 }];
        let recorded = Profile {
            nodes: Some(2),
            exit_code: Some(0),
            traffic: Some(Traffic { across, ..Traffic::default() }),
            guest: Some(Guest { platform: snp().name, tee: Tee::SevSnp, emulated: false }),
            ..sample(10.0)
        };
        let native = Model::shipped().as_if_native(&site, recorded);
        let Prediction { slowdown, native_s, .. } = on(Tee::SevSnp, &Workload::of(&native));
        assert!((least..most).contains(&slowdown), "{slowdown}");
        assert!((slowdown * native_s.unwrap() - 10.0).abs() < 0.2);
    }
}
