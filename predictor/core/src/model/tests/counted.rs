//! The probe's counts, costs that are paid once, and the width of intervals.

use super::*;

const VMS: [Tee; 3] = [Tee::Sev, Tee::SevSnp, Tee::Tdx];

/// One thread that computes for `seconds` over 500 MiB, and misses this many pages a second.
pub fn counted(seconds: f64, page_misses: f64) -> Profile {
    let curve = |rate: f64| Some(BySize(vec![[1.0, rate * seconds], [499.0, rate * seconds]]));
    Profile {
        elapsed_s: Some(seconds),
        cpu_s: Some(seconds),
        system_s: Some(0.0),
        peak_resident_mib: Some(500.0),
        peak_threads: Some(1),
        syscalls: Some(100),
        voluntary_switches: Some(3),
        minor_faults: Some(128_000),
        first_touches: Some(128_000),
        serial_loads: Some(0),
        page_misses: curve(page_misses),
        line_misses: curve(page_misses),
        ..sample(400.0)
    }
}

pub fn for_an_hour(profile: &Profile) -> Workload<'_> {
    Workload { time_s: Some(3600.0), ..profiled(profile) }
}

#[test]
fn a_page_miss_costs_about_what_is_published_whatever_the_sampled_curve_says() {
    let slowdown = |rate| on(Tee::Sgx1, &for_an_hour(&counted(10.0, rate))).slowdown;
    for rate in [1e4, 1e6, 1e7] {
        let each_s = (slowdown(rate) - slowdown(0.0)) / rate;
        assert!((10e-6..14e-6).contains(&each_s), "{rate}: {each_s}");
    }
    let sampled = on(Tee::Sgx1, &profiled(&sample(900.0)));
    assert!(sampled.warnings.contains(&Warning::Uncounted));
}

#[test]
fn a_fit_without_counted_rows_reads_the_sampled_curve() {
    let model = edited(|model| model["tees"]["sgx1"]["counted"] = json!(false)).unwrap();
    let slowdown = |profile: &Profile| {
        model.predict(&Platform::reference(Tee::Sgx1), &profiled(profile)).unwrap().slowdown
    };
    assert!((slowdown(&counted(10.0, 1e7)) - slowdown(&counted(10.0, 0.0))).abs() < 1e-12);
}

#[test]
fn a_busy_machine_changes_nothing() {
    let quiet = counted(10.0, 1e5);
    let busy = Profile { elapsed_s: Some(35.0), unloaded_s: Some(10.0), ..quiet.clone() };
    for tee in Tee::HARDWARE {
        assert_eq!(on(tee, &profiled(&quiet)), on(tee, &profiled(&busy)));
    }
}

#[test]
fn a_scripts_processes_and_input_are_paid_for_once() {
    let script = |seconds| Profile {
        forks: Some(8),
        peak_processes: Some(2),
        minor_faults: Some(400_000),
        first_touches: Some(400_000),
        read_bytes: Some(500 << 20),
        written_bytes: Some(0),
        ..counted(seconds, 1e4)
    };
    for tee in Tee::HARDWARE {
        let platform = Platform { edmm: true, ..Platform::reference(tee) };
        let [short, long] = [1.0, 12.0].map(|seconds| {
            Model::shipped().predict(&platform, &for_an_hour(&script(seconds))).unwrap().slowdown
        });
        assert!((short / long - 1.0).abs() < 0.02, "{tee:?}: {short} and {long}");
    }
    let explained =
        Model::shipped().explain(&Platform::reference(Tee::Sgx2), &for_an_hour(&script(1.0)));
    assert!(explained.unwrap().advice.iter().any(|a| matches!(a, Advice::SecondSample { .. })));
}

#[test]
fn a_smaller_sample_shows_what_grows() {
    let job = |forks, forks_before, mib_before| {
        let totals = [("forks".into(), forks_before)].into();
        let peak_resident_mib = Some(mib_before);
        let smaller = Some(Sample { cpu_s: 2.0, peak_resident_mib, totals, ..Sample::default() });
        let profile = Profile { forks: Some(forks), smaller, ..counted(10.0, 0.0) };
        let workload = Workload { mem_mib: Some(1e6), time_s: Some(100.0), ..profiled(&profile) };
        let Input { signals, is_stretched, .. } =
            Input::new(&Platform::reference(Tee::Sgx2), &workload);
        assert!(!is_stretched);
        [signals.native_forks, signals.resident_mib].map(|total| total.unwrap().round() as u64)
    };
    assert_eq!(job(20, 4, 100.0), [200, 5000]);
    assert_eq!(job(900, 900, 495.0), [900, 500]);
}

#[test]
fn only_a_job_that_sleeps_gets_a_wide_interval_in_a_vm() {
    let computing = counted(10.0, 1e4);
    let sleeping =
        Profile { cpu_s: Some(2.0), voluntary_switches: Some(200_000), ..computing.clone() };
    for tee in VMS {
        let job = Workload { mem_mib: Some(16_384.0), cpus: Some(4), ..for_an_hour(&computing) };
        assert!(width(&on(tee, &job)) <= 1.5, "{tee:?}");
        let request = on(tee, &Workload { time_s: Some(10.0), ..Workload::default() });
        let (narrow, wide) = (on(tee, &profiled(&computing)), on(tee, &profiled(&sleeping)));
        assert!(width(&narrow) <= width(&request) && width(&narrow) < width(&wide), "{tee:?}");
        let explained = Model::shipped().explain(&Platform::reference(tee), &profiled(&sleeping));
        assert_eq!(
            explained.unwrap().why_wider.is_some(),
            width(&wide) > width(&request),
            "{tee:?}"
        );
    }
}

#[test]
fn the_kernels_time_widens_an_interval_unless_it_is_for_first_touches() {
    let filling = Profile { system_s: Some(0.5), ..counted(1.0, 1e4) };
    let calling = Profile { syscalls: Some(1_000_000), ..filling.clone() };
    for tee in VMS {
        assert!(width(&on(tee, &profiled(&filling))) <= 1.5, "{tee:?}");
        assert!(width(&on(tee, &for_an_hour(&filling))) <= 1.5, "{tee:?}");
        let wide = width(&on(tee, &profiled(&calling)));
        assert!(wide > 1.05 * width(&on(tee, &profiled(&filling))), "{tee:?}");
    }
}

#[test]
fn many_threads_widen_an_interval_only_if_they_may_wait() {
    let one = counted(10.0, 1e4);
    let four = Profile {
        cpu_s: Some(40.0),
        peak_threads: Some(4),
        machine: Machine { cpus: Some(4), ..Machine::default() },
        ..one.clone()
    };
    let on_64 = |tee, profile| on(tee, &Workload { cpus: Some(64), ..for_an_hour(profile) });
    for tee in VMS {
        assert!(width(&on_64(tee, &four)) <= 1.5, "{tee:?}");
    }
    let hidden = on_64(Tee::Tdx, &one);
    assert!(width(&hidden) > 1.5 && hidden.warnings.contains(&Warning::OneThread));
}

#[test]
fn polling_spares_a_guest_most_of_its_wake_ups() {
    let sleeping = Profile { voluntary_switches: Some(200_000), ..counted(10.0, 0.0) };
    for tee in [Tee::SevSnp, Tee::Tdx] {
        let polling = Platform { idle_poll: Some(true), ..Platform::reference(tee) };
        let spared = Model::shipped().predict(&polling, &profiled(&sleeping)).unwrap().slowdown;
        assert!(spared < 0.95 * on(tee, &profiled(&sleeping)).slowdown, "{tee:?}");
    }
}

#[test]
fn a_probe_on_a_cpu_without_sgx_does_not_hide_the_serial_loads() {
    let probed_on = |cpu: &str| {
        let profile = Profile {
            serial_loads: Some(10_000_000_000),
            probe: Some(Probe { ssbd_ratio: Some(1.2), noise: Some(0.01) }),
            machine: Machine { cpu: Some(cpu.into()), ..Machine::default() },
            ..counted(10.0, 0.0)
        };
        on(Tee::Sgx2, &profiled(&profile))
    };
    let (own, foreign) = (probed_on("Intel(R) Xeon(R) Gold 6326"), probed_on("AMD EPYC"));
    assert!(own.slowdown < 1.3 && !own.warnings.contains(&Warning::ForeignProbe));
    assert!(foreign.slowdown > 2.5 && foreign.warnings.contains(&Warning::ForeignProbe));
}

#[test]
fn a_thread_that_sleeps_still_does_so_on_more_cpus() {
    let sleeping = Profile { voluntary_switches: Some(200_000), ..counted(10.0, 0.0) };
    let on_cpus = |cpus| on(Tee::Tdx, &Workload { cpus: Some(cpus), ..profiled(&sleeping) });
    assert!(on_cpus(4).slowdown >= on_cpus(1).slowdown && on_cpus(1).slowdown > 1.2);
}
