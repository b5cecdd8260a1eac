//! `teesched-init`: a guest's first process, which sets the guest up like the node. Under other
//! names it runs one task or the job's steps, loads a module, or stands in for one of Slurm's
//! commands or for MPI's launcher.

#[cfg(not(any(target_feature = "crt-static", test, clippy)))]
compile_error!("an image has no C library, so cargo must run from a checkout, with image/rustc.sh");

mod account;
mod environment;
mod files;
mod init;
mod link;
mod mpi;
mod originals;
mod processes;
mod proxy;
mod slurm;
mod steps;
mod task;

use std::process::ExitCode;

use teesched_common::asked::command::has;
use teesched_guest::{HOME, MODPROBE, SUPERVISOR, attest, network, system};
use teesched_protocol::{HOLD, STEPS};

fn main() -> ExitCode {
    if std::process::id() == 1 {
        if let Err(error) = init::run() {
            eprintln!("teesched-init: {error:#}");
        }
        // Returning makes the kernel panic, and that ends QEMU.
        return ExitCode::FAILURE;
    }
    // Each name is a mount of this program, so this is the right one even through a link.
    let path = std::env::current_exe().unwrap_or_default();
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let result = match &*name {
        SUPERVISOR => task::supervise(),
        MODPROBE => Ok(system::modprobe()),
        _ if path.as_os_str() == STEPS => steps::serve(),
        _ if path.as_os_str() == HOLD => steps::hold(),
        _ if path.as_os_str() == steps::prolog::PROLOG => steps::prolog::run(),
        "teesched-init" | "init" => Err(anyhow::anyhow!("this program only runs in a guest")),
        _ if has(teesched_common::slurm::COMMANDS, &name) => slurm::run(&path),
        _ => mpi::launch(&path),
    };
    result.unwrap_or_else(|error| {
        eprintln!("teesched: {name}: {error:#}");
        ExitCode::FAILURE
    })
}
