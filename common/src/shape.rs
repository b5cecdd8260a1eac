//! The jobs that no platform can run. The controller refuses them, and a survey counts them.

use crate::refusal::Code;
use crate::slurm::gres;
use crate::step::{NO_GPU, ONE_NODE};

/// A tagged job has this many, since a TEE does not protect the traffic between nodes.
pub const NODES: u32 = 1;

/// Why a job of this shape is refused, and what to do. `tres` are its lists of GRES.
pub fn fault<'a>(
    heterogeneous: bool,
    nodes: u32,
    tres: impl Iterator<Item = &'a str>,
) -> Option<(Code, String)> {
    Some(if heterogeneous {
        let text = "a heterogeneous job (hetjob) cannot run in one TEE; submit each component as \
                    a job of its own";
        (Code::Heterogeneous, text.into())
    } else if nodes > NODES {
        (Code::MultiNode, format!("it asks for {nodes} nodes, {ONE_NODE}; use --nodes=1"))
    } else {
        let gpu = gres::gpu(tres.flat_map(|list| list.split(',')))?;
        (Code::Gpu, format!("it asks for a GPU (gres {gpu}), {NO_GPU}"))
    })
}
