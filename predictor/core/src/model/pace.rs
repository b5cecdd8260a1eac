//! How fast a job works, against its sample: on other CPUs, and without a server's idle time.

use super::signals::{NODE_LINES_PER_S, extent};
use teesched_common::profile::Profile;

/// A run that listens is a server if it woke this often, both in all and for each idle second. A
/// script that only sleeps stays far below. A profile that does not say whether it listened needs
/// the second pair.
const SERVERS_WAKE_UPS: (f64, f64) = (100.0, 5.0);
const UNMARKED_WAKE_UPS: (f64, f64) = (1000.0, 100.0);
/// The CPUs of SGX v1 have two channels of memory, and larger ones about one for every four cores.
const LEAST_CHANNELS: f64 = 2.0;
const CORES_PER_CHANNEL: f64 = 4.0;

/// Each figure is the job's over the sample's, for a second of [`active_s`].
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Pace {
    pub busy: f64,
    pub work: f64,
    /// The work, if what the profile does not show turns out badly or well.
    pub least: f64,
    pub most: f64,
}

/// The time that the sample's rates are taken over. A server's wait for its clients is left out.
pub(super) fn active_s(profile: &Profile) -> Option<f64> {
    let (elapsed_s, cpu_s) = (extent(profile.quiet_s())?, extent(profile.cpu_s));
    Some(cpu_s.filter(|_| is_server(profile)).map_or(elapsed_s, |cpu_s| cpu_s.min(elapsed_s)))
}

/// A recording's idle time is a part of the real job.
fn is_server(profile: &Profile) -> bool {
    let wakes = |(in_all, a_second): (f64, f64)| {
        let idle_s = profile.quiet_s()? - profile.cpu_s?;
        Some(profile.voluntary_switches? as f64 >= in_all.max(a_second * idle_s))
    };
    let is_recording = profile.job.is_some() || profile.guest.is_some();
    !is_recording
        && match profile.listens {
            Some(listens) => listens && wakes(SERVERS_WAKE_UPS) == Some(true),
            None => profile.cpu_s < profile.quiet_s() && wakes(UNMARKED_WAKE_UPS) == Some(true),
        }
}

impl Pace {
    /// `lines` are the sample's misses of the cache, had it the job's memory.
    pub fn on(cpus: f64, profile: &Profile, lines: Option<f64>) -> Self {
        let (threads, active_s) =
            (profile.working_threads().map_or(cpus, f64::from), active_s(profile));
        let busy = extent(profile.cpu_s).zip(active_s).map(|(cpu_s, s)| cpu_s / s);
        let gain = |serial: f64| amdahl(serial, cpus) / amdahl(serial, threads);
        let measured = measured_serial_share(profile);

        let pace = if cpus <= threads || profile.is_whole_job() {
            let busy = (cpus / busy.unwrap_or(threads)).min(1.0);
            let work = measured.filter(|_| cpus < threads).map_or(busy, gain);
            Self { busy, work, least: work, most: work }
        } else {
            let channels = LEAST_CHANNELS.max(cpus / CORES_PER_CHANNEL);
            let rate = lines.zip(active_s).map_or(0.0, |(lines, s)| lines / s);
            let fed = |gain: f64| amdahl((rate / (channels * NODE_LINES_PER_S)).min(1.0), gain);
            let shown = busy.filter(|_| threads > 1.0 && !is_server(profile));
            let idle_share = shown.map_or(0.0, |busy| serial_share(1.0, threads, busy));
            let more = gain(idle_share);
            // A sample's serial part may be a start that the real job pays only once.
            let unused = shown.map_or(1.0, |busy| (threads / busy.max(1.0)).max(1.0));
            let without = |serial: f64| fed(gain((serial - idle_share).max(0.0)) * unused);
            let work = fed(more);
            match (measured, shown) {
                (Some(serial), _) => {
                    let work = gain(serial).min(fed(cpus / threads));
                    let most = (work * without(serial)).sqrt().max(work);
                    Self { busy: more.max(work), work, least: work, most }
                }
                (None, Some(_)) => {
                    Self { busy: more, work, least: work.sqrt(), most: without(0.0) }
                }
                (None, None) => Self { busy: more, work, least: 1.0, most: work },
            }
        };
        // What was taken for a server may have waited for a disk, and will do so again.
        let guessed = active_s.zip(extent(profile.quiet_s())).filter(|_| profile.listens.is_none());
        Self { least: pace.least * guessed.map_or(1.0, |(active, all)| active / all), ..pace }
    }
}

/// The gain from `threads`, if the `serial` share of one thread's time gains nothing.
fn amdahl(serial: f64, threads: f64) -> f64 {
    threads / (1.0 + serial * (threads - 1.0))
}

/// The share for which `more` threads work `gain` times as fast as `fewer`.
fn serial_share(fewer: f64, more: f64, gain: f64) -> f64 {
    let gain = gain.clamp(1.0, more / fewer);
    (more - gain * fewer) / (gain * fewer * (more - 1.0) - more * (fewer - 1.0))
}

/// From two samples with different threads.
fn measured_serial_share(profile: &Profile) -> Option<f64> {
    let other = profile.smaller.as_ref().filter(|_| !is_server(profile))?;
    let growth = other.growth_across_threads(profile)?;
    let gain = growth * extent(other.elapsed_s)? / extent(profile.quiet_s())?;
    let (own, others) = (f64::from(profile.working_threads()?), f64::from(other.threads?.max(1)));
    match own.total_cmp(&others) {
        std::cmp::Ordering::Greater => Some(serial_share(others, own, gain)),
        std::cmp::Ordering::Less => Some(serial_share(own, others, 1.0 / gain)),
        std::cmp::Ordering::Equal => None,
    }
}
