//! How long a run would have taken with the CPUs to itself.
//!
//! A thread that waits for a CPU is runnable all the same. So polls show how long the run slept and
//! how many CPUs it wanted meanwhile, whatever else the machine was doing.

#[derive(Debug, Default)]
#[expect(clippy::struct_field_names, reason = "the suffix is the unit")]
pub struct Demand {
    polled_s: f64,
    awake_s: f64,
    wanted_cpu_s: f64,
}

impl Demand {
    /// `wanted` CPUs stand for the time since the last poll.
    pub fn note(&mut self, elapsed_s: f64, wanted: f64) {
        let span_s = elapsed_s - std::mem::replace(&mut self.polled_s, elapsed_s);
        if wanted > 0.0 {
            self.awake_s += span_s;
            self.wanted_cpu_s += span_s * wanted;
        }
    }

    pub fn unloaded_s(&self, elapsed_s: f64, cpu_s: f64) -> f64 {
        if self.awake_s <= 0.0 {
            return elapsed_s;
        }
        let asleep_s = elapsed_s * (1.0 - self.awake_s / self.polled_s);
        elapsed_s.min(asleep_s + cpu_s * self.awake_s / self.wanted_cpu_s)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sleep_counts_and_waiting_for_a_cpu_does_not() {
        for awake_s in [2.0, 7.0] {
            let mut demand = Demand::default();
            demand.note(1.0, 0.0);
            demand.note(1.0 + awake_s, 2.0);
            assert!((demand.unloaded_s(1.0 + awake_s, 4.0) - 3.0).abs() < 1e-9);
        }
    }
}
