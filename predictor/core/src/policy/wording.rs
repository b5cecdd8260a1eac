//! A choice in words, for the user and for the record.

use super::reason::duration;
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
            Tier::Request => "the request alone",
            Tier::Profile => "the profile",
            Tier::Probe => "the profile and its probe",
        };
        let note = |applies: bool, text: &'static str| if applies { text } else { "" };
        let by_default = " (from the platform's default)";
        Some(format!(
            "{} job goes to {}: predicted {:.2}x ({:.2} to {:.2}) from {evidence}; time {}{}{}, memory {}{}{}",
            self.requirement.level,
            platform.label(),
            prediction.slowdown,
            prediction.low,
            prediction.high,
            limits
                .time_limit_min
                .map_or_else(|| "unlimited".into(), |minutes| duration(minutes.into())),
            note(limits.default_time, by_default),
            note(limits.capped, " (capped at the platform's limit)"),
            limits.mem_mib.map_or_else(|| "the whole node's".into(), |mib| format!("{mib}M")),
            note(limits.default_mem, by_default),
            note(
                limits.default_time && prediction.native_s.is_some(),
                "; chosen for a job as short as the profile, so give --time if it is longer"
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
            } else if offer.cost_s < best_offer.cost_s {
                "a VM is preferred without a profile"
            } else {
                "no cheaper"
            };
            format!(
                "{label}: {verdict}, at {:.2}x + {:.0} s",
                offer.prediction.slowdown, offer.prediction.startup_s
            )
        };
        self.candidates.iter().map(line).collect()
    }
}
