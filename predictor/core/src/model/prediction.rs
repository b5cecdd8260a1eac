//! From a job and the fits that apply to it, to a prediction.

use serde::Serialize;

use super::fit::{Estimate, Fit};
use super::input::{Input, Scale, is_foreign};
use super::pace::active_s;
use super::regression::MAX_SLOWDOWN;
use super::signals::{Signals, extent, figure};
use super::target::Target;
use super::warning::Warning;
use teesched_common::decision::Tier;
use teesched_common::site::Platform;
use teesched_common::sizing;
use teesched_common::workload::Workload;

/// Assumed for start-up where nothing gives the job's memory.
const USUAL_MIB: f64 = 1024.0;
/// The share of the overhead that is added to an interval for each unit of `Scale::distance`. A
/// judgement: no study measures it.
const DISTANCE_UNCERTAINTY: f64 = 0.06;
/// How much of the way an interval reaches, in logs, to the answer for the slowest pace. Few jobs
/// gain nothing at all from the CPUs that they ask for.
const SLOWEST_REACH: f64 = 0.75;
/// Two answers are told apart from this factor.
const NOTICEABLY_OTHER: f64 = 1.05;
const PARTIAL_UNCERTAINTY: f64 = 0.1;
/// What widens an interval by this factor is worth a warning.
pub(super) const NOTICEABLY_WIDER: f64 = 1.01;
/// The share of a probe's effect that may not carry to another CPU.
const FOREIGN_PROBE_UNCERTAINTY: f64 = 0.5;
/// A cheap system call's time in the kernel, which bounds how many there can have been.
const CALL_S: f64 = 0.5e-6;

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Prediction {
    /// Time in the platform over native time, start-up left out.
    pub slowdown: f64,
    /// The ends of a 90% interval, which never starts below 1.
    pub low: f64,
    pub high: f64,
    pub startup_s: f64,
    pub tier: Tier,
    /// The job's native time: the request's, else the profile's, grown with the memory.
    pub native_s: Option<f64>,
    /// The second answer for a sample that was stretched to fill `--mem`.
    pub at_sample_size: Option<AtSampleSize>,
    pub warnings: Vec<Warning>,
    /// What it was predicted from.
    #[serde(skip)]
    pub features: Signals,
}

/// The prediction if the job uses no more memory than its sample.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct AtSampleSize {
    pub mem_mib: f64,
    pub slowdown: f64,
    pub low: f64,
    pub high: f64,
    /// Whether it is far enough from the other answer to be worth a message.
    pub differs: bool,
}

/// The fit that applies to a platform and, while a site's own rests on few rows, the published
/// one with the weight that it keeps.
#[derive(Debug, Clone, Copy)]
pub(super) struct Fits<'a> {
    pub main: &'a Fit,
    pub published: Option<(&'a Fit, f64)>,
}

fn small_epc(target: &Target) -> Option<f64> {
    target.epc_mib.filter(|epc| *epc < USUAL_MIB)
}

/// Widens an interval for a job whose pace is in doubt. `changes` are what the slowest and the
/// fastest pace would add to the log of its slowdown.
fn reaching(
    own: Estimate,
    changes: [f64; 2],
    run: &Signals,
    warnings: &mut Vec<Warning>,
) -> Estimate {
    let [slowest, fastest] = changes;
    let wider = Estimate {
        low: own.low.min(own.point + SLOWEST_REACH * slowest),
        high: own.point + (own.high - own.point).hypot(fastest.max(0.0)),
        ..own
    };
    if wider.width() > NOTICEABLY_OTHER * own.width() {
        if run.hides_waits() && !warnings.contains(&Warning::OneThread) {
            warnings.push(Warning::OneThread);
        }
        warnings.extend((fastest > NOTICEABLY_WIDER.ln()).then_some(Warning::IdleCpus));
    }
    wider
}

impl Fits<'_> {
    pub fn log_slowdown(&self, target: &Target, run: &Signals) -> f64 {
        let own = self.main.log_slowdown(target, run);
        self.published
            .map_or(own, |(fit, weight)| own + weight * (fit.log_slowdown(target, run) - own))
    }

    pub fn estimate(
        &self,
        target: &Target,
        run: &Signals,
        scale: Scale,
    ) -> (Estimate, Vec<Warning>) {
        let (mut estimate, mut warnings) = self.main.estimate(target, run);
        if let Some((fit, weight)) = self.published {
            estimate = fit.estimate(target, run).0.blend(estimate, weight);
        }
        // The interval reaches the worst that an unmeasured signal plausibly hides.
        if let (None, Some(epc)) = (run.resident_mib(), small_epc(target)) {
            let paging = Signals { resident_mib: Some(2.0 * epc), ..*run };
            estimate.high = estimate.high.max(self.log_slowdown(target, &paging));
        }
        if let (None, Some(least)) = (run.native_syscalls, figure(run.native_syscalls_min)) {
            let most = figure(run.native_system_s).map_or(4.0 * least, |kernel| kernel / CALL_S);
            let calling = Signals { native_syscalls_min: Some(most.max(least)), ..*run };
            let worst = self.log_slowdown(target, &calling);
            if worst > estimate.high {
                warnings.push(Warning::CallsBounded);
                estimate.high = worst;
            }
        }
        if scale.paces.iter().any(|pace| (pace - 1.0).abs() > f64::EPSILON) {
            let change = |pace| self.log_slowdown(target, &run.at_pace(pace)) - estimate.point;
            estimate = reaching(estimate, scale.paces.map(change), run, &mut warnings);
        }
        let for_distance = DISTANCE_UNCERTAINTY * scale.distance() * estimate.overhead_share();
        estimate.low -= for_distance;
        estimate.high += for_distance;
        (estimate, warnings)
    }

    /// The slowdown and the ends of its interval.
    pub fn factors(&self, estimate: Estimate) -> [f64; 3] {
        let [point, low, high] = [estimate.point, estimate.low, estimate.high]
            .map(|log| log.exp().clamp(self.main.floor, MAX_SLOWDOWN));
        [point, low.min(point), high.max(point)]
    }

    pub fn predict(&self, platform: &Platform, workload: &Workload) -> Prediction {
        let input = Input::new(platform, workload);
        let mut prediction = self.one_answer(platform, workload, &input);
        if input.is_stretched {
            let sample = Workload { mem_mib: None, ..*workload };
            let Prediction { slowdown, low, high, features, .. } =
                self.one_answer(platform, &sample, &Input::new(platform, &sample));
            let differs = (slowdown / prediction.slowdown).ln().abs() > NOTICEABLY_OTHER.ln();
            prediction.at_sample_size = (features.resident_mib).map(|mem_mib| AtSampleSize {
                mem_mib,
                slowdown,
                low,
                high,
                differs,
            });
        }
        prediction
    }

    pub fn one_answer(
        &self,
        platform: &Platform,
        workload: &Workload,
        input: &Input,
    ) -> Prediction {
        let Input { target, signals, scale, .. } = *input;
        let (mut estimate, mut warnings) = self.estimate(&target, &signals, scale);
        let sampled_mib = workload.profile.and_then(|profile| profile.peak_resident_mib);
        if extent(workload.mem_mib).or(extent(sampled_mib)).is_none()
            && small_epc(&target).is_some()
        {
            warnings.insert(0, Warning::MemoryUnknown);
        }
        let mut uncertainty = 0.0;
        if let Some(profile) = workload.profile {
            if active_s(profile).map(|s| s * NOTICEABLY_OTHER) < extent(profile.quiet_s()) {
                warnings.push(Warning::Server);
            }
            if profile.partial {
                warnings.push(Warning::PartialProfile);
                uncertainty += PARTIAL_UNCERTAINTY;
            }
            if let Some(ratio) = signals.ssbd_ratio() {
                let noise = figure(profile.probe.as_ref().and_then(|probe| probe.noise));
                // The probe's faults matter as far as the platform's cost follows the probe.
                let follows = self.main.probe.costs[super::Cause::StoreBypass].min(1.0);
                if follows > 0.0 && is_foreign(profile, platform) {
                    warnings.push(Warning::ForeignProbe);
                    uncertainty += follows * FOREIGN_PROBE_UNCERTAINTY * ratio.ln().max(0.2);
                }
                uncertainty += follows * 1.645 * noise.unwrap_or(0.0).min(1.0);
            }
        }
        if uncertainty > 0.0 {
            estimate.widen(uncertainty);
        }
        warnings.extend(scale.warning());
        let [slowdown, low, high] = self.factors(estimate);
        Prediction {
            slowdown,
            low: low.max(1.0),
            high,
            startup_s: self.startup_s(platform, workload, &signals),
            tier: self.main.usable(&signals).tier(),
            native_s: signals.native_s,
            at_sample_size: None,
            features: signals,
            warnings,
        }
    }

    fn startup_s(&self, platform: &Platform, workload: &Workload, run: &Signals) -> f64 {
        let startup = self.main.startup;
        let time = |mib: f64| startup.fixed_s + startup.s_per_gib * mib / 1024.0;
        match startup.per_enclave.then(|| sizing::enclave(platform, workload)).flatten() {
            // With EDMM pages are added as they are used, which the slowdown covers.
            Some(enclave) if enclave.edmm => f64::from(enclave.processes) * time(0.0),
            Some(enclave) => f64::from(enclave.processes) * time(enclave.size_mib as f64),
            None => time(extent(workload.mem_mib).or(run.resident_mib()).unwrap_or(USUAL_MIB)),
        }
    }
}
