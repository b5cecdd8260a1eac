//! Ranking platforms by expected time, with ties going to the one that protects more.

use std::cmp::Ordering;

use teesched_common::site::{Platform, Property, Tee};

/// The weights of the median and of each end of a 90% interval in a mean, and that interval's
/// width in standard deviations (Pearson and Tukey, Biometrika 52, 1965).
const MEDIAN_WEIGHT: f64 = 0.63;
const END_WEIGHT: f64 = 0.185;
const DEVIATIONS: f64 = 3.25;
/// A longer queue is no error of the prediction, so a tie holds only while it adds less than this
/// share of the job's time.
const TIED_WAIT: f64 = 0.1;

/// What a job would cost on one platform.
#[derive(Debug, Clone, Copy)]
pub struct Bid {
    wait_s: f64,
    run_s: f64,
    /// The standard deviation of `run_s`.
    doubt_s: f64,
    protection: (bool, usize, bool),
    tee: Tee,
}

impl Bid {
    /// `factors` are the slowdown and the ends of its interval.
    pub fn new(
        platform: &Platform,
        factors: [f64; 3],
        native_s: f64,
        startup_s: f64,
        wait_s: f64,
    ) -> Self {
        let [slowdown, low, high] = factors;
        let guards = |p: &&Property| **p != Property::SealedJobs && platform.provides(p);
        let properties = Property::BUILT_IN.iter().filter(guards).count();
        Self {
            wait_s,
            run_s: native_s * (MEDIAN_WEIGHT * slowdown + END_WEIGHT * (low + high)) + startup_s,
            doubt_s: native_s * (high - low) / DEVIATIONS,
            // SEV-ES also hides the CPU's registers, which no level asks for.
            protection: (!platform.emulated, properties, platform.tee == Tee::SevEs),
            tee: platform.tee,
        }
    }

    /// The expected time until the job has finished.
    pub fn cost_s(&self) -> f64 {
        self.wait_s + self.run_s
    }

    /// The surer prediction sets the margin, so that a wide interval does not tie with everything.
    fn ties_with(&self, other: &Self) -> bool {
        (self.cost_s() - other.cost_s()).abs() <= self.doubt_s.min(other.doubt_s)
            && (self.wait_s - other.wait_s).abs() <= TIED_WAIT * self.run_s.min(other.run_s)
    }

    /// Why this one is preferred, if the prediction cannot tell the two apart.
    pub fn edge_over(&self, other: &Self) -> Option<Edge> {
        let is_steadier = (self.tee, other.tee) == (Tee::SevSnp, Tee::Tdx);
        match self.protection.cmp(&other.protection) {
            _ if !self.ties_with(other) => None,
            Ordering::Greater => Some(Edge::Protection),
            Ordering::Equal if is_steadier && self.wait_s <= other.wait_s => Some(Edge::WakeUps),
            _ => None,
        }
    }
}

/// What wins a tie.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
pub enum Edge {
    #[strum(to_string = "protects more")]
    Protection,
    /// A wake-up costs twice as much under TDX as under SEV-SNP, and the largest errors in a guest
    /// are jobs whose threads sleep more than their evidence shows.
    #[strum(to_string = "loses less if threads sleep")]
    WakeUps,
}

/// The key of the fastest bid, unless another wins a tie with it.
pub fn best<K: Copy>(bids: &[(K, Bid)]) -> Option<K> {
    let by_cost = |a: &&(K, Bid), b: &&(K, Bid)| a.1.cost_s().total_cmp(&b.1.cost_s());
    let fastest = bids.iter().min_by(by_cost)?;
    let tied = || bids.iter().filter(|(_, bid)| bid.ties_with(&fastest.1));
    let is_beaten = |bid: &Bid| tied().any(|(_, other)| other.edge_over(bid).is_some());
    Some(tied().filter(|(_, bid)| !is_beaten(bid)).min_by(by_cost).unwrap_or(fastest).0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bid(tee: Tee, factors: [f64; 3], wait_s: f64) -> (Tee, Bid) {
        (tee, Bid::new(&Platform::reference(tee), factors, 3600.0, 10.0, wait_s))
    }

    #[test]
    fn protection_decides_only_what_the_prediction_cannot() {
        let sev = bid(Tee::Sev, [1.02, 1.0, 1.5], 0.0);
        let against = |factors, wait_s| best(&[sev, bid(Tee::SevSnp, factors, wait_s)]).unwrap();
        assert_eq!(against([1.07, 1.0, 1.6], 0.0), Tee::SevSnp);
        assert_eq!(against([1.07, 1.0, 1.6], 120.0), Tee::SevSnp);
        assert_eq!(against([1.02, 1.0, 1.5], 500.0), Tee::Sev);
        assert_eq!(against([1.5, 1.2, 2.0], 0.0), Tee::Sev);
    }

    #[test]
    fn between_equals_the_shorter_queue_wins_and_then_snp() {
        let (sev, tdx) =
            (bid(Tee::Sev, [1.01, 1.0, 1.5], 0.0), bid(Tee::Tdx, [1.02, 1.0, 1.5], 0.0));
        let against = |wait_s| best(&[sev, tdx, bid(Tee::SevSnp, [1.04, 1.0, 1.5], wait_s)]);
        assert_eq!([against(0.0), against(60.0)], [Some(Tee::SevSnp), Some(Tee::Tdx)]);
    }

    #[test]
    fn a_wide_interval_counts_against_a_platform() {
        let (guest, enclave) = (bid(Tee::Tdx, [1.1, 1.0, 1.4], 0.0), [1.05, 1.0, 15.0]);
        assert_eq!(best(&[bid(Tee::Sgx1, enclave, 0.0), guest]), Some(Tee::Tdx));
    }

    #[test]
    fn an_emulated_platform_protects_less_than_any_other() {
        let emulated = Platform { emulated: true, ..Platform::reference(Tee::SevSnp) };
        let pretender = (Tee::SevSnp, Bid::new(&emulated, [1.02, 1.0, 1.5], 3600.0, 10.0, 0.0));
        assert_eq!(best(&[pretender, bid(Tee::Sev, [1.03, 1.0, 1.5], 0.0)]), Some(Tee::Sev));
    }
}
