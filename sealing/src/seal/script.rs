//! The user's script, and the batch script that stands for it on the cluster.

mod directives;
mod needs;
mod variables;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use teesched_common::asked::lines::Lines;
use teesched_common::sealed::{self, Fixed, Header, MAX_SCRIPT_BYTES, Shown};
use teesched_common::{files, units};

use needs::Needs;

/// It runs only where the launcher does not know sealed jobs.
const BODY: &str = "echo 'teesched: this job is sealed, and was not started at a level for sealed \
    jobs; ask your administrator' >&2\nexit 78";

pub struct Script {
    /// The `#SBATCH` lines that the cluster gets.
    pub directives: Vec<String>,
    /// `NAME=VALUE` for what `--export` and Slurm would give it. A later entry wins.
    pub environment: Vec<String>,
    pub fixed: Fixed,
    lines: Lines,
}

impl Script {
    /// Refuses a script that would not do in a sealed guest what it does natively. `given` are the
    /// entries of `--env`.
    pub fn read(path: &Path, given: &[String]) -> Result<Self> {
        let bytes = files::read_bytes(path, MAX_SCRIPT_BYTES)?;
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
        let mut environment = variables::exported(&lines, given)?;
        let job_name = shown.job_name.or(Some(name));
        environment.extend(variables::of_slurm(&lines, shape, &Shown { job_name, ..shown })?);

        let needs = Needs::of(text);
        needs.check(|name| variables::has(&environment, name) || variables::has(given, name))?;
        let read = shown.entries().into_iter().filter(|(_, variable, _)| {
            needs.mentions(variable) && !variables::has(given, variable)
        });
        let shown = read.map(|(option, _, value)| (option.into(), value)).collect();
        let signal = lines.parsed("signal", units::batch_signal)?.flatten();
        Ok(Self {
            directives: directives::public(&lines),
            environment,
            fixed: Fixed { shape, signal, shown },
            lines,
        })
    }

    /// The guest's.
    pub fn cpus(&self) -> u32 {
        self.fixed.shape.cpus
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
