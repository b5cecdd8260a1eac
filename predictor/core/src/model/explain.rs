//! Why a prediction is what it is, and what would lower it.

use serde::Serialize;

use super::causes::{Cause, Features};
use super::input::{Input, Scale};
use super::link::Cost;
use super::prediction::{Fits, NOTICEABLY_WIDER};
use super::signals::Signals;
use super::warning::Warning;
use teesched_common::decision::Enclave;
use teesched_common::decision::Tier;
use teesched_common::site::{NumaPolicy, Platform};
use teesched_common::sizing;
use teesched_common::workload::Workload;

/// A cause is named from this share of the overhead, and a change from this saving.
const WORTH_SAYING: f64 = 0.05;

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Explanation {
    /// The main causes, largest first.
    pub causes: Vec<Share>,
    pub advice: Vec<Advice>,
    pub enclave: Option<Enclave>,
    /// Why the profile gives a wider interval than the request alone, if it does.
    pub why_wider: Option<Warning>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Share {
    /// The name of a [`Cause`], or `link` or `link-assumed`.
    pub cause: &'static str,
    pub text: &'static str,
    /// Its part of the overhead.
    pub share: f64,
}

/// Where a variant has a `slowdown`, that is the prediction after the change.
#[derive(Debug, Clone, PartialEq, Serialize, thiserror::Error)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Advice {
    #[error("an administrator can set numa_policy = \"interleave\", for about {slowdown:.2}x")]
    Interleave { slowdown: f64 },
    #[error("with {cpus} CPUs the slowdown is about {slowdown:.2}x, so fewer CPU-hours are lost")]
    FewerThreads { cpus: u32, slowdown: f64 },
    #[error("if the job scales well, {cpus} CPUs would win back the lost time")]
    MoreThreads { cpus: u32 },
    #[error("if the job uses OpenMP, set OMP_WAIT_POLICY=active, so that threads do not sleep")]
    ActiveWait,
    #[error("an administrator can set edmm = false, for about {slowdown:.2}x and a slower start")]
    EdmmOff { slowdown: f64 },
    #[error("an administrator can set idle_poll = true, for about {slowdown:.2}x")]
    IdlePoll { slowdown: f64 },
    #[error(
        "the sample's processes were taken to start once; if a larger input starts more, expect \
         up to {slowdown:.2}x, and profile two samples with `--smaller`"
    )]
    SecondSample { slowdown: f64 },
    #[error("work on pieces under {epc_mib:.0} MiB, the size of the EPC, to avoid paging")]
    FitEpc { epc_mib: f64 },
    #[error("read and write in larger blocks, and print less, to make fewer system calls")]
    FewerCalls,
    #[error("every new process builds an enclave; start fewer, or use threads")]
    FewerForks,
    #[error("`teesched profile --probe` measures what disabling store bypass costs this job")]
    Probe,
    #[error("needs an enclave of {size_mib} MiB with {threads} thread slots for each process")]
    EnclaveSize { size_mib: u64, threads: u32 },
}

impl Fits<'_> {
    pub fn explain(
        &self,
        platform: &Platform,
        workload: &Workload,
        link: Option<Cost>,
    ) -> Explanation {
        let job = Input::new(platform, workload);
        let mut causes = self.shares(&job);
        let linked = link.map_or(0.0, |cost| cost.usual);
        if let Some(cost) = link.filter(|_| linked > 0.0) {
            let others = self.log_slowdown(&job.target, &job.signals).exp_m1().max(0.0);
            add_link(&mut causes, cost, linked / (linked + others));
        }
        let mut advice = self.advice(platform, workload, &job, &causes, linked);
        let enclave = sizing::enclave(platform, workload);
        advice.extend(
            enclave
                .as_ref()
                .map(|e| Advice::EnclaveSize { size_mib: e.size_mib, threads: e.threads }),
        );
        let why_wider = workload.profile.and_then(|_| self.why_wider(platform, workload, &job));
        Explanation { causes, advice, enclave, why_wider }
    }

    fn why_wider(&self, platform: &Platform, workload: &Workload, job: &Input) -> Option<Warning> {
        let own = self.one_answer(platform, workload, job);
        let alone = job.signals.limited_to(Tier::Request);
        let (request, _) = self.estimate(&job.target, &alone, Scale::default());
        (own.high / own.low > NOTICEABLY_WIDER * request.width())
            .then(|| self.main.why_wider(&job.target, &job.signals))
    }

    fn shares(&self, job: &Input) -> Vec<Share> {
        let run = self.main.usable(&job.signals);
        let (features, regression) =
            (Features::new(&job.target, &run), self.main.regression(run.tier()));
        let total: f64 = regression.overheads(&features).map(|(_, extra)| extra).sum();
        let mut shares: Vec<Share> = regression
            .overheads(&features)
            .map(|(cause, extra)| Share {
                cause: cause.name(),
                text: cause.text(),
                share: extra / total,
            })
            .filter(|part| part.share >= WORTH_SAYING && self.main.paper.is_none())
            .collect();
        shares.sort_by(|a, b| b.share.total_cmp(&a.share));
        shares
    }

    fn advice(
        &self,
        platform: &Platform,
        workload: &Workload,
        job: &Input,
        causes: &[Share],
        linked: f64,
    ) -> Vec<Advice> {
        let slowdown_of = |job: &Input| self.log_slowdown(&job.target, &job.signals).exp() + linked;
        let now = slowdown_of(job);
        let better = |platform: &Platform, workload: &Workload, saving: f64| {
            Some(slowdown_of(&Input::new(platform, workload)))
                .filter(|new| *new < now * (1.0 - saving))
        };
        let costs = |among: &[Cause]| {
            let share: f64 = causes
                .iter()
                .filter(|c| among.iter().any(|cause| cause.name() == c.cause))
                .map(|c| c.share)
                .sum();
            share * (1.0 - 1.0 / now) >= 2.0 * WORTH_SAYING
        };
        let mut advice = Vec::new();

        let interleaved = Platform { numa_policy: NumaPolicy::Interleave, ..platform.clone() };
        advice.extend(
            better(&interleaved, workload, WORTH_SAYING)
                .map(|slowdown| Advice::Interleave { slowdown }),
        );
        let fixed = Platform { edmm: false, ..platform.clone() };
        advice.extend(
            better(&fixed, workload, WORTH_SAYING).map(|slowdown| Advice::EdmmOff { slowdown }),
        );

        let polling = Platform { idle_poll: Some(platform.tee.is_vm()), ..platform.clone() };
        if costs(&[Cause::Switches, Cause::ContendedSwitches, Cause::IdleThreads]) {
            advice.extend(
                better(&polling, workload, WORTH_SAYING)
                    .map(|slowdown| Advice::IdlePoll { slowdown }),
            );
        }
        if workload.profile.is_some_and(|profile| profile.smaller.is_none()) {
            let sample = Input::new(
                platform,
                &Workload { profile: workload.profile, ..Workload::default() },
            );
            let native_forks = sample.signals.native_forks.map(|forks| forks * job.scale.time);
            let slowdown =
                slowdown_of(&Input { signals: Signals { native_forks, ..job.signals }, ..*job });
            if slowdown > now * (1.0 + 2.0 * WORTH_SAYING) {
                advice.push(Advice::SecondSample { slowdown });
            }
        }

        let cpus = job.signals.threads() as u32;
        let halved = Workload { cpus: Some(cpus.div_ceil(2)), ..*workload };
        if let Some(slowdown) = better(platform, &halved, 3.0 * WORTH_SAYING) {
            advice.push(Advice::FewerThreads { cpus: cpus.div_ceil(2), slowdown });
        } else if scales(&job.signals) && linked < WORTH_SAYING && now > 1.0 + 2.0 * WORTH_SAYING {
            // Brescia et al. (2024) saw Bowtie2 on SGX v2 beat the native run with twice the threads.
            let doubled = Workload { cpus: Some(2 * cpus), ..*workload };
            let fits = platform.max_cpus.is_none_or(|most| 2 * cpus <= most);
            if fits && slowdown_of(&Input::new(platform, &doubled)) < 2.0 {
                advice.push(Advice::MoreThreads { cpus: 2 * cpus });
            }
        }

        let waits =
            [Cause::Switches, Cause::ContendedSwitches, Cause::IdleThreads, Cause::WaitsAssumed];
        if cpus > 1 && costs(&waits) {
            advice.push(Advice::ActiveWait);
        }
        if costs(&[Cause::Paging, Cause::PagingAssumed]) {
            advice.extend(job.target.epc_mib.map(|epc_mib| Advice::FitEpc { epc_mib }));
        }
        if costs(&[Cause::Calls, Cause::ContendedCalls]) {
            advice.push(Advice::FewerCalls);
        }
        if platform.tee.is_enclave() && costs(&[Cause::Forks]) {
            advice.push(Advice::FewerForks);
        }
        let probe_helps = self.main.evidence.is_none_or(|most| most == Tier::Probe);
        if probe_helps && job.signals.tier() == Tier::Profile && costs(&[Cause::StoreBypassAssumed])
        {
            advice.push(Advice::Probe);
        }
        advice
    }
}

/// Gives the link its `share` of the overhead, and the other causes the rest.
fn add_link(causes: &mut Vec<Share>, cost: Cost, share: f64) {
    for other in causes.iter_mut() {
        other.share *= 1.0 - share;
    }
    let (cause, text) = if cost.is_counted {
        ("link", "traffic between nodes")
    } else {
        ("link-assumed", "traffic between nodes (assumed modest)")
    };
    causes.push(Share { cause, text, share });
    causes.retain(|part| part.share >= WORTH_SAYING);
    causes.sort_by(|a, b| b.share.total_cmp(&a.share));
}

/// Whether the run kept several threads busy.
fn scales(run: &Signals) -> bool {
    run.threads() > 1.0 && run.busy().is_some_and(|busy| busy > 0.8 * run.threads())
}
