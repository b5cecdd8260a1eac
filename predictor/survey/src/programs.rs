//! Which jobs are of one program. Accounting has only their names to tell by.

use std::collections::HashMap;

use serde::Serialize;

const MAX_NAME_CHARS: usize = 64;
/// What Slurm calls a job that has no name of its own.
const UNNAMED: [&str; 6] = ["", "wrap", "sbatch", "bash", "sh", "interactive"];

#[derive(Default)]
pub struct Programs {
    by_stem: HashMap<Box<str>, u32>,
    /// One name of each, and whether it has others.
    names: Vec<(Box<str>, bool)>,
}

#[derive(Debug, Serialize)]
pub struct Program {
    pub name: String,
    /// Whether it also stands for names that differ from it in a number or a sample.
    pub has_other_names: bool,
    pub jobs: u64,
    pub cpu_hours: f64,
}

/// A name without what changes from job to job: numbers, hashes, and Nextflow's `(sample)`.
fn stem(name: &str) -> String {
    let task = name.split('(').next().filter(|task| !task.is_empty()).unwrap_or(name);
    let is_hex = |word: &str| word.bytes().all(|byte| byte.is_ascii_hexdigit());
    if task.len() >= 32 && task.split('-').all(is_hex) {
        return "UUID".into();
    }
    let is_hash = |word: &str| word.len() >= 6 && is_hex(word) && word.contains(char::is_numeric);
    let words = task.split(['_', '-', '.', ' ']).filter(|word| !is_hash(word));
    let stem: String = words.flat_map(str::chars).filter(|c| !c.is_ascii_digit()).collect();
    if stem.is_empty() { name.into() } else { stem }
}

impl Programs {
    pub fn named(&mut self, name: &str) -> u32 {
        let name = name.char_indices().nth(MAX_NAME_CHARS).map_or(name, |(end, _)| &name[..end]);
        let at = *self.by_stem.entry(stem(name).into()).or_insert_with(|| {
            self.names.push((name.into(), false));
            self.names.len() as u32 - 1
        });
        let (shown, has_others) = &mut self.names[at as usize];
        *has_others |= **shown != *name;
        // The same name is shown whatever the order of the rows.
        if name < &**shown {
            *shown = name.into();
        }
        at
    }

    /// A step is named after its program, which says more than a job's name such as `wrap`.
    pub fn with_step(&mut self, job: u32, step: &str) -> u32 {
        let is_unnamed = UNNAMED.contains(&&*self.names[job as usize].0);
        if is_unnamed { self.named(step) } else { job }
    }

    pub fn count(&self) -> usize {
        self.names.len()
    }

    /// Those with the most CPU-hours. `weights` has each program's jobs and CPU-hours.
    pub fn heaviest(&self, weights: &[(u64, f64)], count: usize) -> Vec<Program> {
        let mut named: Vec<_> = self.names.iter().zip(weights).collect();
        named.retain(|((name, _), (_, cpu_hours))| !name.is_empty() && *cpu_hours > 0.0);
        named.sort_unstable_by(|a, b| b.1.1.total_cmp(&a.1.1).then(a.0.cmp(b.0)));
        let program = |((name, others), &(jobs, cpu_hours)): (&(Box<str>, bool), _)| Program {
            name: name.to_string(),
            has_other_names: *others,
            jobs,
            cpu_hours,
        };
        named.into_iter().take(count).map(program).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::stem;

    #[test]
    fn names_that_differ_only_in_a_sample_are_of_one_program() {
        for (one, other) in [
            ("align_S12", "align_S3"),
            ("gatk", "gatk_3fa9c2e1"),
            ("nf-CALL_(liver)", "nf-CALL_(lung)"),
            ("0b9e1f52-7c1d-4a6e-9f3b-2d8c5a7e4b10", "fa11ce00-abcd-4bad-8ace-0123456789ab"),
        ] {
            assert_eq!(stem(one), stem(other));
        }
        assert_ne!(stem("run_facade"), stem("run_decade"));
        assert_ne!(stem("17"), stem(""));
    }
}
