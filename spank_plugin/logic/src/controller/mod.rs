//! The controller's part: decide, rewrite, sign and record.

mod audit;
mod case;
mod refusal;
mod route;
mod signer;
mod snapshot;
pub mod submission;

use std::borrow::Cow;
use std::path::PathBuf;

use teesched_common::asked::{self, script, script::Directives};
use teesched_common::refusal::Code;
use teesched_common::site::{Owner, Site, is_tag, split_levels};
use teesched_common::{load, step};
use teesched_predictor::model::Model;

use self::case::{Case, Router};
pub use self::route::Route;
use self::{audit::Audit, refusal::Refusal, snapshot::Snapshot, submission::Submission};
use crate::daemon::Daemon;
use crate::last_good::{LastGood, may_have_minimums};
use crate::users::Users;

#[derive(Debug, Clone, PartialEq)]
pub enum Answer {
    /// Not ours; with a note for the user where one is due.
    Leave(Option<String>),
    Launch(Box<Route>),
    Refuse(String),
}

/// What slurmctld keeps between submissions.
#[derive(Default)]
pub struct Controller {
    site: LastGood<Site>,
    model: LastGood<Model>,
    users: Users,
    snapshot: Snapshot,
    router: Router,
    audit: Audit,
}

impl Controller {
    pub fn submit(&mut self, daemon: &Daemon, job: &Submission) -> Answer {
        let directives = job
            .script
            .map(|s| script::scan(&String::from_utf8_lossy(script::unguarded(s))))
            .unwrap_or_default();
        let mut levels = job.levels();
        levels.extend(
            directives.levels.iter().flat_map(|value| split_levels(value)).map(String::from),
        );
        let site = self.site.get(daemon, &daemon.config);
        let mut owner = Owner::default();
        let now = load::now();
        let unknown_minimum = match &site {
            Ok(site) => {
                if let Some(groups) = site.named_groups() {
                    owner = self.users.look_up(job.uid, job.gid, &groups);
                }
                owner.account = job.account.map(String::from);
                if site.has_rules_by_account() {
                    if let Some(load) = self.snapshot.get(daemon, &site.load_path(), now) {
                        load.complete(&mut owner, job.uid);
                    }
                }
                match site.levels_of(&owner, &job.partitions(), &levels) {
                    Ok(all) => {
                        levels = all;
                        None
                    }
                    Err(fault) => Some(Refusal::new(Code::Groups, &fault.0)),
                }
            }
            Err(fault) if may_have_minimums(&daemon.config) => {
                let reason = "the site's minimum levels cannot be read; tell your administrator";
                Some(Refusal::new(Code::Config, &format!("{reason}: {fault}")))
            }
            Err(_) => None,
        };
        let mistake = unknown_minimum
            .or_else(|| mistake(job, site.as_ref().ok().copied(), &levels, &directives));
        if mistake.is_none() && !levels.iter().any(|level| is_tag(level)) {
            let stray = levels.is_empty() && job.options.affect_routing();
            let commented = directives.commented_line.filter(|_| levels.is_empty()).map(|line| {
                format!("the --tee on line {line} is in a comment, so this job runs unprotected")
            });
            return Answer::Leave(commented.or(stray.then(|| "this job has no --tee=LEVEL, so it runs unprotected and its other --tee options do nothing".into())));
        }

        let Some(id) = random_id() else {
            return Answer::Refuse("refused: no random numbers yet; try again".into());
        };
        let case = Case { daemon, job, levels, owner, id, now };
        let result = match (mistake, &site) {
            (Some(refusal), _) => Err(refusal),
            (None, Err(fault)) => Err(Refusal::site_fault(Code::Config, &fault.0)),
            (None, Ok(site)) => self
                .model
                .get(daemon, &site.model_path())
                .map_err(|fault| Refusal::site_fault(Code::Model, &fault.0))
                .and_then(|model| {
                    let load = self.snapshot.get(daemon, &site.load_path(), now);
                    self.router.route(&case, site, model, load)
                }),
        };

        let requirement = site.as_ref().ok().and_then(|site| site.requirement(&case.levels).ok());
        let log: PathBuf = site
            .map_or_else(|_| daemon.state_dir.join("audit.jsonl"), |site| site.audit_log.clone());
        let (reasons, message, decision) = match &result {
            Ok((route, decision, _)) => (&[][..], &route.message, Some(decision)),
            Err(refusal) => (&refusal.codes[..], &refusal.message, None),
        };
        let level = requirement.as_ref().map_or("unknown", |requirement| &requirement.level);
        let entry = audit::Entry {
            format: audit::FORMAT,
            id: &case.id,
            time: now as u64,
            uid: job.uid,
            account: case.owner.account.as_deref(),
            level,
            test_only: job.options.test_only,
            reasons,
            message,
            decision,
            features: result.as_ref().ok().map(|(.., signals)| audit::features(signals)),
        };
        self.audit.append(daemon, &log, &entry);
        match result {
            Ok((route, ..)) => Answer::Launch(Box::new(route)),
            Err(refusal) => Answer::Refuse(refusal.message),
        }
    }

    /// Reads the site file and the model, so that there are last good copies before any edit.
    pub fn start(&mut self, daemon: &Daemon) {
        if let Ok(site) = self.site.get(daemon, &daemon.config) {
            let _ = self.model.get(daemon, &site.model_path());
        }
    }

    pub fn flush(&self) {
        self.audit.flush();
    }
}

/// Ways in which a user believes that a job is protected when it would not be.
fn mistake(
    job: &Submission,
    site: Option<&Site>,
    levels: &[String],
    directives: &Directives,
) -> Option<Refusal> {
    if let Some(line) = directives.ignored_line {
        return Some(Refusal::new(
            Code::LateDirective,
            &format!(
                "Slurm ignores the `#SBATCH --tee` on line {line}; write it in capitals at the start of a line, above the first command"
            ),
        ));
    }
    let is_lost = |level: &str| match site {
        Some(site) => !site.covers(levels, level),
        None => is_tag(level) && levels.is_empty(),
    };
    if let Some((level, line)) = directives.unread.iter().find(|(level, _)| is_lost(level)) {
        let reason = format!(
            "Slurm does not read the --tee on line {line}; write `#SBATCH --tee={level}` on a line of its own, or start that line with ## if it is only a comment"
        );
        return Some(Refusal::new(Code::LateDirective, &reason));
    }
    let misplaced = job.misplaced();
    if !misplaced.is_empty() {
        let site = site.map_or_else(|| Cow::Owned(Site::reference()), Cow::Borrowed);
        if let Some(reason) = asked::objection(&site, &misplaced, levels) {
            return Some(Refusal::new(Code::Option, &reason));
        }
    }
    (levels.is_empty() && job.options.platform.is_some())
        .then(|| Refusal::new(Code::Option, step::PLATFORM_ALONE))
}

fn random_id() -> Option<String> {
    let mut bytes = [0u8; 16];
    // slurmctld holds its locks here, so this must not wait for entropy.
    let filled = rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::NONBLOCK);
    (filled == Ok(bytes.len())).then(|| hex::encode(bytes))
}
