//! Sending MPI over the link between guests, whatever a site's modules set for its own network.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Mutex;

use anyhow::{Context, Result};
use nix::mount::MsFlags;
use teesched_common::asked::command::has;
use teesched_protocol::STEPS;

use crate::environment::{self, Variables};
use crate::link::INTERFACE;
use crate::{originals, system};

const LAUNCHERS: &str = "mpirun mpiexec orterun prterun oshrun mpirun.openmpi mpiexec.openmpi \
    mpirun.mpich mpiexec.mpich mpiexec.hydra";
/// What chooses a transport, for Open MPI, UCX, libfabric and Intel MPI.
const TRANSPORTS: [(&str, &str); 8] = [
    ("OMPI_MCA_pml", "^ucx,cm,yalla"),
    ("OMPI_MCA_btl", "self,vader,tcp"),
    ("OMPI_MCA_osc", "^ucx"),
    ("OMPI_MCA_coll_hcoll_enable", "0"),
    ("UCX_TLS", "self,sm,tcp"),
    ("FI_PROVIDER", "tcp"),
    ("I_MPI_FABRICS", "shm:ofi"),
    ("I_MPI_OFI_PROVIDER", "tcp"),
];
/// What chooses an interface, for those, their launchers and PyTorch's Gloo.
const INTERFACES: &str = "OMPI_MCA_btl_tcp_if_include \
    PRTE_MCA_oob_tcp_if_include PRTE_MCA_prte_if_include UCX_NET_DEVICES FI_TCP_IFACE HYDRA_IFACE \
    I_MPI_HYDRA_IFACE MPIR_CVAR_NEMESIS_TCP_NETWORK_IFACE GLOO_SOCKET_IFNAME";
/// Only Open MPI 4's launcher reads these. That of Open MPI 5 complains of them.
const ORTE: &str = "OMPI_MCA_oob_tcp_if_";
const OTHER_INTERFACES: &str = "lo,eth0";

/// Each task gets these settings, and so does MPI's launcher, since a script loads its own modules.
pub fn set_for_link(env: &mut Variables) {
    environment::set(env, TRANSPORTS);
    INTERFACES.split_whitespace().for_each(|name| choose_interface(env, name));
}

fn choose_interface(env: &mut Variables, name: &str) {
    env.retain(|(set, _)| set != name);
    // Open MPI refuses to have both lists.
    let opposite = name.strip_suffix("_include").map(|start| format!("{start}_exclude"));
    let is_opposite = |set: &OsString| opposite.as_ref().is_some_and(|name| set == &**name);
    match env.iter_mut().find(|(set, _)| is_opposite(set)) {
        Some((_, list)) => *list = OTHER_INTERFACES.into(),
        None => env.push((name.into(), INTERFACE.into())),
    }
}

/// For init: takes the place of a program that is about to start, if it is MPI's launcher. A
/// script is left alone, since it ends in one of these.
pub fn stand_in_for(program: &Path) {
    static TURN: Mutex<()> = Mutex::new(());
    let cover = || {
        program.file_name()?.to_str().filter(|name| has(LAUNCHERS, name))?;
        let real = program.canonicalize().ok().filter(|real| !originals::holds(real))?;
        let (mut magic, _turn) = ([0; 4], TURN.lock());
        let device = |path: &Path| fs::metadata(path).map(|found| found.dev()).ok();
        File::open(&real).ok()?.read_exact(&mut magic).ok()?;
        originals::uncover().ok()?;
        // Neither one that is covered already, nor one in the guest's own memory.
        let is_nodes = device(&originals::path(&real))? == device(&real)?;
        (is_nodes && &magic == b"\x7fELF").then(|| system::attach(STEPS, &real, MsFlags::MS_BIND))
    };
    cover();
}

/// What runs in the launcher's place.
pub fn launch(program: &Path) -> Result<ExitCode> {
    let mut command = originals::own_command(program);
    let mut env = std::env::vars_os().collect();
    set_for_link(&mut env);
    if program.ends_with("orterun") {
        choose_interface(&mut env, &format!("{ORTE}include"));
    } else {
        env.retain(|(name, _)| !name.as_encoded_bytes().starts_with(ORTE.as_bytes()));
    }
    command.env_clear().envs(env);
    let error = command.args(std::env::args_os().skip(1)).exec();
    Err(error).context("cannot run it in the guest")
}
