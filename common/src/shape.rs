//! The jobs that no platform can run. The controller refuses them, and a survey counts them.

use crate::refusal::Code;
use crate::slurm::gres;
use crate::step::NO_GPU;

/// The most nodes whose guests one job can link.
pub const MAX_NODES: u32 = 64;

/// Why a job of this shape is refused, and what to do. `tres` are its lists of GRES.
pub fn fault<'a>(
    heterogeneous: bool,
    tres: impl Iterator<Item = &'a str>,
) -> Option<(Code, String)> {
    Some(if heterogeneous {
        let text = "a heterogeneous job (hetjob) cannot run in one TEE; submit each component as \
                    a job of its own";
        (Code::Heterogeneous, text.into())
    } else {
        let gpu = gres::gpu(tres.flat_map(|list| list.split(',')))?;
        (Code::Gpu, format!("it asks for a GPU (gres {gpu}), {NO_GPU}"))
    })
}
