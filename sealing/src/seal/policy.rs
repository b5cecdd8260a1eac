//! Which guests may have a job's key, how often and until when.

use teesched_bundle::broker::{Limits, Policy};
use teesched_bundle::bytes::Digest;
use teesched_verify::input::tcb_levels;

use crate::{now, seconds};

const USUAL_LIFETIME: u64 = 14 * 86400;
const USUAL_RELEASES: u32 = 3;

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The job must start within this time, written as for sbatch's --time [default: 14-0, or the
    /// broker's most]
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    expires: Option<u64>,
    /// How often the job may start, requeues included [default: 3, or the broker's most]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    releases: Option<u32>,
    /// The least SEV-SNP firmware, beside the broker's floor for each chip
    #[arg(long, value_name = "B,T,S,M[,F]", value_parser = tcb_levels)]
    min_tcb: Option<Box<[u8]>>,
    /// Also an emulated guest, which protects nothing: for test data only
    #[arg(long)]
    pub allow_emulated: bool,
}

impl Options {
    /// What the job asks of a broker that has these limits.
    pub fn asked(&self, most: &Limits) -> Limits {
        Limits {
            emulated: self.allow_emulated,
            lifetime: self.expires.unwrap_or(USUAL_LIFETIME.min(most.lifetime)),
            releases: self.releases.unwrap_or(USUAL_RELEASES.min(most.releases)),
        }
    }

    pub fn of(&self, manifest: Digest, measurements: Vec<String>, most: &Limits) -> Policy {
        let Limits { emulated, lifetime, releases } = self.asked(most);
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
