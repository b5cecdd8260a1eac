//! How large an enclave a job needs.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use teesched_common::decision::Enclave;
use teesched_common::profile::{Machine, Profile};
use teesched_common::site::{Platform, Tee};
use teesched_common::sizing::{HELPER_THREADS, enclave, largest_mib};
use teesched_common::workload::Workload;

/// One process with two workers, run on two CPUs.
fn sample() -> Profile {
    Profile {
        peak_resident_mib: Some(60.0),
        peak_process_virtual_mib: Some(3000.0),
        peak_threads: Some(3),
        peak_processes: Some(1),
        machine: Machine { cpus: Some(2), ..Machine::default() },
        ..Profile::default()
    }
}

fn size(platform: &Platform, mem: f64, cpus: u32, profile: Option<&Profile>) -> Enclave {
    let workload =
        Workload { mem_mib: Some(mem), cpus: Some(cpus), nodes: 1, time_s: None, profile };
    enclave(platform, &workload).unwrap()
}

#[test]
fn only_enclave_platforms_are_sized() {
    assert_eq!(enclave(&Platform::reference(Tee::SevSnp), &Workload::default()), None);
}

#[test]
fn address_space_sets_the_size_and_resident_memory_the_epc() {
    let sized = size(&Platform::reference(Tee::Sgx2), 100.0, 2, Some(&sample()));
    assert_eq!((sized.size_mib, sized.processes, sized.epc_mib), (8192, 2, 228));
}

#[test]
fn a_sample_is_carried_to_a_larger_request() {
    let sized = size(&Platform::reference(Tee::Sgx2), 30_000.0, 32, Some(&sample()));
    assert_eq!(sized.size_mib, 65_536);
    assert!(sized.threads >= 48 + HELPER_THREADS && sized.epc_mib > 30_000);
}

#[test]
fn every_process_pays_for_a_whole_enclave_unless_there_is_edmm() {
    let mut platform = Platform::reference(Tee::Sgx2);
    let fixed = size(&platform, 1024.0, 1, None);
    assert_eq!((fixed.size_mib, fixed.processes, fixed.memory_mib), (2048, 4, 8192));
    platform.edmm = true;
    assert_eq!(size(&platform, 1024.0, 1, None).memory_mib, 1280);
}

#[test]
fn spare_room_stays_within_gramines_limits() {
    let platform = Platform { edmm: true, ..Platform::reference(Tee::Sgx2) };
    assert_eq!(size(&platform, 255.0 * 1024.0, 32, None).size_mib, 1 << 20);
    assert_eq!(size(&platform, 1024.0, 3000, None).threads, 4096);
    assert!(size(&platform, 1.1e6, 1, None).size_mib > largest_mib(&platform));
}

#[test]
fn a_pool_of_processes_grows_with_the_cpus() {
    let platform = Platform::reference(Tee::Sgx2);
    let mut profile = Profile { peak_processes: Some(3), elapsed_s: Some(10.0), ..sample() };
    assert_eq!(size(&platform, 100.0, 16, Some(&profile)).processes, 4);
    profile.cpu_s = Some(19.0);
    assert_eq!(size(&platform, 100.0, 16, Some(&profile)).processes, 18);
}

#[test]
fn a_paging_job_reserves_the_whole_epc_and_no_more() {
    assert_eq!(size(&Platform::reference(Tee::Sgx1), 4096.0, 1, None).epc_mib, 93);
}

#[test]
fn a_runtime_without_fork_has_one_enclave() {
    let occlum = Platform { runtime: Some("occlum".into()), ..Platform::reference(Tee::Sgx2) };
    assert_eq!(size(&occlum, 1024.0, 1, None).processes, 1);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_figures_give_usable_settings(
        sizes in prop::array::uniform4(prop::option::of(prop::num::f64::ANY)),
        counts in any::<[Option<u64>; 3]>(),
        cpus in any::<[Option<u32>; 2]>(),
        edmm in any::<bool>(),
    ) {
        let profile = Profile {
            peak_resident_mib: sizes[0],
            peak_virtual_mib: sizes[1],
            peak_process_virtual_mib: sizes[2],
            peak_threads: counts[0],
            peak_processes: counts[1],
            forks: counts[2],
            machine: Machine { cpus: cpus[0], ..Machine::default() },
            ..Profile::default()
        };
        let workload =
            Workload { mem_mib: sizes[3], cpus: cpus[1], nodes: 1, time_s: None, profile: Some(&profile) };
        let platform = Platform { edmm, ..Platform::reference(Tee::Sgx1) };
        let sized = enclave(&platform, &workload).unwrap();
        prop_assert!(sized.size_mib.is_power_of_two() && sized.size_mib >= 256);
        prop_assert!(sized.threads > HELPER_THREADS && sized.processes > 0);
        prop_assert!((1..=93).contains(&sized.epc_mib) && sized.memory_mib >= sized.epc_mib);
    }
}
