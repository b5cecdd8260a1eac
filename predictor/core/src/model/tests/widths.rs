//! Widths by cause, and those of stored models that lack them.

use super::counted::{counted, for_an_hour};
use super::*;

#[test]
fn a_job_that_fits_the_epc_does_not_inherit_the_doubt_of_paging() {
    let fitting = Profile { peak_resident_mib: Some(50.0), ..counted(10.0, 0.0) };
    let unsure = edited(|model| {
        for tier in ["request", "profile", "probe"] {
            model["tees"]["sgx1"][tier]["spread"]["above"]["paging"] = json!(100.0);
        }
    });
    let high = |model: &Model, profile| {
        model.predict(&Platform::reference(Tee::Sgx1), &for_an_hour(profile)).unwrap().high
    };
    let (shipped, unsure, paging) = (Model::shipped(), unsure.unwrap(), counted(10.0, 1e6));
    assert!(high(shipped, &fitting) < 2.0);
    assert!((high(&unsure, &fitting) - high(shipped, &fitting)).abs() < 1e-12);
    assert!(high(&unsure, &paging) > 10.0 * high(shipped, &paging));
}

#[test]
fn one_thread_does_not_inherit_the_errors_of_many() {
    let request =
        |cpus| Workload { cpus: Some(cpus), mem_mib: Some(4096.0), ..Workload::default() };
    assert!(on(Tee::Sev, &request(128)).high > 1.3 * on(Tee::Sev, &request(1)).high);
    assert!(on(Tee::Sev, &for_an_hour(&counted(10.0, 1e4))).high < 1.25);
}

#[test]
fn a_stored_model_keeps_its_shared_width() {
    let stored = include_str!("../../../../../tests/model/data/model-format-2.json");
    let (model, sev) = (Model::from_json(stored).unwrap(), Platform::reference(Tee::Sev));
    let found = model.predict(&sev, &Workload::default()).unwrap();
    // 0.3 × (a base of 0.3, a tenth of that for what is unmeasured, 1 for waiting, and the overhead).
    let expected = 1.1 * (0.3_f64 * (0.33 + 1.0 + 0.1 / 1.1)).exp();
    assert!((found.high - expected).abs() < 1e-9, "{found:?}");
}
