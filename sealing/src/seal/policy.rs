//! Which guests may have a job's key, how often and until when.

use anyhow::{Result, ensure};
use teesched_bundle::broker::Policy;
use teesched_bundle::bytes::Digest;
use teesched_common::units;
use teesched_verify::input::tcb_levels;

use crate::now;

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The job must start within this time, written as for sbatch's --time
    #[arg(long, value_name = "TIME", default_value = "14-0")]
    #[arg(value_parser = limit_seconds)]
    expires: u64,
    /// How often the job may start, requeues included
    #[arg(long, value_name = "N", default_value_t = 3)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    releases: u32,
    /// The least SEV-SNP firmware, as for `verify`
    #[arg(long, value_name = "B,T,S,M[,F]", value_parser = tcb_levels)]
    min_tcb: Option<Box<[u8]>>,
    /// Also an emulated guest, which protects nothing: for test data only
    #[arg(long)]
    pub allow_emulated: bool,
}

fn limit_seconds(text: &str) -> Result<u64> {
    let minutes = units::minutes(text)?;
    ensure!(minutes > 0, "that is no limit; give a time, such as 30-0");
    Ok(60 * minutes)
}

impl Options {
    pub fn of(&self, manifest: Digest, measurements: Vec<String>) -> Policy {
        Policy {
            manifest,
            measurements,
            expires: now().saturating_add(self.expires),
            releases: self.releases,
            min_tcb: self.min_tcb.as_deref().map(Vec::from),
            allow_emulated: self.allow_emulated,
        }
    }
}
