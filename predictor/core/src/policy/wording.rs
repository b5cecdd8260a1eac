//! A choice in words, for the user and for the record.

use super::reason::{duration, roughly};
use super::{Candidate, Choice, Reason};
use teesched_common::decision::Tier;

impl Candidate<'_> {
    fn fails_level(&self) -> bool {
        matches!(self.reasons.first(), Some(Reason::Level { .. }))
    }

    /// Where the level is not met, nothing else matters.
    pub fn decisive_reasons(&self) -> &[Reason] {
        if self.fails_level() { &self.reasons[..1] } else { &self.reasons }
    }

    fn objections(&self) -> String {
        self.decisive_reasons().iter().map(ToString::to_string).collect::<Vec<_>>().join("; ")
    }
}

impl Choice<'_> {
    /// One line on the route taken; or the refusal, with each platform's reason and what would help.
    pub fn message(&self) -> String {
        if self.requirement.is_none() {
            return "level none: the job is left alone".into();
        }
        self.route().unwrap_or_else(|| self.refusal())
    }

    fn route(&self) -> Option<String> {
        let (platform, offer) = self.chosen()?;
        let (prediction, limits) = (&offer.prediction, &offer.limits);
        let evidence = match prediction.tier {
            _ if limits.is_recorded => "the recorded run",
            Tier::Request => "the request alone",
            Tier::Profile => "the profile",
            Tier::Probe => "the profile and its probe",
        };
        let note = |applies: bool, text: &'static str| if applies { text } else { "" };
        let by_default =
            if limits.is_recorded { " (from that run)" } else { " (from the platform's default)" };
        let capped = limits.capped.map(|whose| match whose {
            "its limit" => " (capped at the platform's limit)".into(),
            _ => format!(" (capped at {whose})"),
        });
        let cpus = (limits.added_cpus > 0)
            .then(|| format!(" on up to {} CPUs, because of MaxMemPerCPU", limits.cpus));
        let wait = offer.wait_s.map(|wait_s| match wait_s {
            ..1.0 => "; no wait expected".into(),
            _ => format!("; expected wait about {}", roughly(wait_s)),
        });
        let hazard = self.hazard.filter(|_| platform.tee.is_enclave());
        let hazard = hazard.map(|hazard| format!("; warning: {hazard}"));
        let own = (limits.is_recorded && !(limits.default_time && limits.default_mem))
            .then(|| "; without --time and --mem, both would come from that run".into());
        let more: String = [cpus, wait, hazard, own].into_iter().flatten().collect();
        Some(format!(
            "{} job goes to {}: predicted {:.2}x ({:.2} to {:.2}) from {evidence}; time {}{}{}, memory {}{}{more}{}",
            self.requirement.level,
            platform.label(),
            prediction.slowdown,
            prediction.low,
            prediction.high,
            limits
                .time_limit_min
                .map_or_else(|| "unlimited".into(), |minutes| duration(minutes.into())),
            note(limits.default_time, by_default),
            capped.unwrap_or_default(),
            limits.mem_mib.map_or_else(|| "the whole node's".into(), |mib| format!("{mib}M")),
            note(limits.default_mem, by_default),
            note(
                limits.default_time && prediction.native_s.is_some() && !limits.is_recorded,
                "; predicted for a job as short as the profile, so give --time if it is longer"
            ),
        ))
    }

    fn refusal(&self) -> String {
        let mut lines =
            vec![format!("refused: no platform can run this {} job", self.requirement.level)];
        lines.extend(
            self.candidates.iter().map(|c| format!("  {}: {}", c.platform.label(), c.objections())),
        );
        let cost = |candidate: &Candidate| {
            candidate.offer.as_ref().map_or(f64::INFINITY, |offer| offer.cost_s)
        };
        let nearest =
            self.candidates.iter().filter(|candidate| !candidate.fails_level()).min_by(|a, b| {
                a.reasons.len().cmp(&b.reasons.len()).then(cost(a).total_cmp(&cost(b)))
            });
        lines.push(match nearest {
            None => {
                "  what would help: ask your administrator for a platform that meets this level"
                    .into()
            }
            Some(nearest) => {
                let remedies: Vec<String> =
                    nearest.reasons.iter().filter_map(Reason::remedy).collect();
                let guessed = nearest
                    .offer
                    .as_ref()
                    .is_some_and(|offer| offer.prediction.tier == Tier::Request)
                    && nearest
                        .reasons
                        .iter()
                        .any(|r| matches!(r, Reason::Ceiling { .. } | Reason::Time { .. }));
                let profile =
                    if guessed { "; a --tee-profile would sharpen the prediction" } else { "" };
                format!(
                    "  what would help on {}: {}{profile}",
                    nearest.platform.name,
                    remedies.join(", and ")
                )
            }
        });
        lines.join("\n")
    }

    /// In a sentence, why the chosen platform won.
    pub fn why_chosen(&self) -> Option<String> {
        let (winner, offer) = self.chosen()?;
        let rivals = self.candidates.iter().filter(|c| c.reasons.is_empty());
        let next = rivals
            .filter(|rival| rival.platform.name != winner.name)
            .filter_map(|rival| Some((rival.platform.label(), rival.offer.as_ref()?.cost_s)))
            .min_by(|a, b| a.1.total_cmp(&b.1));
        Some(match next {
            None => "no other platform can take the job".into(),
            Some((name, cost_s)) if cost_s < offer.cost_s => {
                let doubt = self.hazard.map(|hazard| hazard.to_string());
                let doubt =
                    doubt.as_deref().unwrap_or("only a profile shows that an enclave will do");
                format!("{name} may be faster, but {doubt}")
            }
            Some((name, cost_s)) => format!(
                "it finishes first, {} included; the next is {name}, which takes {:.2} times as long",
                if offer.wait_s.is_some() { "wait and start-up" } else { "start-up" },
                cost_s / offer.cost_s
            ),
        })
    }

    /// For each platform, why it was or was not chosen.
    pub fn why(&self) -> Vec<String> {
        let winner = self.chosen();
        let line = |candidate: &Candidate| {
            let label = candidate.platform.label();
            let (Some(offer), Some((best, best_offer)), true) =
                (&candidate.offer, winner, candidate.reasons.is_empty())
            else {
                return format!("{label}: {}", candidate.objections());
            };
            let verdict = if best.name == candidate.platform.name {
                "chosen"
            } else if offer.cost_s >= best_offer.cost_s {
                "no cheaper"
            } else if self.hazard.is_some() {
                "a VM is preferred, as the job may break in an enclave"
            } else {
                "a VM is preferred without a profile"
            };
            let wait = offer.wait_s.map(|s| format!(", after a wait of {}", roughly(s)));
            let wait = wait.unwrap_or_default();
            format!(
                "{label}: {verdict}, at {:.2}x + {:.0} s{wait}",
                offer.prediction.slowdown, offer.prediction.startup_s
            )
        };
        self.candidates.iter().map(line).collect()
    }
}
