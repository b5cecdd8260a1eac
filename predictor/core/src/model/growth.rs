//! Which of a sample's costs grow with the job, and which are paid once.
//!
//! A smaller sample shows it. Without one, a script's first processes, the first touches of
//! their memory and the input that fills it are taken as paid once, and everything else as a rate.

use super::signals::{PAGES_PER_MIB, extent};
use teesched_common::profile::{LEAST_GROWTH, Profile, Sample};

/// A script that starts more processes than this is taken to start the others in a loop. A
/// judgement: a few pipelines stay below it.
pub(super) const FIXED_FORKS: f64 = 32.0;
const PAGE_BYTES: f64 = 4096.0;

#[derive(Clone, Copy)]
pub(super) struct Growth<'a> {
    pub profile: &'a Profile,
    /// The job's work over the sample's.
    pub work: f64,
}

impl Growth<'_> {
    /// The smaller sample, and the share of this one's work that it lacks.
    fn smaller(&self) -> Option<(&Sample, f64)> {
        let smaller = self.profile.smaller.as_ref()?;
        let growth = smaller.growth_to(self.profile).filter(|growth| *growth >= LEAST_GROWTH)?;
        Some((smaller, 1.0 - 1.0 / growth))
    }

    /// How much more of a total each further sample's worth of work brings, if two samples show it.
    fn measured_rate(&self, keys: &[&str], count: f64) -> Option<f64> {
        let (smaller, added) = self.smaller()?;
        let before: Option<f64> = keys.iter().map(|k| Some(*smaller.totals.get(*k)? as f64)).sum();
        Some((count - before?).max(0.0) / added)
    }

    /// The job's total, from the sample's `count` of the `keys`. Up to `fixed` of it is assumed to
    /// be paid once.
    pub fn total(&self, keys: &[&str], count: f64, fixed: f64) -> f64 {
        let rate = self.measured_rate(keys, count).unwrap_or((count - fixed).max(0.0));
        count * self.work.min(1.0) + rate * (self.work - 1.0).max(0.0)
    }

    /// The job's total of events that each page of a process has once. It has `memory` times the
    /// sample's pages.
    pub fn per_page(&self, key: &str, count: f64, memory: f64) -> f64 {
        let processes = 1.0 + (self.profile.forks.unwrap_or(0) as f64).min(FIXED_FORKS);
        self.filling(&[key], count, self.resident_pages().unwrap_or(0.0) * processes, memory)
    }

    /// The job's bytes of I/O. As much as fills its memory is assumed to be an input, read once.
    pub fn io_bytes(&self, memory: f64) -> Option<f64> {
        let (read, written) = (self.profile.read_bytes? as f64, self.profile.written_bytes? as f64);
        let input = (self.resident_pages().unwrap_or(0.0) * PAGE_BYTES).min(read);
        Some(self.filling(&["read_bytes", "written_bytes"], read + written, input, memory))
    }

    /// Like [`Self::total`], but up to `once` of the count is assumed to grow with the memory.
    fn filling(&self, keys: &[&str], count: f64, once: f64, memory: f64) -> f64 {
        let once = once.min(count);
        match self.measured_rate(keys, count) {
            Some(_) => self.total(keys, count, 0.0),
            None => once * memory + (count - once) * self.work,
        }
    }

    pub fn resident_pages(&self) -> Option<f64> {
        Some(extent(self.profile.peak_resident_mib)? * PAGES_PER_MIB)
    }

    /// The most memory that the job would use, if two samples show it. `work` may be infinite.
    pub fn most_resident_mib(&self) -> Option<f64> {
        let (smaller, added) = self.smaller()?;
        let (before, now) =
            (extent(smaller.peak_resident_mib)?, extent(self.profile.peak_resident_mib)?);
        let grows = smaller.is_outgrown_by(self.profile)?;
        Some(if grows { now + (now - before) / added * (self.work - 1.0).max(0.0) } else { now })
    }
}
