//! The first program inside the enclave. It does what a manifest cannot, then becomes the job.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use teesched_enclave::INSIDE;

use super::stage;

/// Written just before the job starts; empty without attestation.
pub const QUOTE: &str = "quote";

#[derive(clap::Args)]
pub struct Entry {
    /// Fetch a quote over these bytes
    #[arg(long, value_name = "HEX")]
    report_data: Option<String>,
    /// A variable that a manifest cannot hold
    #[arg(long, value_name = "HEX=HEX")]
    variable: Vec<String>,
    /// The command is in hexadecimal, because a manifest cannot hold part of it
    #[arg(long)]
    hex: bool,
    /// The program, then all of its argv
    #[arg(last = true, num_args = 2.., required = true)]
    words: Vec<String>,
}

impl Entry {
    pub fn run(self) -> Result<ExitCode> {
        let word = |text: &String| if self.hex { bytes(text) } else { Ok(text.into()) };
        let words = self.words.iter().map(word).collect::<Result<Vec<OsString>>>()?;
        let mut command = Command::new(&words[0]);
        command.arg0(&words[1]).args(&words[2..]);
        for (name, value) in self.variable.iter().filter_map(|pair| pair.split_once('=')) {
            command.env(bytes(name)?, bytes(value)?);
        }
        let quote = self.report_data.as_deref().map(quote).transpose().context(
            "cannot get a quote; start aesmd, or set `attestation = false` for this platform",
        )?;
        fs::write(Path::new(INSIDE).join(stage::OUT).join(QUOTE), quote.unwrap_or_default())?;

        let error = command.exec();
        eprintln!("teesched: cannot run {}: {error}", Path::new(&words[0]).display());
        Ok(ExitCode::from(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }))
    }
}

fn bytes(hexadecimal: &str) -> Result<OsString> {
    Ok(OsString::from_vec(hex::decode(hexadecimal)?))
}

fn quote(report_data: &str) -> Result<Vec<u8>> {
    // Gramine takes the data when the file is closed.
    let mut file = File::options().write(true).open("/dev/attestation/user_report_data")?;
    file.write_all(&hex::decode(report_data)?)?;
    drop(file);
    Ok(fs::read("/dev/attestation/quote")?)
}
