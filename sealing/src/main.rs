//! `teesched-seal`: what `teesched seal`, `data`, `unseal` and `broker` run.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use teesched_bundle::keys::PublicKey;
use teesched_common::EXIT_REFUSED;
use teesched_common::process::warn;
use teesched_seal::broker::{approve, list, revoke, rules, server, setup, store::Store};
use teesched_seal::{measure, premises, seal, unseal};

const UNSEAL_EXAMPLES: &str = "examples:
  teesched unseal bundle -o result";
const BROKER_EXAMPLES: &str = "examples:
  teesched broker init keys
  teesched broker enrol keys receipt.json --name node01
  teesched broker allow keys KEY --name imaging-group
  teesched broker serve keys --listen 0.0.0.0:7443
  teesched broker approve keys align
  teesched broker revoke keys cohort";

#[derive(Parser)]
#[command(name = "teesched", bin_name = "teesched")]
enum Cli {
    Seal(Box<seal::Options>),
    /// Make data sets, which sealed jobs read in place on the cluster
    #[command(subcommand, after_help = seal::data_set::EXAMPLES)]
    Data(Data),
    /// Check a sealed job's result, and decrypt it into stdout, stderr and output/, or an array's
    /// into a directory for each task. Run it where the job or its data was sealed. It exits with
    /// the job's exit code, or with 78 if a result is missing, altered or another job's. It writes
    /// nothing of such a result.
    #[command(after_help = UNSEAL_EXAMPLES)]
    Unseal {
        /// The bundle, with the result that the job wrote there
        bundle: PathBuf,
        /// A new directory
        #[arg(short, long, value_name = "RESULT")]
        output: PathBuf,
        /// Take a trial job's result, even at another path than it was sealed into
        #[arg(long)]
        allow_emulated: bool,
        /// Exit with 0 if the script did, though the cluster sent it the signal of its --signal line
        #[arg(long)]
        allow_signal: bool,
    },
    /// Keep the keys of sealed jobs and data sets, and release each only to a guest that its policy
    /// allows. Run it on the data owner's machine, where the cluster's nodes can reach it and the
    /// cluster's administrators cannot log in. Whoever can read DIR can read the jobs and the data.
    #[command(subcommand, after_help = BROKER_EXAMPLES)]
    Broker(Broker),
}

#[derive(Subcommand)]
enum Data {
    Seal(Box<seal::data_set::Options>),
}

#[derive(Subcommand)]
enum Broker {
    /// Make a broker that takes your own jobs
    Init(setup::Options),
    /// Let another user deposit
    Allow {
        /// The broker's directory
        dir: PathBuf,
        /// As that user's `teesched seal` printed it
        #[arg(value_parser = rules::public_key)]
        key: PublicKey,
        /// For DIR/depositors and the log
        #[arg(long)]
        name: Option<String>,
    },
    /// Let chips have keys. Take their ids from the site's inventory, or from a run that you watched
    #[command(alias = "enroll")]
    Enrol {
        /// The broker's directory
        dir: PathBuf,
        /// AMD's chip id, Intel's PPID, vlek:PROVIDER, a file with a receipt or a report, or `any`
        #[arg(required = true, value_name = "CHIP")]
        chips: Vec<String>,
        /// A note beside each id in DIR/chips
        #[arg(long)]
        name: Option<String>,
    },
    /// Print the measurements of a guest image, as lines for DIR/measurements
    Measure {
        /// Each number of CPUs that jobs may have
        #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "1")]
        cpus: Vec<u32>,
        #[command(flatten)]
        guest: measure::Options,
    },
    /// Print the broker's URL, and answer requests
    Serve {
        /// The broker's directory
        dir: PathBuf,
        /// Where to listen; port 0 takes a free one
        #[arg(long, value_name = "ADDRESS:PORT")]
        listen: String,
        #[command(flatten)]
        premises: premises::Options,
    },
    /// Read a job, and let it have the data sets that it names
    Approve(approve::Options),
    /// Show the data sets, the jobs and their releases
    List {
        /// The broker's directory
        dir: PathBuf,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// End a data set and all that was kept from it, or a job, or a depositor and their jobs
    Revoke {
        /// The broker's directory
        dir: PathBuf,
        /// A name or an id, as `broker list` shows it
        name: String,
    },
}

fn run(cli: Cli) -> Result<u8> {
    match cli {
        Cli::Seal(options) => return seal::run(&options),
        Cli::Data(Data::Seal(options)) => seal::data_set::run(&options)?,
        Cli::Unseal { bundle, output, allow_emulated, allow_signal } => {
            let wishes = unseal::Wishes { allow_emulated, allow_signal, tasks: None };
            return unseal::run(&bundle, &output, &wishes);
        }
        Cli::Broker(Broker::Init(options)) => setup::init(&options)?,
        Cli::Broker(Broker::Enrol { dir, chips, name }) => {
            setup::enrol(&Store::open(&dir)?, &chips, &name.unwrap_or_default())?;
        }
        Cli::Broker(Broker::Allow { dir, key, name }) => {
            Store::open(&dir)?.allow(&key.to_string(), &name.unwrap_or_default())?;
        }
        Cli::Broker(Broker::Measure { cpus, guest }) => guest.print(&cpus)?,
        Cli::Broker(Broker::Serve { dir, listen, premises }) => {
            server::serve(setup::open_to_serve(&dir, &premises)?, &listen)?;
        }
        Cli::Broker(Broker::Approve(options)) => approve::run(&options)?,
        Cli::Broker(Broker::List { dir, json }) => list::run(&Store::open(&dir)?, json)?,
        Cli::Broker(Broker::Revoke { dir, name }) => revoke::run(&Store::open(&dir)?, &name)?,
    }
    Ok(0)
}

fn main() -> ExitCode {
    // A core file would hold keys.
    let _ = nix::sys::resource::setrlimit(nix::sys::resource::Resource::RLIMIT_CORE, 0, 0);
    ExitCode::from(run(teesched_options::parse()).unwrap_or_else(|error| {
        warn(format_args!("{error:#}"));
        if error.is::<unseal::Rejected>() { EXIT_REFUSED } else { 1 }
    }))
}
