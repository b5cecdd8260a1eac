//! The options of `teesched launch`.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use teesched_common::units;

const EXAMPLES: &str = "examples:
  teesched launch --platform sev --mem 2G -- ./align.sh sample.fq
  teesched launch --platform sgx2 --profile align.json --dry-run -- ./align.sh sample.fq
  teesched launch --platform snp --bundle sealed-job --dry-run";

/// Run a command in a platform outside Slurm, or show how it would be started. The command keeps
/// its own streams and exit code. A launch that is refused or fails exits 78.
#[derive(clap::Args)]
#[command(override_usage = "teesched launch --platform NAME [OPTIONS] -- CMD...")]
#[command(after_help = EXAMPLES)]
pub struct Standalone {
    /// The site file [default: $TEESCHED_CONFIG, else teesched.toml beside slurm.conf]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The platform to use
    #[arg(long, value_name = "NAME")]
    pub platform: String,
    /// Size the guest or the enclave from this profile
    #[arg(long, value_name = "FILE|NAME")]
    pub profile: Option<PathBuf>,
    /// Run this sealed job, in place of a command
    #[arg(long, value_name = "DIR", conflicts_with_all = ["argv", "profile"])]
    pub bundle: Option<PathBuf>,
    /// The task to run, if that job is an array
    #[arg(long, value_name = "N", requires = "bundle")]
    pub task: Option<u32>,
    /// CPUs [default: from the profile, else 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=4096))]
    pub cpus: Option<u32>,
    /// The command's own memory, as for sbatch [default: from the profile, else 1G]
    #[arg(long, value_name = "SIZE", value_parser = memory_mib)]
    pub mem: Option<u64>,
    /// Print the QEMU command line or the Gramine manifest, and run nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Leave a receipt, trial-0.json
    #[arg(long)]
    pub receipt: bool,
    /// The command and its arguments
    #[arg(last = true, required_unless_present = "bundle", value_name = "CMD")]
    pub argv: Vec<OsString>,
}

fn memory_mib(text: &str) -> Result<u64> {
    let mib = units::mib(text)?;
    ensure!((1..=1 << 32).contains(&mib), "give a size from 1M to 4096T");
    Ok(mib)
}
