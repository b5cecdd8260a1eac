//! A choice in words, for the user and for the record.

use super::rank::Edge;
use super::reason::{duration, roughly};
use super::{Candidate, Choice, Need, Offer, Reason};
use crate::model::Prediction;
use teesched_common::decision::Tier;
use teesched_common::slurm::layout::Spread;

/// The other answer for a stretched sample, where it matters.
fn second_answer(prediction: &Prediction) -> Option<String> {
    let other = prediction.at_sample_size.filter(|other| other.differs)?;
    Some(format!(
        "; the prediction is for a job that fills --mem, and at the sample's {:.0} MiB it is \
         {:.2}x ({:.2} to {:.2}); `teesched profile --smaller` shows which holds",
        other.mem_mib, other.slowdown, other.low, other.high
    ))
}

/// What a job on several nodes must hear of its link.
fn about_link(prediction: &Prediction) -> impl Iterator<Item = String> {
    let warnings = prediction.warnings.iter().filter(|warning| warning.is_about_link());
    warnings.map(|warning| format!("; {warning}"))
}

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

    /// How far it is from taking the job. A request is easier to change than what a job does.
    fn distance(&self) -> (bool, usize, bool) {
        let needs_another_job = |reason: &Reason| {
            matches!(
                reason,
                Reason::Lacks(Need::Used(_) | Need::SharedPipe) | Reason::OneNode { .. }
            )
        };
        let is_unproven = self.reasons.contains(&Reason::Unproven);
        (self.reasons.iter().any(needs_another_job), self.reasons.len(), is_unproven)
    }

    fn cost_s(&self) -> f64 {
        self.offer.as_ref().map_or(f64::INFINITY, |offer| offer.bid.cost_s())
    }

    fn help(&self) -> String {
        let remedies: Vec<String> = self.reasons.iter().filter_map(Reason::remedy).collect();
        let is_slow = |r: &Reason| matches!(r, Reason::Ceiling { .. } | Reason::Time { .. });
        let profile = match self.offer.as_ref().filter(|_| self.reasons.iter().any(is_slow)) {
            Some(offer) if offer.prediction.tier == Tier::Request => {
                "; a --tee-profile would sharpen the prediction".into()
            }
            offer => offer.and_then(|offer| second_answer(&offer.prediction)).unwrap_or_default(),
        };
        let slow = self.offer.iter().filter(|_| self.reasons.iter().any(is_slow));
        let link: String = slow.flat_map(|offer| about_link(&offer.prediction)).collect();
        format!(
            "  what would help on {}: {}{profile}{link}",
            self.platform.name,
            remedies.join(", and ")
        )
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
        let Spread { fewest_nodes, most_nodes, .. } = limits.footprint.spread;
        let rate = limits.mem_per_cpu_mib.filter(|_| most_nodes > 1);
        let nodes = (most_nodes > 1).then(|| {
            let each = if rate.is_some() { "for each CPU, on" } else { "on each of" };
            let from = if fewest_nodes < most_nodes {
                format!("{fewest_nodes} to ")
            } else {
                String::new()
            };
            format!(" {each} {from}{most_nodes} nodes")
        });
        let cpus = match limits.least_cpus {
            Some(cpus) if most_nodes == 1 => {
                Some(format!(" on up to {cpus} CPUs, because of MaxMemPerCPU"))
            }
            Some(cpus) if cpus > limits.footprint.spread.least_cpus => {
                Some(format!(" with at least {cpus} CPUs each, because of MaxMemPerCPU"))
            }
            _ => None,
        };
        let wait = offer.wait_s.map(|wait_s| match wait_s {
            ..1.0 => "; no wait expected".into(),
            _ => format!("; expected wait about {}", roughly(wait_s)),
        });
        let outage = self.outage.as_ref().map(|why| format!("; it will wait, because {why}"));
        let own = (limits.is_recorded && !(limits.default_time && limits.default_mem))
            .then(|| "; without --time and --mem, both would come from that run".into());
        let tie = self.tie().map(|(rival, edge)| format!("; it ties with {rival}, and {edge}"));
        let sample = (self.shortfall)
            .map(|why| format!("; the recording counts only as a sample, because {why}"));
        let more: String = [nodes, cpus, sample, tie, wait, outage, own, second_answer(prediction)]
            .into_iter()
            .flatten()
            .chain(about_link(prediction))
            .collect();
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
            rate.or(limits.mem_mib)
                .map_or_else(|| "the whole node's".into(), |mib| format!("{mib}M")),
            note(limits.default_mem, by_default),
            note(
                limits.default_time && prediction.native_s.is_some() && !limits.is_recorded,
                "; predicted for a job as short as the profile, so give --time if it is longer"
            ),
        ))
    }

    /// The platform that may be faster than the chosen one, but by less than the prediction can tell.
    fn tie(&self) -> Option<(&str, Edge)> {
        let (_, own) = self.chosen()?;
        let looks_faster = |rival: &Offer| {
            rival.bid.cost_s() < own.bid.cost_s()
                || rival.prediction.slowdown < own.prediction.slowdown
        };
        let loses = |rival: &Offer| own.bid.edge_over(&rival.bid).is_some() && looks_faster(rival);
        (self.candidates.iter())
            .filter(|rival| rival.reasons.is_empty() && rival.offer.as_ref().is_some_and(loses))
            .min_by(|a, b| a.cost_s().total_cmp(&b.cost_s()))
            .and_then(|r| {
                Some((r.platform.name.as_str(), own.bid.edge_over(&r.offer.as_ref()?.bid)?))
            })
    }

    fn refusal(&self) -> String {
        let mut lines =
            vec![format!("refused: no platform can run this {} job", self.requirement.level)];
        lines.extend(
            self.candidates.iter().map(|c| format!("  {}: {}", c.platform.label(), c.objections())),
        );
        let mut possible: Vec<_> = self.candidates.iter().filter(|c| !c.fails_level()).collect();
        possible.sort_by(|a, b| {
            a.distance().cmp(&b.distance()).then(a.cost_s().total_cmp(&b.cost_s()))
        });
        if possible.is_empty() {
            lines.push(
                "  what would help: ask your administrator for a platform that meets this level"
                    .into(),
            );
        }
        // An enclave that only waits for evidence is a second way out.
        let unproven = possible.iter().position(|c| c.reasons == [Reason::Unproven]);
        let shown = possible.iter().enumerate().filter(|(at, _)| *at == 0 || Some(*at) == unproven);
        lines.extend(shown.map(|(_, candidate)| candidate.help()));
        lines.join("\n")
    }

    /// In a sentence, why the chosen platform won.
    pub fn why_chosen(&self) -> Option<String> {
        let (winner, offer) = self.chosen()?;
        let best = |reasons: &[Reason]| {
            (self.candidates.iter())
                .filter(|rival| rival.reasons == reasons && rival.platform.name != winner.name)
                .map(|rival| (rival.platform.label(), rival.cost_s()))
                .min_by(|a, b| a.1.total_cmp(&b.1))
        };
        if let Some((rival, edge)) = self.tie() {
            return Some(format!(
                "it differs from {rival} by less than the prediction can tell, and {edge}"
            ));
        }
        let is_sooner =
            |(_, cost_s): &(String, f64)| self.outage.is_some() || *cost_s < offer.bid.cost_s();
        if let Some((name, _)) = best(&[Reason::Unproven]).filter(is_sooner) {
            return Some(format!("{name} may finish sooner, but {}", Reason::Unproven));
        }
        Some(match best(&[]) {
            None => "no other platform can take the job".into(),
            Some((name, cost_s)) => format!(
                "it finishes first, {} included; the next is {name}, which takes {:.2} times as long",
                if offer.wait_s.is_some() { "wait and start-up" } else { "start-up" },
                cost_s / offer.bid.cost_s()
            ),
        })
    }

    /// For each platform, why it was or was not chosen.
    pub fn why(&self) -> Vec<String> {
        let winner = self.chosen();
        let line = |candidate: &Candidate| {
            let label = candidate.platform.label();
            let (Some(offer), Some((best, own)), true) =
                (&candidate.offer, winner, candidate.reasons.is_empty())
            else {
                return format!("{label}: {}", candidate.objections());
            };
            let verdict = match own.bid.edge_over(&offer.bid) {
                _ if best.name == candidate.platform.name => "chosen".into(),
                Some(edge) => format!("about as fast, but {} {edge}", best.name),
                None => "no cheaper".into(),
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
