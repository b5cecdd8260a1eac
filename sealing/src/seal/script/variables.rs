//! The variables that sbatch and Slurm would give the script, as far as they are known when sealing.

use std::path::Path;

use anyhow::{Result, bail};
use teesched_bundle::tasks::Tasks;
use teesched_common::asked::command;
use teesched_common::asked::lines::{self, Lines, Shape, fault};
use teesched_common::sealed::{GUEST_VARIABLES, Shown};

/// The script's working directory, which comes back to the user.
pub const OUTPUT: &str = "/output";

/// Whether one of the `NAME=VALUE` entries has this name.
pub fn has(entries: &[String], name: &str) -> bool {
    entries.iter().any(|entry| entry.split_once('=').is_some_and(|(own, _)| own == name))
}

/// Those of `--export`. `given` are the entries of `--env`.
pub fn exported(lines: &Lines, given: &[String]) -> Result<Vec<String>> {
    let Some(option) = lines.last("export") else { return Ok(Vec::new()) };
    let items = lines::exported(option.value.as_deref().unwrap_or_default());
    let (entries, names): (Vec<&str>, Vec<&str>) =
        items.iter().partition(|item| item.contains('='));
    let is_missing = |name: &&&str| !has(given, name) && !command::has(GUEST_VARIABLES, name);
    if let Some(name) = names.iter().find(is_missing) {
        let why = format!(
            "takes {name:.64} from the cluster, which a sealed script gets nothing from; give `seal --env {name:.64}=VALUE`"
        );
        bail!(fault(option, &why));
    }
    let is_broken = |entry: &&str| {
        let has_open = |quote| entry.matches(quote).count() % 2 == 1;
        entry.starts_with('=') || entry.contains('\u{fffd}') || has_open('"') || has_open('\'')
    };
    if entries.iter().any(is_broken) {
        let why = "has an item with no name, a lone quote or a letter that is not UTF-8; give that one to `seal --env`";
        bail!(fault(option, why));
    }
    let is_absent = |folder: &str| {
        !["/tmp", "/var/tmp", OUTPUT].iter().any(|own| Path::new(folder).starts_with(own))
    };
    if entries.iter().filter_map(|entry| entry.strip_prefix("TMPDIR=")).any(is_absent) {
        let why = "sets TMPDIR to a directory that a sealed guest does not have; remove that, and give it to sbatch if the node should keep the --scratch disk there";
        bail!(fault(option, why));
    }
    Ok(entries.into_iter().map(String::from).collect())
}

/// Those of a whole array, even if only some of its tasks are submitted. `text` is its `--array`.
pub fn of_array(text: &str, tasks: &Tasks) -> Vec<String> {
    let indices = tasks.indices();
    // Slurm takes the first step that is written.
    let step = text.split_once(':').and_then(|(_, rest)| rest.split([',', '%', ']']).next());
    let counts = [
        ("COUNT", indices.len() as u32),
        ("MIN", indices[0]),
        ("MAX", indices[indices.len() - 1]),
        ("STEP", step.and_then(|step| step.trim().parse().ok()).unwrap_or(1)),
    ];
    counts.map(|(name, count)| format!("SLURM_ARRAY_TASK_{name}={count}")).into()
}

/// Each is set only where Slurm sets it.
pub fn of_slurm(lines: &Lines, shape: Shape, shown: &Shown) -> Result<Vec<String>> {
    let room = shape.cpus / shape.cpus_per_task.unwrap_or(1);
    let counts = [
        ("NTASKS NPROCS", shape.tasks),
        ("CPUS_PER_TASK", shape.cpus_per_task),
        ("CPUS_ON_NODE JOB_CPUS_PER_NODE", Some(shape.cpus)),
        ("TASKS_PER_NODE", shape.tasks.or(Some(room))),
        ("NTASKS_PER_NODE", lines.count("ntasks-per-node")?),
        ("NTASKS_PER_SOCKET", lines.count("ntasks-per-socket")?),
        ("NTASKS_PER_CORE", lines.count("ntasks-per-core")?),
        ("THREADS_PER_CORE", lines.threads_per_core()?),
        ("JOB_NUM_NODES NNODES", Some(1)),
        ("PROCID LOCALID NODEID GTIDS", Some(0)),
    ];
    let mut entries = vec!["ENVIRONMENT=BATCH".into(), format!("SLURM_SUBMIT_DIR={OUTPUT}")];
    for (names, count) in counts {
        entries
            .extend(names.split(' ').filter_map(|name| Some(format!("SLURM_{name}={}", count?))));
    }
    let entry = |(_, name, value): (_, &str, Option<String>)| Some(format!("{name}={}", value?));
    entries.extend(shown.entries().into_iter().filter_map(entry));
    Ok(entries)
}
