//! `teesched-init`: a guest's first process. It sets the guest up like the host, runs one job and
//! reports how it ended. Under the name of a Slurm command, it stands in for that command.

mod attest;
mod files;
mod job;
mod network;
mod port;
mod slurm;
mod streams;
mod system;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail};
use teesched_protocol::{End, PROTOCOL, ToGuest, ToHost};

use crate::port::Port;

fn main() -> ExitCode {
    if std::process::id() != 1 {
        // Slurm's commands are mounted over, so this is the right name even through a link.
        let path = std::env::current_exe().unwrap_or_else(|_| PathBuf::new());
        return slurm::run(&path.file_name().unwrap_or_default().to_string_lossy());
    }
    if let Err(error) = serve() {
        eprintln!("teesched-init: {error:#}");
    }
    // Returning makes the kernel panic, and that ends QEMU.
    ExitCode::FAILURE
}

fn serve() -> Result<()> {
    system::mount_kernel_filesystems()?;
    system::load_modules("base")?;
    let port = Port::open()?;
    port.send(&ToHost::Hello(PROTOCOL));
    port.send(&run(port).map_or_else(|e| ToHost::Failed(format!("{e:#}")), ToHost::Finished));
    // The launcher ends the guest, which is quicker than a shutdown.
    loop {
        std::thread::park();
    }
}

fn run(port: &'static Port) -> Result<End> {
    let ToGuest::Job(spec) = port.receive()? else { bail!("the launcher sent no job") };
    system::configure(&spec)?;
    network::start(spec.network)?;
    let report = spec.attest.as_ref().map(|ask| attest::report(ask).map_err(|e| format!("{e:#}")));
    files::enter_host_tree(&spec)?;
    let status = job::run(&spec, port)?;
    nix::unistd::sync();
    Ok(End { status, oom_kills: system::oom_kills(), report })
}
