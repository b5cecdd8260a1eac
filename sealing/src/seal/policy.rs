//! Which guests may have the key of a job or a data set, how often and until when.

use teesched_bundle::broker::{Limits, Policy};
use teesched_bundle::bytes::Digest;
use teesched_verify::hexadecimal::measurement;
use teesched_verify::input::tcb_levels;

use crate::{EMULATED, now, seconds};

pub const HEADING: &str = "Who gets the key";
const USUAL_LIFETIME: u64 = 14 * 86400;
const USUAL_RELEASES: u32 = 3;

#[derive(Clone, Default, clap::Args)]
#[group(skip)]
pub struct Options {
    /// The job must start within this time, written as for sbatch's --time [default: 14-0, or the
    /// broker's most]
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    expires: Option<u64>,
    /// How often each task may start, requeues included [default: 3, or the broker's most]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    releases: Option<u32>,
    /// The least SEV-SNP firmware, beside the broker's floor for each chip
    #[arg(long, value_name = "B,T,S,M[,F]", value_parser = tcb_levels)]
    min_tcb: Option<Box<[u8]>>,
    /// Allow only the measurements given, which you vouch for [default: those of teesched's own
    /// firmware, under SEV-SNP and TDX]
    #[arg(long, value_name = "HEX", value_parser = measurement)]
    pub measurement: Vec<String>,
    /// Also an emulated guest, which protects nothing: for test data only
    #[arg(long)]
    pub allow_emulated: bool,
}

impl Options {
    pub fn of_trial() -> Self {
        Self { allow_emulated: true, ..Self::default() }
    }

    /// What a job asks of a broker that has these limits.
    pub fn asked_by_job(&self, most: &Limits) -> Limits {
        let (lifetime, releases) =
            (USUAL_LIFETIME.min(most.lifetime), USUAL_RELEASES.min(most.releases));
        self.asked_by_set(&Limits { lifetime, releases, ..*most })
    }

    pub fn asked_by_set(&self, most: &Limits) -> Limits {
        Limits {
            emulated: self.allow_emulated,
            lifetime: self.expires.unwrap_or(most.lifetime),
            releases: self.releases.unwrap_or(most.releases),
        }
    }

    /// For the line that says what was sealed.
    pub fn remark(&self) -> String {
        if self.allow_emulated { format!(" as a trial ({EMULATED})") } else { String::new() }
    }

    pub fn of(&self, manifest: Digest, measurements: Vec<String>, asked: &Limits) -> Policy {
        let Limits { emulated, lifetime, releases } = *asked;
        Policy {
            manifest,
            measurements,
            expires: now().saturating_add(lifetime),
            releases,
            min_tcb: self.min_tcb.as_deref().map(Vec::from),
            allow_emulated: emulated,
        }
    }
}
