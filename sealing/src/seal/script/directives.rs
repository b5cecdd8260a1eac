//! What becomes of each `#SBATCH` option: the cluster gets it, the guest honours it, or it is refused.

use anyhow::{Result, bail, ensure};
use teesched_bundle::tasks::Tasks;
use teesched_common::asked::command::has;
use teesched_common::asked::lines::{Lines, Shape, check_levels, fault};
use teesched_common::asked::script::{has_burst_buffer, quoted};
use teesched_common::site::Site;
use teesched_common::slurm::sbatch::{Effect, Given};
use teesched_common::{sealed, units};

use super::variables::OUTPUT;
use crate::measure::check_cpus;

/// sbatch looks for another scheduler's directives until it has seen so many other lines.
const FOREIGN_LINES: usize = 100;

fn check_one_node(lines: &Lines) -> Result<()> {
    let layout = lines.layout()?;
    let (name, remedy) = match layout.min_nodes {
        2.. => ("nodes", "use --nodes=1"),
        _ if layout.named_nodes > 1 && layout.max_nodes == 0 => ("nodelist", "name only one"),
        _ if (1..layout.tasks).contains(&layout.tasks_per_node) => ("ntasks-per-node", "remove it"),
        _ => return Ok(()),
    };
    let why = format!("needs several nodes, and a sealed job runs on one; {remedy}");
    lines.last(name).map_or(Ok(()), |given| Err(fault(given, &why).into()))
}

pub fn check(text: &str, lines: &Lines) -> Result<()> {
    lines.check_fit()?;
    check_one_node(lines)?;
    lines.parsed("time", units::minutes)?;
    for given in lines.options.iter().filter(|given| given.effect == Effect::Script) {
        if let Some(why) = objection(given) {
            bail!(fault(given, &why));
        }
    }
    // The cluster never sees a --tee that is in the wrong place, so it cannot refuse the job for it.
    check_levels(text, &Site::reference(), &[lines.levels(), vec![sealed::LEVEL.into()]].concat())?;
    let (mut others, may_stage) = (0, has_burst_buffer(text.as_bytes()));
    for (number, line) in (1..).zip(text.lines()) {
        others += usize::from(!line.starts_with('#'));
        let (mark, rest) = line.split_once([' ', '\t']).unwrap_or((line, ""));
        ensure!(
            !(may_stage && has("#DW #BB #BB_LUA", mark)),
            "line {number}: a burst buffer is staged outside the TEE; remove this {mark} line, and give the files to `seal --input`"
        );
        let is_read = others <= FOREIGN_LINES && lines.last("ignore-pbs").is_none();
        ensure!(
            !(has("#PBS #BSUB", mark) && rest.trim_start().starts_with('-') && is_read),
            "line {number}: sbatch would act on this {mark} line, but a sealed job takes only #SBATCH lines; write it as one, or add `#SBATCH --ignore-pbs`"
        );
    }
    Ok(())
}

/// For an option that concerns the script. `None` if the guest gives what it asks for.
fn objection(given: &Given) -> Option<String> {
    let value = given.value.as_deref().unwrap_or_default();
    let why = match given.name {
        "array" | "export" => return None,
        "chdir" if [".", OUTPUT].contains(&value.trim_end_matches('/')) => return None,
        "chdir" => {
            "names a directory that a sealed guest does not have, since its script starts in /output; remove it, and give the files there to `seal --input`"
        }
        "overcommit" => {
            "cannot be honoured, since a sealed guest has CPUs for each task; remove it"
        }
        "resv-ports" | "tee-port" => "needs a network, and a sealed guest has none; remove it",
        "tee-record" => "is off for sealed jobs; remove it",
        "wrap" => "is for sbatch's command line; remove it, and put its command in the script",
        name => {
            let instead = sealed::instead_of(name);
            let why = format!("cannot reach a sealed script; remove it, and {instead}");
            return sealed::feeds(name, value).then_some(why);
        }
    };
    Some(why.into())
}

/// With as many CPUs as Slurm gives the native job. Refuses a job for which the node decides that.
pub fn guests_shape(lines: &Lines) -> Result<Shape> {
    let shape = lines.shape()?;
    let each = shape.cpus_per_task.unwrap_or(1);
    let by_layout = || lines.last("ntasks-per-socket").or(lines.last("extra-node-info"));
    let open = lines.whole_node().filter(|_| !shape.is_given());
    if let Some(given) = open.or(by_layout().filter(|_| shape.tasks.is_none())) {
        let why = "leaves the number of CPUs to the node, but a sealed guest's is fixed; add --ntasks and --cpus-per-task";
        bail!(fault(given, why));
    }
    if let Some(given) = lines.last("mincpus").filter(|_| shape.cpus % each != 0) {
        bail!(fault(given, "is not a multiple of --cpus-per-task; make it one"));
    }
    let per_node = lines.count("ntasks-per-node")?;
    if let Some(given) = lines.last("ntasks-per-node").filter(|_| per_node != shape.tasks) {
        bail!(fault(
            given,
            "differs from --ntasks, so either might set the job's CPUs; keep one of them"
        ));
    }
    check_cpus(shape.cpus)?;
    Ok(shape)
}

/// `None` for a script that is no array.
pub fn tasks(lines: &Lines) -> Result<Option<Tasks>> {
    let Some(given) = lines.last("array") else { return Ok(None) };
    let text = given.value.as_deref().unwrap_or_default();
    Ok(Some(Tasks::parse(text).map_err(|why| fault(given, &why.to_string()))?))
}

/// The lines for job.sbatch. They are written anew, so no remark and no variable is among them.
pub fn public(lines: &Lines) -> Vec<String> {
    let is_public = |given: &&Given| {
        (given.effect != Effect::Script || given.name == "array") && given.name != "tee"
    };
    let options =
        lines.options.iter().filter(is_public).map(|given| (given.name, given.value.clone()));
    let levels = lines.levels().into_iter().map(|level| ("tee", Some(level)));
    let line = |(name, value): (&str, Option<String>)| match value {
        Some(value) => format!("#SBATCH --{name}={}", quoted(&value)),
        None => format!("#SBATCH --{name}"),
    };
    options.chain(levels).map(line).collect()
}
