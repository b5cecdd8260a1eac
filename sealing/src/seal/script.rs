//! The user's script, and the batch script that stands for it on the cluster.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use teesched_common::asked::script::{directives, words};
use teesched_common::files;
use teesched_common::sealed::{Header, MAX_SCRIPT_BYTES};
use teesched_common::slurm::options::for_sbatch;

/// It runs only where the launcher does not know sealed jobs.
const BODY: &str = "echo 'teesched: this job is sealed, and was not started at a level for sealed \
    jobs; ask your administrator' >&2\nexit 78";

pub struct Script {
    /// The `#SBATCH` lines that Slurm would read.
    pub directives: Vec<String>,
    words: Vec<String>,
}

impl Script {
    pub fn read(path: &Path) -> Result<Self> {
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
        let directives: Vec<String> = directives(&bytes).map(Into::into).collect();
        let words: Vec<String> = directives.iter().flat_map(|line| words(line)).collect();
        ensure!(
            for_sbatch(&words, "--ar[ray]", Some('a')).is_none(),
            "{shown} is a job array, but a sealed guest takes no task id from the cluster; seal each task by itself"
        );
        Ok(Self { directives, words })
    }

    fn count(&self, long: &str, short: Option<char>) -> Result<Option<u32>> {
        let name = long.split(' ').next().unwrap_or(long).replace(['[', ']'], "");
        let parse = |text: &str| {
            let count = text.parse().ok().filter(|count| (1..=4096).contains(count));
            count.with_context(|| format!("`#SBATCH {name}={text}` is not a count; give 1 to 4096"))
        };
        for_sbatch(&self.words, long, short).map(parse).transpose()
    }

    /// The number of tasks, and the CPUs of each.
    pub fn shape(&self) -> Result<[u32; 2]> {
        let on_the_node = self.count("--ntasks-per-n[ode] --tas[ks-per-node]", None)?;
        let tasks = self.count("--ntasks", Some('n'))?.or(on_the_node);
        Ok([tasks, self.count("--cpus-per-t[ask]", Some('c'))?].map(|count| count.unwrap_or(1)))
    }

    pub fn batch_script(&self, header: &Header) -> Result<String> {
        let header = header.line()?;
        let mut lines = vec!["#!/bin/sh", &header, "#SBATCH --requeue"];
        lines.extend(self.directives.iter().map(String::as_str));
        lines.extend(["#SBATCH --tee=sealed", BODY, ""]);
        Ok(lines.join("\n"))
    }
}
