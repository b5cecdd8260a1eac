//! The profile format: what one run showed. What was not measured is `None`, never zero.

mod check;
mod curve;
mod lack;
mod sample;
mod traffic;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub use self::curve::BySize;
pub use self::lack::{Facility, Lack};
pub use self::sample::{LEAST_GROWTH, Sample};
pub use self::traffic::{Crossing, Traffic};
use crate::site::Tee;
use crate::{Error, Result, files};

pub const FORMAT: u32 = 1;
/// The source of what the probe counted in software.
pub const COUNTER: &str = "Valgrind";
/// What 2,048 entries cover with pages of 4 KiB, as in Ice Lake, Sapphire Rapids and Zen 3.
pub const TLB_REACH_MIB: f64 = 8.0;
pub const MAX_BYTES: u64 = 1 << 20;
/// The longest string in a profile, in bytes.
pub const MAX_TEXT: usize = 256;
/// A run this much over a whole number of busy CPUs still counts as using that many.
const SPARE_CPU: f64 = 0.1;

/// Totals are over the whole process tree, and peaks are concurrent ones.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Profile {
    pub format: u32,
    /// The program's base name, without arguments.
    pub program: Option<String>,
    /// The run was killed or interrupted, or not every task of its array has succeeded.
    pub partial: bool,
    pub exit_code: Option<i32>,
    pub elapsed_s: Option<f64>,
    /// The elapsed time without the waits for a CPU that other work held.
    pub unloaded_s: Option<f64>,
    pub cpu_s: Option<f64>,
    pub system_s: Option<f64>,
    pub peak_resident_mib: Option<f64>,
    pub peak_virtual_mib: Option<f64>,
    /// The largest address space of any one process, which is what an enclave must hold.
    pub peak_process_virtual_mib: Option<f64>,
    pub peak_threads: Option<u64>,
    pub peak_processes: Option<u64>,
    pub forks: Option<u64>,
    pub minor_faults: Option<u64>,
    pub major_faults: Option<u64>,
    pub voluntary_switches: Option<u64>,
    pub involuntary_switches: Option<u64>,
    /// Both kinds together, from a source that cannot tell them apart.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub context_switches: Option<u64>,
    /// Bytes through read and write calls of any kind, cached or not.
    pub read_bytes: Option<u64>,
    pub written_bytes: Option<u64>,
    /// All system calls, `futex_calls` included.
    pub syscalls: Option<u64>,
    pub futex_calls: Option<u64>,
    pub instructions: Option<u64>,
    pub cycles: Option<u64>,
    pub loads: Option<u64>,
    pub stores: Option<u64>,
    /// Loads plus stores.
    pub mem_accesses: Option<u64>,
    pub llc_misses: Option<u64>,
    pub dtlb_misses: Option<u64>,
    /// The loads that would happen one after another with speculative store bypass disabled.
    pub serial_loads: Option<u64>,
    /// The distinct pages that the run touched.
    pub first_touches: Option<u64>,
    /// The misses of an LRU memory of each size, in pages and in cache lines, without first touches.
    pub page_misses: Option<BySize>,
    pub line_misses: Option<BySize>,
    /// Why the probe counted nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uncounted: Option<String>,
    /// What the probe saw the run use that an enclave lacks. `None` if that is not known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub enclave_lacks: Option<Vec<Lack>>,
    /// Whether the probe saw processes share an end of a pipe, which only SGX hardware lacks.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub shares_pipes: bool,
    /// Whether the run waited on a socket for clients, as a server does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub listens: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traffic: Option<Traffic>,
    pub footprint: Option<Footprint>,
    pub probe: Option<Probe>,
    pub machine: Machine,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<RecordedJob>,
    /// The nodes of a recorded job that had several. Each figure above is then the largest node's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nodes: Option<u32>,
    /// Each figure above is then the largest that any task had.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub array: Option<ArrayProgress>,
    /// Where a tagged job was recorded. `None` for a native run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub guest: Option<Guest>,
    /// Whether a survey made it from accounting's record of a real job. No file holds this.
    #[serde(skip)]
    pub is_accounted: bool,
    /// The same command on a smaller sample, or with other threads.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub smaller: Option<Sample>,
    /// Where each value above came from, by its key.
    pub sources: BTreeMap<String, Source>,
}

/// How fast the run touches distinct memory, averaged over its phases.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Footprint {
    pub samples: u32,
    /// `[size in MiB, MiB turned over per CPU-second at that size]`, by growing size.
    pub turnover: Vec<[f64; 2]>,
}

/// The run repeated with speculative store bypass disabled.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Probe {
    /// Its time over the ordinary run's.
    pub ssbd_ratio: Option<f64>,
    /// The relative uncertainty of that ratio.
    pub noise: Option<f64>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Machine {
    pub cpu: Option<String>,
    pub kernel: Option<String>,
    pub l2_mib: Option<f64>,
    pub llc_mib: Option<f64>,
    /// The CPUs that the run was allowed, as a list such as `0-3,8`, and their number.
    pub affinity: Option<String>,
    pub cpus: Option<u32>,
}

/// The Slurm job that `--tee-record` measured.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RecordedJob {
    /// `ID.RESTARTCOUNT`, or an array's own id.
    pub id: String,
    pub host: String,
    /// Seconds since the epoch.
    pub started: f64,
    /// When sbatch submitted it, in milliseconds since the epoch.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub submitted_ms: Option<u64>,
}

/// How much of a job array a profile describes.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ArrayProgress {
    pub tasks: u32,
    /// The indices of those that ran to their end and exited 0, as `--array` takes them.
    pub succeeded: String,
}

/// The platform that a profile was recorded in. The profile's times include its slowdown.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Guest {
    pub platform: String,
    pub tee: Tee,
    pub emulated: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Source {
    pub from: String,
    /// The true value is at least the recorded one.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub lower_bound: bool,
    /// The share of the run during which a multiplexed counter ran.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub coverage: Option<f64>,
}

impl Source {
    pub fn exact(from: &str) -> Self {
        Self { from: from.into(), ..Self::default() }
    }

    pub fn at_least(from: &str) -> Self {
        Self { lower_bound: true, ..Self::exact(from) }
    }
}

impl Footprint {
    /// MiB per CPU-second that would be paged through a memory of `size_mib`.
    pub fn turnover_at(&self, size_mib: f64) -> Option<f64> {
        curve::interpolate(&self.turnover, size_mib)
    }
}

macro_rules! totals {
    ($($key:ident),*) => {
        impl Profile {
            /// The counts that add up over processes, by key.
            pub fn totals(&self) -> Vec<(&'static str, Option<u64>)> {
                vec![$((stringify!($key), self.$key)),*]
            }

            pub fn total_mut(&mut self, key: &str) -> Option<&mut Option<u64>> {
                match key {
                    $(stringify!($key) => Some(&mut self.$key),)*
                    _ => None,
                }
            }
        }
    };
}

totals! {
    forks, minor_faults, major_faults, voluntary_switches, involuntary_switches, context_switches,
    read_bytes, written_bytes, syscalls, futex_calls, instructions, cycles, loads, stores,
    mem_accesses, llc_misses, dtlb_misses, serial_loads, first_touches
}

impl Profile {
    /// Reads a profile that anybody may have written. Unknown keys are ignored.
    pub fn from_json(text: &str) -> Result<Self> {
        let profile = check::parse(text)?;
        profile.check()?;
        Ok(profile)
    }

    /// The run's elapsed time on a machine with nothing else to do.
    pub fn quiet_s(&self) -> Option<f64> {
        self.unloaded_s.or(self.elapsed_s)
    }

    /// The threads beyond the first of each process.
    pub fn further_threads(&self) -> Option<u64> {
        Some(self.peak_threads?.saturating_sub(self.peak_processes.unwrap_or(0)))
    }

    /// The threads that could work at once. A process's first thread often only waits for the
    /// others, as a shell does, so it counts only if the CPU time or a second sample shows that it
    /// worked.
    pub fn working_threads(&self) -> Option<u32> {
        let busy = self.cpu_s.zip(self.quiet_s()).filter(|(_, wall_s)| *wall_s > 0.0);
        let busy = busy.map(|(cpu_s, wall_s)| (cpu_s / wall_s - SPARE_CPU).ceil() as u64);
        let working = match (self.peak_threads, busy) {
            (Some(all), Some(busy)) => {
                let further = self.further_threads()?;
                let seen = further.max(busy).max(1);
                let with_added = |other: &Sample| {
                    let before = u64::from(other.threads?);
                    let added = further.saturating_sub(other.further_threads?);
                    (seen == before).then(|| before.saturating_add(added))
                };
                self.smaller.as_ref().and_then(with_added).unwrap_or(seen).min(all)
            }
            (all, busy) => all.or(busy)?,
        };
        Some(working.min(self.machine.cpus.map_or(u64::MAX, u64::from)).clamp(1, 65_536) as u32)
    }

    /// Whether this is a real job from its start to a good end, and not a sample of one.
    pub fn is_whole_job(&self) -> bool {
        let ended_well = !self.partial && self.exit_code == Some(0);
        self.is_accounted || (self.guest.is_some() && self.elapsed_s.is_some() && ended_well)
    }

    /// The same run, had it been `factor` times as fast.
    #[must_use]
    pub fn sped_up(&self, factor: f64) -> Self {
        let shortened = |seconds: Option<f64>| seconds.map(|s| s / factor);
        let mut footprint = self.footprint.clone();
        for [_, rate] in footprint.iter_mut().flat_map(|footprint| &mut footprint.turnover) {
            *rate *= factor;
        }
        Self {
            elapsed_s: shortened(self.elapsed_s),
            unloaded_s: shortened(self.unloaded_s),
            cpu_s: shortened(self.cpu_s),
            system_s: shortened(self.system_s),
            footprint,
            ..self.clone()
        }
    }

    pub fn is_lower_bound(&self, key: &str) -> bool {
        self.sources.get(key).is_some_and(|source| source.lower_bound)
    }

    /// Records where the values of `keys` came from.
    pub fn credit(&mut self, keys: &[&str], source: &Source) {
        self.sources.extend(keys.iter().map(|key| ((*key).into(), source.clone())));
    }

    /// Sets each count to the sum of the parts'.
    pub fn add_totals(&mut self, parts: &[&Self]) {
        self.combine_totals(parts, u64::saturating_add);
    }

    /// Makes each count from the parts'. It is a bound if any part's count is one, or is missing.
    pub fn combine_totals(&mut self, parts: &[&Self], combine: fn(u64, u64) -> u64) {
        let totals: Vec<_> = parts.iter().map(|part| part.totals()).collect();
        for (index, (key, _)) in self.totals().into_iter().enumerate() {
            let counts = || totals.iter().map(|part| part[index].1);
            let sources = || parts.iter().filter_map(|part| part.sources.get(key));
            let Some(weakest) = sources().max_by_key(|source| source.lower_bound) else { continue };
            let source = Source {
                from: weakest.from.clone(),
                lower_bound: weakest.lower_bound || counts().any(|count| count.is_none()),
                coverage: sources().filter_map(|source| source.coverage).reduce(f64::min),
            };
            self.credit(&[key], &source);
            if let Some(total) = self.total_mut(key) {
                *total = counts().flatten().reduce(combine);
            }
        }
    }

    /// Loads `FILE|NAME`, as [`locate`] reads it.
    pub fn load(file_or_name: &Path) -> Result<Self> {
        let mut path = locate(file_or_name)?;
        if !path.exists() && file_or_name.is_file() {
            path = file_or_name.into();
        }
        if path != file_or_name && !path.exists() {
            let (name, path) = (file_or_name.display(), path.display());
            return Err(Error(format!(
                "cannot read {name}: it is neither a file nor a saved profile ({path}); \
                 make one with `teesched profile -o {name} -- CMD`"
            )));
        }
        Self::from_json(&files::read_text(&path, MAX_BYTES)?)
            .map_err(|e| Error(format!("{}: {e}", path.display())))
    }
}

/// Whether a file holds a profile. Other JSON with a `format` would load as an empty one, so a
/// profile must have been written by teesched, or else have no key of another kind.
pub fn is_profile(path: &Path) -> bool {
    let keys = |text: &str| {
        let map: BTreeMap<String, serde_json::Value> = serde_json::from_str(text).ok()?;
        Some(map.into_keys().collect::<Vec<_>>())
    };
    let check = || {
        let text = files::read_text(path, MAX_BYTES).ok()?;
        let known = keys(&serde_json::to_string(&check::parse(&text).ok()?).ok()?)?;
        let own = keys(&text)?;
        let is_ours = ["machine", "sources"].iter().all(|key| own.iter().any(|own| own == key));
        Some(is_ours || own.iter().all(|key| known.contains(key)))
    };
    check() == Some(true)
}

/// Resolves `FILE|NAME`. A value with a slash or a `.json` ending is a file, and so is one that
/// names an empty file or a JSON object. Any other is a name in the user's data directory, even
/// if a program or its input has that name too.
pub fn locate(file_or_name: &Path) -> Result<PathBuf> {
    let text = file_or_name.to_string_lossy();
    if text.is_empty() {
        return Err(Error("the profile's name is empty; give a file or a name".into()));
    }
    if text == "-" {
        return Err(Error("\"-\" is not a profile's name; give a file or a name".into()));
    }
    if text.contains('/')
        || matches!(&*text, "." | "..")
        || file_or_name.extension().is_some_and(|e| e.eq_ignore_ascii_case("json"))
        || files::read_text(file_or_name, MAX_BYTES)
            .is_ok_and(|content| content.is_empty() || content.trim_start().starts_with('{'))
    {
        return Ok(file_or_name.into());
    }
    Ok(files::user_data_dir()?.join("profiles").join(format!("{text}.json")))
}

/// Makes `text` fit to be a profile's string: printable, and at most [`MAX_TEXT`] bytes.
pub fn label(text: &str) -> String {
    let printable = text.chars().map(|c| if c.is_control() { '?' } else { c });
    printable.take(MAX_TEXT / 4).collect()
}

/// Six decimals keep a profile short.
pub fn rounded(value: f64) -> f64 {
    (value * 1e6).round() / 1e6
}
