//! `teesched-seal`: what `teesched seal`, `unseal` and `broker` run. Their `--help` has the options.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use teesched_bundle::keys::PublicKey;
use teesched_common::EXIT_REFUSED;
use teesched_common::process::warn;
use teesched_seal::broker::{server, store::Store};
use teesched_seal::{seal, unseal};

#[derive(Parser)]
#[command(name = "teesched", version)]
enum Cli {
    Seal(Box<seal::Options>),
    Unseal {
        bundle: PathBuf,
        #[arg(long)]
        output: PathBuf,
        #[arg(long)]
        allow_emulated: bool,
    },
    Init {
        directory: PathBuf,
        #[arg(long)]
        anyone: bool,
    },
    Allow {
        directory: PathBuf,
        key: PublicKey,
        #[arg(long, default_value = "")]
        name: String,
    },
    Serve {
        directory: PathBuf,
        #[arg(long)]
        listen: String,
    },
}

fn run(cli: Cli) -> Result<u8> {
    match cli {
        Cli::Seal(options) => seal::run(&options)?,
        Cli::Unseal { bundle, output, allow_emulated } => {
            return unseal::run(&bundle, &output, allow_emulated);
        }
        Cli::Init { directory, anyone } => teesched_seal::broker::init(&directory, anyone)?,
        Cli::Allow { directory, key, name } => {
            Store::open(&directory)?.allow(&key.to_string(), &name)?;
        }
        Cli::Serve { directory, listen } => server::serve(Store::open(&directory)?, &listen)?,
    }
    Ok(0)
}

fn main() -> ExitCode {
    // A core file would hold keys.
    let _ = nix::sys::resource::setrlimit(nix::sys::resource::Resource::RLIMIT_CORE, 0, 0);
    ExitCode::from(run(Cli::parse()).unwrap_or_else(|error| {
        warn(format_args!("{error:#}"));
        if error.is::<unseal::Rejected>() { EXIT_REFUSED } else { 1 }
    }))
}
