//! `teesched image`: builds what guests boot.

mod contents;
mod cpio;
mod kernel;
mod package;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::{Args, Parser};
use nix::fcntl::{Flock, FlockArg};
use nix::sys::stat::{Mode, umask};
use teesched_common::process::warn;
use teesched_image::manifest::{Manifest, file};
use teesched_image::{INSTALLED, Image};

use kernel::Kernel;

const STAGING: &str = ".teesched-build";
const EXAMPLES: &str = "examples:
  teesched image build
  teesched image build -o /opt/guest --kernel linux-image-6.12-amd64
  teesched image build -o /opt/guest --kernel ./linux-image-custom.deb";

/// Build the kernel and initramfs that guests boot. The kernel's package is downloaded and unpacked,
/// never installed, so this needs no root. The same kernel
/// and the same build of teesched give the same bytes.
#[derive(Parser)]
#[command(name = "teesched image", bin_name = "teesched image", after_help = EXAMPLES)]
enum Cli {
    /// Write an image
    #[command(after_help = EXAMPLES)]
    Build(Options),
    /// Print the directory of the image that is used unless another is named
    Path,
}

#[derive(Args)]
struct Options {
    /// Where to write the image
    #[arg(short, long, value_name = "DIR", default_value = INSTALLED)]
    output: PathBuf,
    /// An apt package, a .deb, or a directory with boot/ and lib/modules/ of Linux 6.12 or later
    /// [default: Debian's kernel]
    #[arg(long, value_name = "PACKAGE|DEB|DIR")]
    kernel: Option<PathBuf>,
    /// A build of OVMF to keep in the image, which ordinary guests and `verify` then take
    /// [default: the one that the image has now]
    #[arg(long, value_name = "FILE")]
    firmware: Option<PathBuf>,
    /// Keep the unpacked kernel here for later builds
    #[arg(long, value_name = "DIR")]
    cache: Option<PathBuf>,
    /// Print the image's manifest
    #[arg(long)]
    json: bool,
}

fn main() -> ExitCode {
    let done = match teesched_options::parse() {
        Cli::Build(options) => build(&options),
        Cli::Path => print_path(),
    };
    let Err(error) = done else { return ExitCode::SUCCESS };
    warn(format_args!("{error:#}"));
    ExitCode::FAILURE
}

fn print_path() -> Result<()> {
    println!("{}", Image::open(&teesched_image::folder(None))?.folder.display());
    Ok(())
}

fn build(Options { output, kernel, firmware, cache, json }: &Options) -> Result<()> {
    // Every user's job reads the image.
    umask(Mode::S_IWGRP | Mode::S_IWOTH);
    let earlier = Image::open_any(output).ok();
    check_replaceable(output, earlier.as_ref().map(|image| &image.manifest))?;
    let kept = earlier.filter(|image| firmware.is_none() && !image.manifest.firmware.is_empty());
    let kept = kept.map(|image| image.read(file::FIRMWARE).map(|_| image.path(file::FIRMWARE)));
    let firmware = kept.transpose().context("give --firmware again")?.or(firmware.clone());
    let unwritable =
        || format!("cannot write to {}; run as its owner, or give -o DIR", output.display());
    // Builds take turns, so files that are there now are an interrupted one's.
    let folder =
        fs::create_dir_all(output).and_then(|()| File::open(output)).with_context(unwritable)?;
    let _turn = Flock::lock(folder, FlockArg::LockExclusive);
    let _ = fs::remove_dir_all(output.join(STAGING));
    let scratch = tempfile::Builder::new().prefix(STAGING).rand_bytes(0).tempdir_in(output);
    let scratch = scratch.with_context(unwritable)?;
    let cache = cache.clone().unwrap_or_else(|| scratch.path().join("kernel"));
    let linux = Kernel::newest_in(&package::unpacked(kernel.as_deref(), &cache)?)?;
    let (manifest, mut files) = contents::assemble(&linux, firmware.as_deref())?;
    let text = serde_json::to_string_pretty(&manifest)? + "\n";
    files.push((file::MANIFEST, text.clone().into()));

    // Running guests keep the old files, and nothing is replaced until all has been written.
    let staged = |name: &str| scratch.path().join(name);
    for (name, content) in &files {
        fs::write(staged(name), content).with_context(unwritable)?;
    }
    for name in file::ALL {
        if files.iter().any(|(new, _)| *new == name) {
            fs::rename(staged(name), output.join(name)).with_context(unwritable)?;
        } else if output.join(name).exists() {
            fs::remove_file(output.join(name)).with_context(unwritable)?;
        }
    }
    if *json {
        print!("{text}");
    } else {
        println!("Wrote a guest image with Linux {} to {}", manifest.kernel, output.display());
    }
    Ok(())
}

/// A directory such as /boot has files of the same names.
fn check_replaceable(output: &Path, earlier: Option<&Manifest>) -> Result<()> {
    for name in file::ALL {
        let is_its = |own: &Manifest| name == file::MANIFEST || own.sha256.contains_key(name);
        ensure!(
            output.join(name).symlink_metadata().is_err() || earlier.is_some_and(is_its),
            "the guest image would overwrite {}, which is not part of one; give another directory \
             to -o, or remove that file",
            output.join(name).display()
        );
    }
    Ok(())
}
