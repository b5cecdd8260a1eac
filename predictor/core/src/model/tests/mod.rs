mod counted;
mod link;
mod threads;
mod widths;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;
use teesched_common::profile::Profile;
use teesched_common::profile::{BySize, Footprint, Guest, Machine, Probe, Sample, Source};
use teesched_common::site::NumaPolicy;

const SHIPPED: &str = include_str!("../../../../../models/model.json");

/// Ten seconds on two busy threads, holding 1 GiB and sweeping over `hot_mib` of it.
fn sample(hot_mib: f64) -> Profile {
    Profile {
        elapsed_s: Some(10.0),
        cpu_s: Some(20.0),
        peak_resident_mib: Some(1024.0),
        peak_threads: Some(2),
        syscalls: Some(1000),
        voluntary_switches: Some(10),
        footprint: Some(Footprint {
            samples: 9,
            turnover: vec![[1.0, 2000.0], [hot_mib, 2000.0], [hot_mib * 1.05, 0.0]],
        }),
        machine: Machine { cpus: Some(2), ..Machine::default() },
        ..Profile::default()
    }
}

fn profiled(profile: &Profile) -> Workload<'_> {
    Workload { profile: Some(profile), ..Workload::default() }
}

fn on(tee: Tee, workload: &Workload) -> Prediction {
    Model::shipped().predict(&Platform::reference(tee), workload).unwrap()
}

fn width(prediction: &Prediction) -> f64 {
    prediction.high / prediction.low
}

fn edited(edit: impl FnOnce(&mut Value)) -> Result<Model> {
    let mut model: Value = serde_json::from_str(SHIPPED).unwrap();
    edit(&mut model);
    Model::from_json(&model.to_string())
}

#[test]
fn turnover_and_not_size_decides_paging() {
    assert!(on(Tee::Sgx1, &profiled(&sample(10.0))).slowdown < 1.5);
    assert!(on(Tee::Sgx1, &profiled(&sample(900.0))).slowdown > 8.0);
    assert!(on(Tee::Sgx2, &profiled(&sample(900.0))).slowdown < 2.0);
}

#[test]
fn the_probe_sets_the_slowdown_of_an_enclave_but_not_of_a_vm() {
    let probe = Some(Probe { ssbd_ratio: Some(3.0), noise: Some(0.01) });
    let (plain, probed) = (sample(10.0), Profile { probe, ..sample(10.0) });
    let enclave = on(Tee::Sgx2, &profiled(&probed));
    assert!(enclave.tier == Tier::Probe && (2.9..3.3).contains(&enclave.slowdown));
    let vm = |profile| on(Tee::Sev, &profiled(profile)).slowdown;
    assert!((vm(&probed) - vm(&plain)).abs() < 1e-12);

    let elsewhere = Platform { cpu: Some("Xeon".into()), ..Platform::reference(Tee::Sgx2) };
    let machine = Machine { cpu: Some("EPYC".into()), ..probed.machine.clone() };
    let foreign = Model::shipped().predict(&elsewhere, &profiled(&Profile { machine, ..probed }));
    let foreign = foreign.unwrap();
    assert!(foreign.warnings.contains(&Warning::ForeignProbe) && width(&foreign) > width(&enclave));
}

#[test]
fn what_is_not_measured_widens_the_interval() {
    let full = sample(900.0);
    let request = Workload { mem_mib: Some(1024.0), cpus: Some(2), ..Workload::default() };
    for tee in Tee::HARDWARE {
        let known = width(&on(tee, &profiled(&full)));
        assert!(known < width(&on(tee, &request)), "{tee:?}");
        for lacking in [
            Profile { syscalls: None, ..full.clone() },
            Profile { footprint: None, ..full.clone() },
            Profile { partial: true, ..full.clone() },
        ] {
            assert!(known < width(&on(tee, &profiled(&lacking))), "{tee:?}");
        }
    }
}

#[test]
fn a_bound_on_system_calls_raises_the_upper_end() {
    let exact = Profile { system_s: Some(10.0), ..sample(10.0) };
    let source = Source { lower_bound: true, ..Source::default() };
    let bound = Profile { sources: [("syscalls".into(), source)].into(), ..exact.clone() };
    let (exact, bound) = (on(Tee::Sgx2, &profiled(&exact)), on(Tee::Sgx2, &profiled(&bound)));
    assert!(bound.high > 1.5 * exact.high && bound.warnings.contains(&Warning::CallsBounded));
}

#[test]
fn a_sample_is_carried_to_the_request_and_says_so() {
    let profile = sample(50.0);
    let at = |tee, mem| on(tee, &Workload { mem_mib: Some(mem), ..profiled(&profile) });
    let (same, large) = (at(Tee::Sgx1, 1200.0), at(Tee::Sgx1, 12_800.0));
    assert!(same.slowdown < 2.0 && same.warnings.is_empty());
    assert!(large.slowdown > 8.0 && large.low > same.high && same.at_sample_size.is_none());
    let own = large.at_sample_size.unwrap();
    assert_eq!((own.mem_mib, own.slowdown, own.high), (1024.0, same.slowdown, same.high));
    assert!(own.differs && !at(Tee::SevSnp, 1500.0).at_sample_size.unwrap().differs);
    assert!(large.warnings.contains(&Warning::Scaled { memory: 10.0, cpus: 1.0, time: 10.0 }));
    let widths = [1200.0, 4096.0, 16_384.0].map(|mem| width(&at(Tee::Sev, mem)));
    assert!(widths[0] < widths[1] && widths[1] < widths[2]);
}

#[test]
fn a_longer_job_keeps_the_rates_of_its_sample() {
    let profile = Profile { syscalls: Some(5_000_000), ..sample(10.0) };
    let short = on(Tee::Sgx2, &profiled(&profile));
    let long = on(Tee::Sgx2, &Workload { time_s: Some(36_000.0), ..profiled(&profile) });
    assert!(short.slowdown > 1.8 && (long.slowdown / short.slowdown - 1.0).abs() < 1e-9);
    assert!(long.native_s == Some(36_000.0) && width(&long) > width(&short));
    let frantic = on(Tee::Sgx2, &profiled(&Profile { syscalls: Some(100_000_000), ..profile }));
    assert!(frantic.warnings.contains(&Warning::Extrapolating { cause: Cause::Calls }));
}

#[test]
fn a_tee_without_data_borrows_and_is_less_sure() {
    let (sev, es) = (on(Tee::Sev, &Workload::default()), on(Tee::SevEs, &Workload::default()));
    assert_eq!(es.warnings, [Warning::Borrowed { from: Tee::Sev }]);
    assert!(width(&es) > width(&sev));
}

#[test]
fn advice_follows_from_the_platform_and_the_profile() {
    let advice = |platform: &Platform, profile: &Profile, cpus| {
        let workload = Workload { cpus: Some(cpus), ..profiled(profile) };
        let advice = Model::shipped().explain(platform, &workload).unwrap().advice;
        advice.iter().map(|a| json!(a)["kind"].as_str().unwrap().to_owned()).collect::<Vec<_>>()
    };
    let [sev, tdx, sgx1, sgx2] =
        [Tee::Sev, Tee::Tdx, Tee::Sgx1, Tee::Sgx2].map(Platform::reference);
    let pinned = Platform { numa_nodes: Some(4), numa_policy: NumaPolicy::Default, ..sev.clone() };
    assert_eq!(advice(&pinned, &sample(900.0), 24)[0], "interleave");
    assert!(advice(&sev, &sample(900.0), 24).is_empty());
    let sleepy = Profile { voluntary_switches: Some(1_000_000), ..sample(10.0) };
    assert_eq!(advice(&tdx, &sleepy, 2), ["idle-poll", "active-wait"]);
    assert_eq!(advice(&sgx1, &sample(900.0), 8), ["fewer-threads", "fit-epc", "enclave-size"]);
    assert_eq!(advice(&sgx2, &sample(900.0), 8)[0], "more-threads");
    let growing = Profile { minor_faults: Some(1_000_000), ..sample(10.0) };
    assert_eq!(advice(&Platform { edmm: true, ..sgx2 }, &growing, 2)[0], "edmm-off");
}

#[test]
fn a_site_fit_applies_only_to_what_was_measured() {
    let model = edited(|model| {
        let mut fit = model["tees"]["sev"].clone();
        fit["request"]["costs"] = json!({"base": 4.0});
        model["platforms"] =
            json!([{"platform": "sev", "tee": "sev", "emulated": true, "weight": 1.0, "fit": fit}]);
    })
    .unwrap();
    let slowdown = |p: &Platform| model.predict(p, &Workload::default()).map(|p| p.slowdown);
    let real = Platform::reference(Tee::Sev);
    let emulated = Platform { emulated: true, ..real.clone() };
    assert!(slowdown(&emulated).unwrap() > 4.5);
    assert!(slowdown(&real).unwrap() < 1.1);
    assert!(slowdown(&Platform { name: "other".into(), ..emulated.clone() }).unwrap() < 1.1);
    assert_eq!(slowdown(&Platform { tee: Tee::Custom, ..emulated }), None);
}

#[test]
fn damaged_models_are_refused_by_name() {
    for (pointer, value, named) in [
        ("/format", json!(4), "format 4"),
        ("/tees/sev/probe/spread/above", json!({"luck": 1.0}), "known doubt"),
        ("/tees/sev/probe/spread/above", json!(1.0), "mixes two formats"),
        ("/version", json!("two words"), "version"),
        ("/tees", json!({}), "no fit for sev"),
        ("/tees/tdx/probe/costs", json!({"calls": -1.0}), "`costs` holds -1"),
        ("/tees/tdx/probe/costs", json!({"luck": 1.0}), "luck"),
        ("/tees/sgx1/request/coefficients", json!([1.0]), "length"),
        ("/tees/sev/floor", json!(0), "`floor`"),
    ] {
        let error = edited(|model| *model.pointer_mut(pointer).unwrap() = value).unwrap_err().0;
        assert!(error.contains(named) && error.contains("teesched train"), "{error}");
    }
    assert!(Model::from_json(&SHIPPED[..SHIPPED.len() / 2]).is_err());
}

/// The largest figures that a model file may hold.
fn extreme() -> &'static Model {
    static EXTREME: LazyLock<Model> = LazyLock::new(|| {
        let costs: BTreeMap<_, _> = Cause::ALL.map(|cause| (cause.name(), 1e9)).into();
        let regression = json!({
            "costs": costs, "seen": {}, "coefficients": vec![1e6; 9], "edge": vec![1e3; 3],
            "spread": {"below": 1e3, "above": 1e3, "base": 1e3, "threads": 1e3, "waiting": 1e3,
                "crowding": 1e3},
        });
        let raise = |model: &mut Value| {
            for fit in model["tees"].as_object_mut().unwrap().values_mut() {
                for tier in ["request", "profile", "probe"] {
                    fit[tier] = regression.clone();
                }
            }
        };
        edited(raise).unwrap()
    });
    &EXTREME
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]

    #[test]
    fn any_figures_give_an_ordered_finite_answer(
        figures in prop::array::uniform12(prop::option::of(prop::num::f64::ANY)),
        counts in any::<[Option<u64>; 8]>(),
        cpus in any::<Option<u32>>(),
        edmm in any::<bool>(),
    ) {
        let [elapsed_s, cpu_s, peak_resident_mib, ssbd_ratio, noise, mem_mib, time_s, llc_mib, curve @ ..] = figures;
        let [peak_threads, syscalls, voluntary_switches, minor_faults, forks, llc_misses, read_bytes, epc_mib] = counts;
        let [s0, t0, s1, t1] = curve.map(|figure| figure.unwrap_or(1.0));
        let profile = Profile {
            elapsed_s, cpu_s, peak_resident_mib, peak_threads, syscalls, voluntary_switches,
            minor_faults, forks, llc_misses, read_bytes,
            written_bytes: read_bytes,
            dtlb_misses: llc_misses,
            probe: Some(Probe { ssbd_ratio, noise }),
            footprint: Some(Footprint { samples: 1, turnover: vec![[s0, t0], [s1, t1]] }),
            page_misses: edmm.then(|| BySize(vec![[s0, t0], [s1, t1]])),
            line_misses: edmm.then(|| BySize(vec![[s1, t1]])),
            serial_loads: syscalls,
            stores: read_bytes,
            smaller: noise.map(|cpu_s| Sample {
                cpu_s,
                elapsed_s: time_s,
                threads: forks.map(|n| n as u32 % 4),
                further_threads: minor_faults,
                peak_resident_mib: llc_mib,
                totals: [("forks".into(), 3), ("stores".into(), epc_mib.unwrap_or(0))].into(),
            }),
            ..Profile::default()
        };
        let workload = Workload { mem_mib, cpus, nodes: 1, time_s, profile: Some(&profile) };
        for (model, tee) in [Model::shipped(), extreme()].into_iter().flat_map(|m| Tee::HARDWARE.map(|t| (m, t))) {
            let platform = Platform { epc_mib, edmm, llc_mib, ..Platform::reference(tee) };
            let p = model.predict(&platform, &workload).unwrap();
            prop_assert!(1.0 <= p.low && p.low <= p.slowdown && p.slowdown <= p.high, "{p:?}");
            prop_assert!(p.slowdown >= 1.0 && p.high.is_finite() && p.startup_s.is_finite(), "{p:?}");
        }
    }

    #[test]
    fn more_paging_calls_or_memory_is_never_cheaper(
        hot in 2.0..500.0, calls in 0..1u64 << 32, mem in 1.0..1e6, factor in 1.0..50.0f64,
    ) {
        let profile = Profile { syscalls: Some(calls), ..sample(hot) };
        let calling = Profile { syscalls: Some((calls as f64 * factor) as u64), ..sample(hot) };
        let paging = Profile { syscalls: Some(calls), ..sample(hot * factor) };
        for tee in Tee::HARDWARE {
            let at = |profile, mem| on(tee, &Workload { mem_mib: Some(mem), profile, ..Workload::default() }).slowdown;
            let least = at(Some(&profile), mem) * (1.0 - 1e-12);
            prop_assert!(at(Some(&calling), mem) >= least && at(Some(&paging), mem) >= least);
            prop_assert!(at(Some(&profile), mem * factor) >= least);
            prop_assert!(at(None, mem * factor) >= at(None, mem) * (1.0 - 1e-12));
        }
    }
}
