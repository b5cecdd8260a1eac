//! A survey's answer: the costs of all jobs, added up for each platform.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;
use teesched_common::refusal::Code;
use teesched_common::site::{Level, Platform, Site, Tee, is_tag};
use teesched_predictor::model::Model;

use crate::cost::{self, Answer, Cost, Obstacle};
use crate::history::{History, Run, Seen};
use crate::platforms;
use crate::programs::Program;

const PROGRAMS: usize = 5;

/// docs/survey.md describes the keys.
#[derive(Debug, Default, Serialize)]
pub struct Survey {
    pub jobs: u64,
    pub cpu_hours: f64,
    pub platforms: Vec<Total>,
    pub other_tees: Vec<Total>,
    pub programs: Vec<Program>,
    /// How many jobs lack each figure.
    pub missing: BTreeMap<&'static str, u64>,
    /// The jobs that ran more than once.
    pub requeued: u64,
    /// Without any, accounting may not record GPUs.
    pub has_gpu_jobs: bool,
    pub model: String,
    #[serde(flatten)]
    pub seen: Seen,
}

#[derive(Debug, Serialize)]
pub struct Total {
    pub name: String,
    pub tee: Tee,
    pub emulated: bool,
    /// What is assumed of a platform that is not the site's own.
    pub typical_hardware: Option<String>,
    /// The levels that it meets.
    pub levels: Vec<String>,
    pub jobs: u64,
    pub cpu_hours: f64,
    pub extra_cpu_hours: f64,
    pub extra_cpu_hours_range: [f64; 2],
    pub gib_hours: f64,
    pub extra_gib_hours: f64,
    pub extra_gib_hours_range: [f64; 2],
    pub unproven: bool,
    pub not_taken: Vec<NotTaken>,
}

#[derive(Debug, Serialize)]
pub struct NotTaken {
    pub reason: String,
    pub text: &'static str,
    pub jobs: u64,
    pub cpu_hours: f64,
}

/// One platform's sums so far. Each pair is jobs and their CPU-hours.
#[derive(Clone, Default)]
struct Tally {
    taken: (u64, f64),
    cost: Cost,
    refused: BTreeMap<Obstacle, (u64, f64)>,
}

impl Tally {
    fn add(&mut self, answer: Answer, cpu_hours: f64) {
        let sums = match answer {
            Ok(cost) => {
                self.cost += cost;
                &mut self.taken
            }
            Err(obstacle) => self.refused.entry(obstacle).or_default(),
        };
        *sums = (sums.0 + 1, sums.1 + cpu_hours);
    }

    fn total(self, site: &Site, platform: &Platform, is_typical: bool) -> Total {
        let mut not_taken: Vec<_> = self.refused.into_iter().map(not_taken).collect();
        not_taken.sort_by(|a, b| b.cpu_hours.total_cmp(&a.cpu_hours));
        let Cost { extra_cpu_hours: cpu, extra_gib_hours: memory, .. } = self.cost;
        let is_met = |level: &Level| level.needs.iter().all(|need| platform.provides(need));
        let levels = site.levels.iter().filter(|(name, level)| is_tag(name) && is_met(level));
        Total {
            name: platform.name.clone(),
            tee: platform.tee,
            emulated: platform.emulated,
            typical_hardware: is_typical.then(|| platforms::hardware(platform)),
            levels: levels.map(|(name, _)| name.clone()).collect(),
            jobs: self.taken.0,
            cpu_hours: self.taken.1,
            extra_cpu_hours: cpu.value,
            extra_cpu_hours_range: [cpu.low, cpu.high],
            gib_hours: self.cost.gib_hours,
            extra_gib_hours: memory.value,
            extra_gib_hours_range: [memory.low, memory.high],
            unproven: self.cost.is_unproven,
            not_taken,
        }
    }
}

fn not_taken((obstacle, (jobs, cpu_hours)): (Obstacle, (u64, f64))) -> NotTaken {
    let (reason, text) = match obstacle {
        Obstacle::EnclaveSize => ("enclave-size".into(), "too large for an enclave"),
        Obstacle::Refused(code) => {
            let text = match code {
                Code::Gpu => "a GPU",
                Code::MultiNode => "too many nodes",
                Code::Heterogeneous => "a heterogeneous job",
                other => other.about_a_platform().unwrap_or("refused"),
            };
            (code.to_string(), text)
        }
    };
    NotTaken { reason, text, jobs, cpu_hours }
}

/// Each platform's answer for a job. It must take every run.
fn answers(site: &Site, model: &Model, runs: &[Run]) -> Result<Vec<Answer>> {
    let mut sums = vec![Ok(Cost::default()); site.platforms.len()];
    for run in runs.iter().filter(|_| !site.platforms.is_empty()) {
        for (sum, answer) in sums.iter_mut().zip(cost::of(site, model, &run.given, run.used)?) {
            *sum = sum.and_then(|mut sum| answer.map(|cost| sum += cost).map(|()| sum));
        }
    }
    Ok(sums)
}

impl Survey {
    pub(crate) fn of(mut history: History, site: &Site, model: &Model) -> Result<Self> {
        let sites = [platforms::own(site), platforms::typical(site)];
        let mut tallies = sites.each_ref().map(|site| vec![Tally::default(); site.platforms.len()]);
        let mut weights = vec![(0, 0.0); history.programs.count()];
        let mut survey = Self { model: model.version().into(), ..Self::default() };
        for runs in history.jobs() {
            let cpu_hours = runs.iter().map(|run| run.given.cpu_hours()).sum();
            survey.count(&runs, cpu_hours);
            let mut is_taken = false;
            for (site, tallies) in sites.iter().zip(&mut tallies) {
                for (tally, answer) in tallies.iter_mut().zip(answers(site, model, &runs)?) {
                    is_taken |= answer.is_ok();
                    tally.add(answer, cpu_hours);
                }
            }
            if is_taken {
                let weight = &mut weights[runs[0].program as usize];
                *weight = (weight.0 + 1, weight.1 + cpu_hours);
            }
        }
        let [own, typical] = tallies;
        let totals = |site: &Site, tallies: Vec<Tally>, is_typical| -> Vec<Total> {
            let each = site.platforms.values().zip(tallies);
            each.map(|(platform, tally)| tally.total(site, platform, is_typical)).collect()
        };
        survey.platforms = totals(&sites[0], own, false);
        survey.other_tees = totals(&sites[1], typical, true);
        if survey.platforms.is_empty() {
            survey.platforms.append(&mut survey.other_tees);
        }
        survey.programs = history.programs.heaviest(&weights, PROGRAMS);
        survey.seen = std::mem::take(&mut history.seen);
        Ok(survey)
    }

    fn count(&mut self, runs: &[Run], cpu_hours: f64) {
        self.jobs += 1;
        self.cpu_hours += cpu_hours;
        let Run { given, used, .. } = runs[0];
        self.requeued += u64::from(runs.len() > 1 && given.fault != Some(Code::Heterogeneous));
        self.has_gpu_jobs |= given.has_gpu == Some(true);
        // Nothing more need be known of a job that no platform can run.
        for (figure, is_known) in [
            ("cpu_use", used.cpu_s.is_some()),
            ("memory_use", used.resident_mib.is_some()),
            ("io", used.read_mib.and(used.written_mib).is_some()),
            ("memory_asked", given.mem_mib.is_some()),
            ("nodes", given.knows_nodes),
            ("gpus", given.has_gpu.is_some()),
        ] {
            if !is_known && given.fault.is_none() {
                *self.missing.entry(figure).or_default() += 1;
            }
        }
    }
}
