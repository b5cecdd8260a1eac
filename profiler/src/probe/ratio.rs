//! The cost of disabling speculative store bypass, from alternating runs.

pub const MAX_PAIRS: usize = 5;
/// More pairs are run only while the noise is above this, and the repeats have taken less than this.
const ENOUGH_PRECISION: f64 = 0.02;
const PATIENCE_S: f64 = 60.0;

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

fn squared_deviations(values: &[f64]) -> f64 {
    values.iter().map(|value| (value - mean(values)).powi(2)).sum()
}

/// The ratio of geometric means and its standard error. `first_s` is the profiled run, which may
/// have warmed the caches: it shows the noise of a single pair, and never enters the ratio.
/// `time` runs the command once, with the bypass disabled or not, and returns its seconds.
pub fn estimate<E>(
    first_s: f64,
    mut time: impl FnMut(bool) -> Result<f64, E>,
) -> Result<[f64; 2], E> {
    let (mut disabled, mut plain) = (Vec::new(), Vec::new());
    let mut spent_s = 0.0;
    loop {
        // The order flips each time, so that a drift in the machine's speed cancels.
        let leads = plain.len() % 2 == 0;
        for bypass_disabled in [leads, !leads] {
            let elapsed_s = time(bypass_disabled)?;
            spent_s += elapsed_s;
            if bypass_disabled { &mut disabled } else { &mut plain }.push(elapsed_s.ln());
        }
        let pairs = plain.len();
        let variance = if pairs == 1 {
            squared_deviations(&[first_s.ln(), plain[0]])
        } else {
            (squared_deviations(&plain) + squared_deviations(&disabled)) / (2 * pairs - 2) as f64
        };
        let noise = (2.0 * variance / pairs as f64).sqrt();
        if pairs == MAX_PAIRS || spent_s > PATIENCE_S || (pairs > 1 && noise < ENOUGH_PRECISION) {
            return Ok([(mean(&disabled) - mean(&plain)).exp(), noise]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A command whose `n`th run takes `plain_s(n)`, times 2.5 without the bypass.
    fn probe(first_s: f64, plain_s: fn(u32) -> f64) -> (f64, f64, u32) {
        let mut runs = 0;
        let time = |bypass_disabled| {
            runs += 1;
            Ok::<_, ()>(plain_s(runs) * if bypass_disabled { 2.5 } else { 1.0 })
        };
        let [ratio, noise] = estimate(first_s, time).unwrap();
        (ratio, noise, runs)
    }

    #[test]
    fn a_steady_command_needs_two_pairs_and_a_cold_first_run_does_not_count() {
        let (ratio, noise, runs) = probe(9.0, |_| 1.0);
        assert!((ratio - 2.5).abs() < 1e-9 && noise < 1e-9 && runs == 4);
    }

    #[test]
    fn a_drifting_machine_does_not_bias_the_ratio() {
        let (ratio, _, _) = probe(1.0, |run| 1.005_f64.powf(run.into()));
        assert!((ratio - 2.5).abs() < 1e-9);
    }

    #[test]
    fn a_noisy_command_gets_more_runs_and_a_noise_that_covers_the_error() {
        let (ratio, noise, runs) = probe(1.0, |run| [1.0, 1.3, 0.8][run as usize % 3]);
        assert!(runs == 10 && noise > 0.05 && (ratio / 2.5).ln().abs() < 2.0 * noise);
    }

    #[test]
    fn a_long_command_runs_one_pair_and_takes_its_noise_from_the_first_run() {
        let (ratio, noise, runs) = probe(110.0, |_| 100.0);
        assert!((ratio - 2.5).abs() < 1e-9 && (noise - 1.1_f64.ln()).abs() < 1e-9 && runs == 2);
    }
}
