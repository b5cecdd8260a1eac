//! The job that `teesched predict` is asked about: its options, over a script's `#SBATCH` lines.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;
use teesched_common::asked::lines::{Lines, check_levels};
use teesched_common::sealed::{self, Header, Shown, Submitted};
use teesched_common::site::{Site, is_tag, split_levels};
use teesched_common::slurm::MAX_SCRIPT_BYTES;
use teesched_common::slurm::array::Array;
use teesched_common::{Error, Result, asked, fail, files, step, units};
use teesched_predictor::policy::{Placement, Request};

/// For a job that asks for none.
const LEVEL: &str = "confidential";
/// The options that `predict` takes only from a script, and the variables that win over its lines.
const OVERRIDES: [(&str, &str); 4] = [
    ("array", "SBATCH_ARRAY_INX"),
    ("constraint", "SBATCH_CONSTRAINT"),
    ("qos", "SBATCH_QOS"),
    ("reservation", "SBATCH_RESERVATION"),
];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Question {
    level: Option<String>,
    mem_mib: Option<u64>,
    cpus: Option<u32>,
    nodes: Option<u32>,
    tasks_per_node: Option<u32>,
    time_s: Option<f64>,
    max_slowdown: Option<f64>,
    platform: Option<String>,
    account: Option<String>,
    partition: Option<String>,
    ports: Option<String>,
    signal: Option<String>,
    script: Option<PathBuf>,
    bundle: Option<PathBuf>,
}

pub struct Job {
    asked: Question,
    /// The batch script's path and text.
    script: Option<(PathBuf, String)>,
    lines: Lines,
    header: Option<Header>,
    /// What sbatch would take from the environment for the script: levels, and other options by name.
    inherited_levels: Vec<String>,
    overrides: BTreeMap<&'static str, String>,
}

impl Job {
    pub fn read(asked: Question) -> Result<Self> {
        if asked.script.is_some() && asked.bundle.is_some() {
            fail!("both --script and --bundle were given; give one of them");
        }
        let in_bundle = asked.bundle.as_ref().map(|folder| folder.join(sealed::BATCH_SCRIPT));
        let mut job = Self {
            asked,
            script: None,
            lines: Lines::default(),
            header: None,
            inherited_levels: Vec::new(),
            overrides: BTreeMap::new(),
        };
        if let Some(path) = in_bundle.or(job.asked.script.clone()) {
            job.read_script(path)?;
        }
        let Question { cpus, nodes, tasks_per_node, mem_mib, .. } = job.asked;
        let counts =
            [("cpus-per-task", cpus), ("nodes", nodes), ("ntasks-per-node", tasks_per_node)];
        for (name, count) in counts {
            if let Some(count) = count {
                job.lines.replace(name, count.to_string());
            }
        }
        if let Some(mib) = mem_mib {
            job.lines.replace("mem", mib.to_string());
        }
        Ok(job)
    }

    fn read_script(&mut self, path: PathBuf) -> Result<()> {
        let text = files::read_text(&path, MAX_SCRIPT_BYTES)?;
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        if text.trim().is_empty() {
            fail!("{} is empty; give a batch script", path.display());
        }
        let header = Header::of(Some(text.as_bytes()));
        self.header = if self.asked.bundle.is_some() { Some(header?) } else { header.ok() };
        let lines = Lines::of(text.as_bytes());
        self.script = Some((path, text));
        self.lines = lines.map_err(|e| self.in_script(&e))?;
        let variable = |name| std::env::var(name).ok().filter(|value| !value.trim().is_empty());
        self.inherited_levels = asked::VARIABLES.into_iter().filter_map(variable).collect();
        self.overrides = OVERRIDES
            .into_iter()
            .filter_map(|(option, name)| Some((option, variable(name)?)))
            .collect();
        Ok(())
    }

    fn in_script(&self, error: &Error) -> Error {
        let path = self.script.as_ref().map(|(path, _)| format!("{}: ", path.display()));
        Error(format!("{}{error}", path.unwrap_or_default()))
    }

    fn value(&self, option: &str) -> Option<&str> {
        self.overrides.get(option).map(String::as_str).or(self.lines.value(option))
    }

    pub fn profile(&self) -> Option<PathBuf> {
        self.lines.value("tee-profile").map(PathBuf::from)
    }

    pub fn account(&self) -> Option<&str> {
        self.asked.account.as_deref().or(self.lines.value("account"))
    }

    /// As far as the job alone gives it.
    pub fn request(&self) -> Result<Request<'_>> {
        let (asked, lines) = (&self.asked, &self.lines);
        let own = self.request_of_lines().map_err(|e| self.in_script(&e))?;
        let mut levels = lines.levels();
        let given = asked.level.iter().chain(&self.inherited_levels);
        levels.extend(given.flat_map(|value| split_levels(value)).map(String::from));
        levels.extend(levels.is_empty().then(|| LEVEL.into()));
        let partitions = asked.partition.as_deref().or(lines.value("partition"));
        let ports: Vec<&str> = lines.values("tee-port").chain(asked.ports.as_deref()).collect();
        Ok(Request {
            levels,
            mem_mib: asked.mem_mib.or(own.mem_mib),
            time_s: asked.time_s.or(own.time_s),
            max_slowdown: asked.max_slowdown.or(own.max_slowdown),
            platform: asked.platform.as_deref().or(lines.value("tee-platform")),
            partitions: partitions.iter().flat_map(|list| list.split(',')).collect(),
            signal: asked.signal.as_deref().map(units::signal).transpose()?.or(own.signal),
            ports: if ports.is_empty() { Vec::new() } else { step::ports(&ports.join(","))? },
            bundle: self.header.as_ref(),
            ..own
        })
    }

    fn request_of_lines(&self) -> Result<Request<'_>> {
        let lines = &self.lines;
        let seconds = |name| {
            let minutes = lines.parsed(name, units::minutes)?;
            Ok(minutes
                .map(|minutes| if minutes == 0 { f64::INFINITY } else { 60.0 * minutes as f64 }))
        };
        let (cpus, [for_node, for_cpu]) = (lines.shape()?.cpus, lines.memory()?);
        let gives_cpus =
            self.script.is_some() || self.asked.cpus.or(self.asked.tasks_per_node).is_some();
        let reservations = self.value("reservation").map(|list| list.split(',').collect());
        Ok(Request {
            mem_mib: for_node.or(for_cpu.map(|mib| mib.saturating_mul(cpus.into()))),
            mem_per_cpu_mib: for_cpu,
            cpus: gives_cpus.then_some(cpus),
            layout: Some(lines.layout()?),
            exclusive: lines.whole_node().is_some(),
            time_s: seconds("time")?,
            least_time_s: seconds("time-min")?,
            keep_time: lines.last("tee-keep-time").is_some(),
            records: lines.last("tee-record").is_some(),
            max_slowdown: lines.parsed("tee-max-slowdown", units::slowdown)?,
            signal: lines.parsed("signal", units::signal)?,
            constraint: self.value("constraint"),
            prefer: lines.value("prefer"),
            placement: Placement {
                qos: self.value("qos"),
                reservations: reservations.unwrap_or_default(),
                array: self.value("array").map(array).transpose()?,
                ..Placement::default()
            },
            ..Request::default()
        })
    }

    /// Refuses what sbatch would refuse, whatever the site's platforms are.
    pub fn check(&self, site: &Site, levels: &[String], now: f64) -> Result<()> {
        let (lines, Some((_, text))) = (&self.lines, &self.script) else { return Ok(()) };
        check_levels(text, site, levels)?;
        if levels.iter().any(|level| is_tag(level)) {
            lines.check_fit()?;
            if lines.last("tee-record").is_some() {
                site.requirement(levels)?.check_recording()?;
            }
        }
        let Some(header) = &self.header else { return Ok(()) };
        let signal = self.asked.signal.as_deref().or(lines.value("signal"));
        let submitted = Submitted {
            has_arguments: false,
            feeding: Vec::new(),
            shape: lines.shape()?,
            whole_node: lines.whole_node().is_some(),
            signal: signal.map(units::batch_signal).transpose()?.flatten(),
            array: self.value("array"),
            shown: Shown { account: self.account(), ..Shown::of(lines)? },
            now,
        };
        header.check(text.as_bytes(), &submitted)
    }
}

fn array(text: &str) -> Result<Array> {
    Array::parse(text).ok_or_else(|| {
        Error(format!("--array={text:.64} is not a list of tasks; give one such as 1-99:2,200%10"))
    })
}
