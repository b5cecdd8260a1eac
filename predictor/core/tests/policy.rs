//! What holds for every decision.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use teesched_common::profile::Profile;
use teesched_common::site::Site;
use teesched_predictor::model::Model;
use teesched_predictor::policy::{Request, decide, needed_features};

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn the_choice_meets_the_level_costs_least_and_only_raises_limits(
        level in prop::sample::select(&["confidential", "restricted", "enclave"][..]),
        mem_mib in 1..1u64 << 22,
        cpus in 1..512u32,
        minutes in 1..10_000u32,
        ceiling in prop::option::of(1.0..5.0f64),
        is_proven: bool,
        syscalls in prop::option::of(0..1u64 << 32),
    ) {
        let site = Site::reference();
        let profile = Profile { elapsed_s: Some(60.0), cpu_s: Some(60.0), syscalls, enclave_lacks: is_proven.then(Vec::new), ..Profile::default() };
        let request = Request {
            levels: vec![level.into()],
            mem_mib: Some(mem_mib),
            cpus: Some(cpus),
            time_s: Some(f64::from(minutes) * 60.0),
            max_slowdown: ceiling,
            profile: syscalls.and(Some(&profile)),
            ..Request::default()
        };
        let outcome = decide(&site, Model::shipped(), &request).unwrap();
        let eligible: Vec<_> = outcome.candidates.iter().filter(|c| c.reasons.is_empty()).collect();
        let Some((platform, offer)) = outcome.chosen() else {
            prop_assert!(eligible.is_empty() && outcome.message().contains("what would help"));
            return Ok(());
        };
        prop_assert!(site.levels[level].needs.iter().all(|need| platform.provides(need)));
        prop_assert!(offer.prediction.slowdown <= ceiling.unwrap_or(f64::INFINITY));
        prop_assert!(offer.limits.time_limit_min > Some(minutes) && offer.limits.mem_mib > Some(mem_mib));
        prop_assert!(platform.tee.is_vm() || level == "enclave" || (is_proven && syscalls.is_some()));
        for other in eligible {
            let other = other.offer.as_ref().unwrap().bid;
            prop_assert!(offer.bid.cost_s() <= other.cost_s() || outcome.message().contains("it ties with"));
        }
    }
}

#[test]
fn a_prediction_that_rests_on_the_profiles_time_says_so() {
    let site = Site::reference();
    let sample = Profile { elapsed_s: Some(0.04), ..Profile::default() };
    let says_so = |profile, time_s| {
        let levels = vec!["confidential".into()];
        let request = Request { levels, profile, time_s, ..Request::default() };
        decide(&site, Model::shipped(), &request).unwrap().message().contains("give --time")
    };
    assert!(says_so(Some(&sample), None));
    assert!(!says_so(Some(&sample), Some(600.0)) && !says_so(None, None));
}

#[test]
fn only_a_plain_list_of_features_is_sure_to_be_met() {
    assert_eq!(needed_features("sev&big,fast"), ["sev", "big", "fast"]);
    for expression in ["", "sev|big", "[plain*1&sev*1]&sev", "(a&b)"] {
        assert_eq!(needed_features(expression), [""; 0], "{expression}");
    }
}
