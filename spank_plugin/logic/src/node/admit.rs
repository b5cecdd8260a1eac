//! Whether a job may run on this node, and how.

use teesched_common::decision::Decision;
use teesched_common::site::{Owner, Platform, Requirement, Site, is_tag, split_levels};
use teesched_common::{Error, Result, comment, fail};
use teesched_predictor::policy::needed_features;

use super::lineage::Question;
use super::verdict::Verdict;
use crate::daemon::Daemon;
use crate::last_good::{LastGood, may_have_minimums};
use crate::options::Options;

/// A job as it finally stands, after any `scontrol update`.
#[derive(Debug, Clone, Default)]
pub struct Facts<'a> {
    pub uid: u32,
    pub gid: u32,
    pub nodes: u32,
    pub account: Option<&'a str>,
    pub partition: &'a str,
    pub constraints: &'a str,
    pub options: Options<'a>,
}

impl<'a> Facts<'a> {
    /// Reads the prolog's environment, in which only `SPANK_` names are the user's.
    pub fn from_prolog(environment: &[&'a str]) -> Option<Self> {
        let value = |name: &str| {
            environment.iter().find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
        };
        Some(Self {
            uid: value("SLURM_JOB_UID")?.parse().ok()?,
            gid: value("SLURM_JOB_GID")?.parse().ok()?,
            nodes: value("SLURM_JOB_NUM_NODES").and_then(|n| n.parse().ok()).unwrap_or(1),
            account: value("SLURM_JOB_ACCOUNT"),
            partition: value("SLURM_JOB_PARTITION")?,
            constraints: value("SLURM_JOB_CONSTRAINTS").unwrap_or_default(),
            options: Options::read(
                environment.iter().copied().filter(|entry| entry.starts_with("SPANK_")),
            ),
        })
    }
}

/// The site file, or its last good copy.
pub fn read_site(daemon: &Daemon) -> Result<Site> {
    LastGood::default().get(daemon, &daemon.config).cloned()
}

pub fn judge(daemon: &Daemon, site: &Result<Site>, facts: &Facts) -> Verdict {
    match facts.options.decision {
        Some(credential) => tagged(site, facts, |site| verify(daemon, site, credential, facts)),
        None => untagged(daemon, site, facts),
    }
    .unwrap_or_else(refuse)
}

/// For a job whose prolog left no verdict: it started before the plugin was installed, the verdict
/// could not be written, or slurmd skipped the prolog of a job requeued moments ago. In the last
/// case `earlier` is its previous run. Users cannot set AdminComment, so it can be believed.
pub fn judge_unrecorded(
    daemon: &Daemon,
    site: &Result<Site>,
    facts: &Facts,
    admin_comment: &str,
    earlier: Option<Verdict>,
) -> Verdict {
    match earlier {
        _ if !admin_comment.contains(comment::MARK) => untagged(daemon, site, facts),
        Some(Verdict::Launch { decision, record, submitted_ms, .. })
            if admin_comment.contains(&decision.id) =>
        {
            let options = Options { record: record.as_deref(), submitted_ms, ..Options::default() };
            tagged(site, &Facts { options, ..facts.clone() }, |_| Ok(*decision))
        }
        _ => Err(Error(format!(
            "this node has no record of the job's decision; ask your administrator to check {}",
            daemon.state_dir.display()
        ))),
    }
    .unwrap_or_else(refuse)
}

/// What the controller must say about the job's account before this verdict holds.
pub fn open_question(site: &Result<Site>, facts: &Facts, verdict: &Verdict) -> Option<Question> {
    let account = facts.account?;
    let site = site.as_ref().ok().filter(|site| site.has_rules_by_account())?;
    Question::new(site, &site.owner(facts.uid, facts.gid, Some(account)), verdict.meets()?)
}

fn refuse(Error(reason): Error) -> Verdict {
    Verdict::Refuse { reason }
}

fn untagged(daemon: &Daemon, site: &Result<Site>, facts: &Facts) -> Result<Verdict> {
    if facts.options.levels.iter().any(|level| is_tag(level)) {
        fail!(
            "the job is tagged but carries no decision; ask your administrator to check JobSubmitPlugins=tee"
        );
    }
    match site {
        Ok(site) => {
            let (_, minimum) = minimum(site, facts, &[])?;
            if !minimum.is_none() {
                fail!(
                    "the site requires level {0} for this job's account, partition or group; submit it with --tee={0}",
                    minimum.level
                );
            }
        }
        Err(error) if may_have_minimums(&daemon.config) => {
            fail!(
                "this node cannot read the site's minimum levels; tell your administrator: {error}"
            )
        }
        Err(_) => {}
    }
    Ok(Verdict::Leave {
        record: facts.options.record.map(String::from),
        submitted_ms: facts.options.submitted_ms,
    })
}

fn tagged(
    site: &Result<Site>,
    facts: &Facts,
    decision: impl FnOnce(&Site) -> Result<Decision>,
) -> Result<Verdict> {
    let site = site.as_ref().map_err(|e| {
        Error(format!("this node's site file is unusable; tell your administrator: {e}"))
    })?;
    let decision = decision(site)?;
    let platform = site.platform(&decision.platform)?;
    check_place(site, platform, &decision, facts)?;
    let mut meets = site.levels_met(platform);
    if decision.is_sealed() {
        let own: Vec<String> = split_levels(&decision.level).map(Into::into).collect();
        meets.extend(site.levels.keys().filter(|level| site.covers(&own, level)).cloned());
    }
    Ok(Verdict::Launch {
        meets,
        platform: Box::new(platform.clone()),
        decision: Box::new(decision),
        record: facts.options.record.map(String::from),
        submitted_ms: facts.options.submitted_ms,
    })
}

/// The job's owner, and what the job needs if it has the levels `met` and the site's minimums.
fn minimum(site: &Site, facts: &Facts, met: &[String]) -> Result<(Owner, Requirement)> {
    let owner = site.owner(facts.uid, facts.gid, facts.account);
    let levels = site.levels_of(&owner, &[facts.partition], met)?;
    Ok((owner, site.requirement(&levels)?))
}

fn verify(daemon: &Daemon, site: &Site, credential: &str, facts: &Facts) -> Result<Decision> {
    let (payload, signer) = daemon.services.verify(daemon.munge_socket(site), credential).map_err(|fault| {
        Error(format!("munge cannot verify the job's decision ({fault}); submit it again, or tell your administrator"))
    })?;
    // Any user can have munge sign anything.
    if signer != daemon.slurm_uid {
        fail!(
            "the job's decision was signed by uid {signer}, not by the controller; submit it with --tee"
        );
    }
    let decision = Decision::from_json(&payload)?;
    if decision.uid != facts.uid || decision.cluster != daemon.cluster {
        fail!("the job's decision was made for another user or cluster; submit it with --tee");
    }
    Ok(decision)
}

fn check_place(site: &Site, platform: &Platform, decision: &Decision, facts: &Facts) -> Result<()> {
    let label = platform.label();
    let unchanged = platform.tee == decision.tee && platform.emulated == decision.emulated;
    if !unchanged || !decision.needs.iter().all(|need| platform.provides(need)) {
        fail!("platform {label} has changed since the job was routed to it; submit the job again");
    }
    let routed = decision.nodes.unwrap_or(1);
    if facts.nodes > routed {
        fail!(
            "the job now has {} nodes, but was routed with {routed}; submit it again",
            facts.nodes
        );
    }
    if facts.partition != platform.partition() {
        fail!(
            "the job was routed to {label} in partition {}, but was moved to {}; submit it again",
            platform.partition(),
            facts.partition
        );
    }
    let needed = needed_features(facts.constraints);
    if let Some(feature) = platform.constraint.as_deref().filter(|own| !needed.contains(own)) {
        fail!(
            "the job was routed to {label}, but no longer has its constraint {feature}; submit it again"
        );
    }
    let (owner, minimum) = minimum(site, facts, &site.levels_met(platform))?;
    if minimum.missing_from(platform).next().is_some() {
        fail!(
            "the site requires level {0} for this job's account, partition or group, which {label} does not meet; submit it with --tee={0}",
            minimum.level
        );
    }
    if minimum.is_sealed() && !decision.is_sealed() {
        fail!(
            "the site requires level {} for this job's account, partition or group; seal it with `teesched seal`",
            minimum.level
        );
    }
    if !platform.admits(&owner) {
        fail!(
            "{label} is not open to this job's user or account; submit it with an allowed --account"
        );
    }
    Ok(())
}
