//! A choice in words, for the user and for the record.

use super::reason::{duration, roughly};
use super::{Candidate, Choice, Need, Reason};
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

    /// How far it is from taking the job. A request is easier to change than what a job does.
    fn distance(&self) -> (bool, usize, bool) {
        let needs_another_job =
            |reason: &Reason| matches!(reason, Reason::Lacks(Need::Used(_) | Need::SharedPipe));
        let is_unproven = self.reasons.contains(&Reason::Unproven);
        (self.reasons.iter().any(needs_another_job), self.reasons.len(), is_unproven)
    }

    fn cost_s(&self) -> f64 {
        self.offer.as_ref().map_or(f64::INFINITY, |offer| offer.cost_s)
    }

    fn help(&self) -> String {
        let remedies: Vec<String> = self.reasons.iter().filter_map(Reason::remedy).collect();
        let guessed = self.offer.as_ref().is_some_and(|o| o.prediction.tier == Tier::Request)
            && self
                .reasons
                .iter()
                .any(|r| matches!(r, Reason::Ceiling { .. } | Reason::Time { .. }));
        let profile = if guessed { "; a --tee-profile would sharpen the prediction" } else { "" };
        format!("  what would help on {}: {}{profile}", self.platform.name, remedies.join(", and "))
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
        let outage = self.outage.as_ref().map(|why| format!("; it will wait, because {why}"));
        let own = (limits.is_recorded && !(limits.default_time && limits.default_mem))
            .then(|| "; without --time and --mem, both would come from that run".into());
        let more: String = [cpus, wait, outage, own].into_iter().flatten().collect();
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
        let is_sooner =
            |(_, cost_s): &(String, f64)| self.outage.is_some() || *cost_s < offer.cost_s;
        if let Some((name, _)) = best(&[Reason::Unproven]).filter(is_sooner) {
            return Some(format!("{name} may finish sooner, but {}", Reason::Unproven));
        }
        Some(match best(&[]) {
            None => "no other platform can take the job".into(),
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
            let (Some(offer), Some((best, _)), true) =
                (&candidate.offer, winner, candidate.reasons.is_empty())
            else {
                return format!("{label}: {}", candidate.objections());
            };
            let verdict =
                if best.name == candidate.platform.name { "chosen" } else { "no cheaper" };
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
