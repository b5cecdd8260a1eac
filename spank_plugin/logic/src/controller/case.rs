//! A tagged job on its way from a request to a signed route.

use teesched_common::asked::script;
use teesched_common::decision::{self, Decision, SCRIPT_GUARD, sha256_hex};
use teesched_common::held;
use teesched_common::load::Load;
use teesched_common::refusal::Code;
use teesched_common::site::{Owner, Platform, Site};
use teesched_common::slurm::layout::{Layout, Spread};
use teesched_predictor::model::{Model, Signals};
use teesched_predictor::policy::{self, Choice, Cluster, Offer, Placement, Request};

use super::refusal::Refusal;
use super::route::{self, Route};
use super::signer::Signer;
use super::submission::Submission;
use crate::client::ONLY_STEPS;
use crate::daemon::Daemon;
use crate::users::Users;

pub struct Case<'a> {
    pub daemon: &'a Daemon<'a>,
    pub job: &'a Submission<'a>,
    pub levels: Vec<String>,
    pub owner: Owner,
    pub id: String,
    /// Unix time.
    pub now: f64,
}

/// What only tagged jobs need.
#[derive(Default)]
pub struct Router {
    members: Users,
    signer: Signer,
}

impl Router {
    pub fn route(
        &mut self,
        case: &Case,
        site: &Site,
        model: &Model,
        load: Option<&mut Load>,
    ) -> Result<(Route, Decision, Signals), Refusal> {
        let Case { daemon, job, now, .. } = *case;
        let settings = &daemon.settings;
        job.check_shape(settings)?;
        if !settings.prolog_at_alloc {
            return Err(Refusal::site_fault(Code::Config, "slurm.conf lacks PrologFlags=Alloc"));
        } else if settings.prolog_in_job {
            return Err(Refusal::site_fault(Code::Config, "remove RunInJob from PrologFlags"));
        }
        let profile = job.profile()?.map(|profile| model.as_if_native(site, profile));
        let is_sealed = site.requirement(&case.levels).is_ok_and(|own| own.is_sealed());
        let bundle = is_sealed.then(|| job.sealed_header(now)).transpose()?;
        let groups = load.as_ref().map(|load| load.named_groups()).filter(|all| !all.is_empty());
        let member = groups.map(|groups| self.members.look_up(job.uid, job.gid, &groups));
        let hosts = |list: Option<&str>| list.map(|l| daemon.services.hosts(l)).unwrap_or_default();
        let (nodes, excluded) = (hosts(job.nodes), hosts(job.excluded.filter(|_| load.is_some())));
        let nodes = sorted(&nodes);
        let request = Request {
            levels: case.levels.clone(),
            owner: case.owner.clone(),
            bundle: bundle.as_ref(),
            has_steps: job.has_steps(settings),
            layout: Some(Layout { named_nodes: nodes.len() as u32, ..job.layout }),
            placement: Placement {
                is_admin: [0, daemon.slurm_uid].contains(&job.uid),
                member: member.unwrap_or_default(),
                nodes,
                excluded: sorted(&excluded),
                ..job.placement(now)
            },
            cluster: Cluster {
                default_partition: job.default_partition,
                memory: settings.memory(),
                load: load.as_deref(),
                now,
            },
            ..job.request(profile.as_ref())?
        };
        let choice =
            policy::decide(site, model, &request).map_err(|e| Refusal::new(Code::Option, &e.0))?;
        if request.records {
            choice.requirement.check_recording().map_err(|e| Refusal::new(Code::Record, &e.0))?;
        }
        let (platform, offer) = choice.chosen().ok_or_else(|| Refusal::of_choice(&choice))?;
        let limits = &offer.limits;
        let tasks = route::tasks(job, limits)?;
        let Spread { fewest_nodes, most_nodes, .. } = limits.footprint.spread;
        job.check_command(settings)?;
        let (tres_per_node, step_gres) = route::gres(job, platform, limits, &daemon.gres_prefix);
        let script = job.script.map(script::unguarded);
        let decision = Decision {
            script_sha256: script.map(sha256_hex),
            tasks: tasks.filter(|_| script.is_none()),
            step_gres,
            ports: request.ports,
            ..case.decision(model, &choice, platform, offer)
        };
        let credential = serde_json::to_string(&decision)
            .map_err(|e| e.to_string())
            .and_then(|payload| self.signer.sign(daemon, daemon.munge_socket(site), payload))
            .map_err(|fault| {
                let fault = format!("munge cannot sign the decision ({fault})");
                Refusal::site_fault(Code::Munge, &fault)
            })?;
        let booking = offer.booking.as_ref().filter(|_| job.joins_the_queue(settings, now));
        if let Some((booking, load)) = booking.zip(load) {
            booking.add_to(load);
        }
        let route = Route {
            message: choice.message() + &case.notes(platform, offer),
            partition: decision.partition.clone(),
            features: offer.constraint.clone(),
            tres_per_node,
            admin_comment: route::admin_comment(&decision, job.outside(&daemon.settings), &choice),
            credential,
            script: script.map(|script| [SCRIPT_GUARD.as_bytes(), script].concat()),
            environment: job.guests_environment.clone().map(held::for_node),
            memory: route::memory(limits),
            nodes: fewest_nodes..=most_nodes,
            cpus: limits.least_cpus,
            tasks: tasks.filter(|_| script.is_some()).map(|each| each.saturating_mul(fewest_nodes)),
            time_limit_min: limits.time_limit_min,
            least_time_min: limits.least_time_min,
        };
        Ok((route, decision, offer.prediction.features))
    }
}

fn sorted(names: &str) -> Vec<&str> {
    let mut names: Vec<&str> = names.split_terminator(',').collect();
    names.sort_unstable();
    names.dedup();
    names
}

impl Case<'_> {
    /// The decision, but for what depends on the form of the submission.
    fn decision(
        &self,
        model: &Model,
        choice: &Choice,
        platform: &Platform,
        offer: &Offer,
    ) -> Decision {
        let Self { daemon, job, .. } = *self;
        let (prediction, limits) = (&offer.prediction, &offer.limits);
        let Spread { fewest_nodes, most_nodes, .. } = limits.footprint.spread;
        Decision {
            format: decision::FORMAT,
            id: self.id.clone(),
            issued_at: self.now as u64,
            cluster: daemon.cluster.clone(),
            uid: job.uid,
            level: choice.requirement.level.clone(),
            needs: choice.requirement.needs.clone(),
            platform: platform.name.clone(),
            tee: platform.tee,
            emulated: platform.emulated,
            partition: platform.partition().into(),
            time_limit_min: limits.time_limit_min,
            mem_mib: limits.mem_mib,
            native_mem_mib: limits.native_mem_mib,
            script_sha256: None,
            model: model.version().into(),
            tier: prediction.tier,
            slowdown: prediction.slowdown,
            low: prediction.low,
            high: prediction.high,
            startup_s: prediction.startup_s,
            predicted_s: offer.predicted_s,
            native_s: offer.native_s,
            wait_s: offer.wait_s.map(f64::round),
            native_mem_per_cpu_mib: limits.native_mem_per_cpu_mib,
            tasks: None,
            nodes: Some(most_nodes).filter(|&nodes| nodes > 1),
            fewest_nodes: (fewest_nodes < most_nodes).then_some(fewest_nodes),
            enclave: limits.enclave.clone(),
            step_gres: None,
            ports: Vec::new(),
            why: choice.why(),
        }
    }

    /// What the user should know beside the route.
    fn notes(&self, platform: &Platform, offer: &Offer) -> String {
        let Self { daemon, job, .. } = *self;
        let mut notes = Vec::new();
        let tasks = offer.limits.launchers;
        if tasks > 1 && platform.key_slot_gres.is_some() {
            notes.push(format!(
                "it needs {tasks} key slots on one node, since each task may get a guest of its own (under sbatch they share one)"
            ));
        }
        let names_nodes = job.nodes.or(job.excluded).or(job.reservation).is_some();
        if names_nodes && offer.wait_s.is_none() && job.options.platform.is_none() {
            notes.push("with no snapshot of the queue, --reservation, --nodelist and --exclude play no part in this choice, but --tee-platform does".into());
        }
        let is_unsized = offer.wait_s.is_none() && platform.max_cpus.is_none();
        let is_alone = offer.limits.footprint.spread.most_nodes == 1 && job.layout.max_nodes == 0;
        if is_unsized && is_alone && job.layout.tasks > 1 && platform.links_nodes() {
            notes.push(
                "its tasks get one node, of unknown size, so give --nodes if they need more".into(),
            );
        }
        if job.has_steps(&daemon.settings) {
            notes.push(ONLY_STEPS.into());
        }
        notes.iter().flat_map(|note| ["; ", note]).collect()
    }
}
