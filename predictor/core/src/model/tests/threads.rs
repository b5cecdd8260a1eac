//! A job on other CPUs than its sample, and a server's idle time.

use super::counted::{counted, for_an_hour};
use super::*;

/// A run that pages, and keeps `busy` of its `threads` CPUs busy.
fn paging(threads: u32, busy: f64) -> Profile {
    Profile {
        cpu_s: Some(10.0 * busy),
        // The first thread only waits for the others.
        peak_threads: Some(u64::from(threads) + 1),
        peak_processes: Some(1),
        listens: Some(false),
        machine: Machine { cpus: Some(16), ..Machine::default() },
        ..counted(10.0, 1e6)
    }
}

fn on_cpus(profile: &Profile, cpus: u32) -> Prediction {
    on(Tee::Sgx1, &Workload { cpus: Some(cpus), ..for_an_hour(profile) })
}

/// How many times as fast the job is taken to page on `cpus` as the sample did.
fn gain(profile: &Profile, cpus: u32) -> f64 {
    let misses = |prediction: Prediction| prediction.features.native_epc_misses.unwrap();
    misses(on_cpus(profile, cpus)) / misses(on(Tee::Sgx1, &for_an_hour(profile)))
}

fn is_near(found: f64, expected: f64) -> bool {
    (found / expected - 1.0).abs() < 0.03
}

#[test]
fn paging_follows_the_scaling_that_the_profile_shows() {
    // Two threads that keep 1.5 CPUs busy are a third serial, so eight keep 2.4 busy.
    for (busy, expected) in [(2.0, 4.0), (1.5, 1.6), (1.0, 1.0)] {
        assert!(is_near(gain(&paging(2, busy), 8), expected), "{busy}");
    }
    let (idle, eager) = (on_cpus(&paging(2, 1.0), 8), on_cpus(&paging(1, 1.0), 8));
    assert!(idle.high > eager.slowdown && idle.warnings.contains(&Warning::IdleCpus));
}

#[test]
fn one_thread_shows_no_scaling_so_the_interval_widens_towards_its_answer() {
    let one = paging(1, 1.0);
    let (alone, eight) = (on_cpus(&one, 1), on_cpus(&one, 8));
    assert!(is_near(gain(&one, 8), 8.0) && eight.warnings.contains(&Warning::OneThread));
    assert!(eight.low < 1.75 * alone.slowdown && width(&eight) > 2.0 * width(&alone));
    assert!(width(&on_cpus(&paging(4, 4.0), 8)) < 0.5 * width(&eight));
}

#[test]
fn threads_share_the_bandwidth_of_memory() {
    // 9.6 GB/s, a quarter of what two channels give.
    let line_misses = Some(BySize(vec![[1.0, 1.5e9], [499.0, 1.5e9]]));
    assert!(is_near(gain(&Profile { line_misses, ..paging(1, 1.0) }, 5), 2.5));
}

/// `profile`, after a run of one thread that took `elapsed_s` and had these of its 1,000 stores,
/// loads and misses of the TLB.
fn after_one_thread(profile: Profile, elapsed_s: f64, counts: &[u64]) -> Profile {
    let keys = ["stores", "loads", "dtlb_misses"].map(String::from);
    let smaller = Some(Sample {
        cpu_s: elapsed_s,
        elapsed_s: Some(elapsed_s),
        threads: Some(1),
        further_threads: Some(0),
        peak_resident_mib: Some(500.0),
        totals: keys.into_iter().zip(counts.iter().copied()).collect(),
    });
    Profile { stores: Some(1000), loads: Some(1000), dtlb_misses: Some(1000), smaller, ..profile }
}

#[test]
fn a_sample_with_other_threads_shows_what_busy_cpus_hide() {
    let after = |elapsed_s, counts: &[u64]| after_one_thread(paging(2, 2.0), elapsed_s, counts);
    let (scaling, spinning) = (after(20.0, &[1000; 3]), after(10.0, &[1000, 200, 1000]));
    assert!(is_near(gain(&scaling, 8), 4.0) && is_near(gain(&scaling, 1), 0.5));
    assert!(is_near(gain(&spinning, 8), 1.0) && is_near(gain(&spinning, 1), 1.0));
    assert!(!on_cpus(&spinning, 8).warnings.contains(&Warning::IdleCpus));
    assert!(is_near(gain(&after(7.5, &[500; 3]), 8), 1.6));
    assert!(is_near(gain(&after(15.0, &[]), 8), 1.6));
}

#[test]
fn a_larger_input_that_is_only_read_does_not_pass_for_a_serial_job() {
    for counts in [[1000, 100, 100], [1000, 100, 1000], [1000, 100, 400]] {
        assert!(is_near(gain(&after_one_thread(paging(2, 2.0), 2.0, &counts), 8), 4.0));
    }
}

#[test]
fn a_second_thread_that_gained_nothing_is_known_from_the_first_sample() {
    let serial = after_one_thread(paging(1, 1.0), 10.0, &[1000; 3]);
    assert!(is_near(gain(&serial, 8), 1.0));
    assert!(on_cpus(&serial, 8).warnings.contains(&Warning::IdleCpus));
}

#[test]
fn the_cpu_time_of_more_threads_does_not_pass_for_a_larger_input() {
    let is_stretched = |cpu_s| {
        let (threads, peak_resident_mib) = (Some(1), Some(500.0));
        let smaller = Some(Sample { cpu_s, threads, peak_resident_mib, ..Sample::default() });
        let profile = Profile { smaller, ..paging(2, 2.0) };
        let job = Workload { mem_mib: Some(9000.0), ..profiled(&profile) };
        on(Tee::Sgx1, &job).at_sample_size.is_some()
    };
    assert!(is_stretched(10.0) && !is_stretched(5.0));
}

#[test]
fn a_recorded_job_does_no_more_work_on_more_cpus() {
    let guest = Some(Guest { platform: "sev".into(), tee: Tee::Sev, emulated: false });
    assert!(is_near(gain(&Profile { guest, exit_code: Some(0), ..paging(2, 2.0) }, 8), 1.0));
}

#[test]
fn a_servers_idle_time_does_not_dilute_its_rates() {
    let on_sgx2 = |elapsed_s, listens| {
        let (syscalls, voluntary_switches) = (Some(2_000_000), Some(50_000));
        let elapsed_s = Some(elapsed_s);
        let run =
            Profile { elapsed_s, listens, syscalls, voluntary_switches, ..counted(10.0, 0.0) };
        on(Tee::Sgx2, &for_an_hour(&run))
    };
    let kept_busy = on_sgx2(10.0, Some(true));
    let (server, unsure, other) = [Some(true), None, Some(false)].map(|l| on_sgx2(40.0, l)).into();
    assert!(kept_busy.slowdown > 3.0 && is_near(server.slowdown, kept_busy.slowdown));
    assert!(is_near(other.slowdown - 1.0, (kept_busy.slowdown - 1.0) / 4.0));
    assert!(is_near(unsure.slowdown, server.slowdown) && unsure.low <= server.low);
    assert!(
        server.warnings.contains(&Warning::Server) && !other.warnings.contains(&Warning::Server)
    );
    let asleep = Profile { elapsed_s: Some(40.0), listens: Some(true), ..counted(10.0, 0.0) };
    assert!(!on(Tee::Sgx2, &profiled(&asleep)).warnings.contains(&Warning::Server));
}
