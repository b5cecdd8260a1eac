//! The user's script, and the batch script that stands for it on the cluster.

mod directives;
mod needs;
mod variables;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use teesched_bundle::tasks::Tasks;
use teesched_common::asked::command::has;
use teesched_common::asked::lines::Lines;
use teesched_common::sealed::{self, Fixed, Header, Shown, TASK_VARIABLE};
use teesched_common::{files, slurm, units};

use needs::Needs;

/// It runs only where the launcher does not know sealed jobs.
const BODY: &str = "echo 'teesched: this job is sealed, and was not started at a level for sealed \
    jobs; ask your administrator' >&2\nexit 78";

pub struct Script {
    /// The `#SBATCH` lines that the cluster gets.
    pub directives: Vec<String>,
    /// `NAME=VALUE` for what Slurm would give it.
    pub of_slurm: Vec<String>,
    /// The same for `--export`, and then `--env`.
    pub of_user: Vec<String>,
    /// The cluster's commands that the script has no way to do without.
    pub commands: Vec<String>,
    pub fixed: Fixed,
    pub tasks: Option<Tasks>,
    lines: Lines,
}

impl Script {
    /// Refuses a script that would not do in a sealed guest what it does natively. `given` are the
    /// entries of `--env`.
    pub fn read(path: &Path, given: &[String]) -> Result<Self> {
        let bytes = files::read_bytes(path, slurm::MAX_SCRIPT_BYTES)?;
        let (text, shown) = (String::from_utf8_lossy(&bytes), path.display());
        ensure!(
            !text.trim().is_empty() && !text.contains('\0'),
            "{shown} is not a script; check the path"
        );
        ensure!(
            !text.contains("\r\n") && !text.starts_with('\u{feff}'),
            "{shown} has DOS line breaks or a byte order mark; convert it with dos2unix"
        );
        ensure!(
            !text.split('\n').next().unwrap_or_default().contains('\r') && !text.contains("\r#"),
            "{shown} has lines that end in a carriage return alone; convert it with mac2unix"
        );
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        Self::of(&text, &name, given).with_context(|| shown.to_string())
    }

    fn of(text: &str, name: &str, given: &[String]) -> Result<Self> {
        let lines = Lines::of(text.as_bytes())?;
        directives::check(text, &lines)?;
        let (shape, shown) = (directives::guests_shape(&lines)?, Shown::of(&lines)?);
        let mut of_user = variables::exported(&lines, given)?;
        let job_name = shown.job_name.or(Some(name));
        let mut of_slurm = variables::of_slurm(&lines, shape, &Shown { job_name, ..shown })?;
        let tasks = directives::tasks(&lines)?;
        let mut of_guest = Vec::new();
        if let Some((tasks, text)) = tasks.as_ref().zip(lines.value("array")) {
            ensure!(
                !variables::has(given, TASK_VARIABLE),
                "it is an array, whose guests set {TASK_VARIABLE}; leave that out of --env"
            );
            of_slurm.extend(variables::of_array(text, tasks));
            of_guest.push(format!("{TASK_VARIABLE}="));
        }
        // Slurm's own values replace exported ones.
        of_user.retain(|entry| {
            let name = entry.split('=').next().unwrap_or_default();
            !variables::has(&of_slurm, name) && !variables::has(&of_guest, name)
        });
        of_user.extend_from_slice(given);

        let mut needs = Needs::of(text, &[&of_slurm[..], &of_guest, &of_user].concat());
        // With no line for it, the count is 1.
        let supplied = needs::COUNTS.split(' ').filter(|name| needs.supply(name));
        of_slurm.extend(supplied.map(|name| format!("{name}=1")));
        needs.check()?;
        let commands = [slurm::COMMANDS, sealed::MODULE_COMMANDS].map(str::split_whitespace);
        let commands = commands
            .into_iter()
            .flatten()
            .filter(|name| !needs.provides(name) || !has(sealed::MODULE_COMMANDS, name));
        let read = shown.entries().into_iter().filter(|(_, variable, _)| {
            needs.mentions(variable) && !variables::has(given, variable)
        });
        let shown = read.map(|(option, _, value)| (option.into(), value)).collect();
        let signal = lines.parsed("signal", units::batch_signal)?.flatten();
        Ok(Self {
            directives: directives::public(&lines),
            of_slurm,
            of_user,
            commands: commands.map(String::from).collect(),
            fixed: Fixed { shape, signal, array: tasks.as_ref().map(Tasks::to_string), shown },
            tasks,
            lines,
        })
    }

    /// The guest's.
    pub fn cpus(&self) -> u32 {
        self.fixed.shape.cpus
    }

    /// What its lines ask for, if they name an amount.
    pub fn memory_mib(&self) -> Result<Option<u64>> {
        let [for_node, for_cpu] = self.lines.memory()?;
        let mib = for_node.or(for_cpu.map(|mib| mib.saturating_mul(self.cpus().into())));
        Ok(mib.filter(|mib| *mib > 0))
    }

    pub fn batch_script(&self, header: &Header) -> Result<String> {
        let mut lines = vec!["#!/bin/sh".into(), header.line()?, "#SBATCH --requeue".into()];
        if self.lines.last("job-name").is_none() {
            lines.push(format!("#SBATCH --job-name={}", header.job_name()));
        }
        lines.extend(self.directives.iter().cloned());
        lines.push(format!("#SBATCH --tee={}\n{BODY}\n", sealed::LEVEL));
        Ok(lines.join("\n"))
    }
}
