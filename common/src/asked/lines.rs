//! What a script's `#SBATCH` lines ask of Slurm, read without Slurm.

use serde::{Deserialize, Serialize};

use super::{level_in, script};
use crate::site::{Site, split_levels};
use crate::slurm::layout::Layout;
use crate::slurm::sbatch::{self, Effect, Given};
use crate::slurm::{gres, hostlist};
use crate::step::NO_GPU;
use crate::{Error, Result, fail, units};

/// Slurm keeps such counts in 16 bits.
const MAX_COUNT: u32 = 1 << 16;

#[derive(Debug, Clone, Default)]
pub struct Lines {
    /// In their order. Of one name, the last counts.
    pub options: Vec<Given>,
}

/// A job's tasks and CPUs, as the controller is asked for them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    pub tasks: Option<u32>,
    pub cpus_per_task: Option<u32>,
    pub cpus: u32,
}

impl Shape {
    /// Whether the job says how many CPUs it uses. One task alone may use all that its node has.
    pub fn is_given(self) -> bool {
        self.cpus_per_task.is_some() || self.cpus > 1
    }
}

impl Lines {
    pub fn of(text: &[u8]) -> Result<Self> {
        let mut words = Vec::new();
        for (line, directive) in script::directives(text) {
            if script::has_open_quote(&directive) {
                fail!("line {line}: this #SBATCH line has a quote that is not closed; close it");
            }
            words.extend(script::words(&directive).into_iter().map(|word| (line, word)));
        }
        let lines = Self { options: sbatch::read(words.into_iter())? };
        if let Some(second) = lines.last("mem").and(lines.last("mem-per-cpu")) {
            return Err(fault(second, "does not go with --mem; keep one of them"));
        }
        Ok(lines)
    }

    /// Puts a value in the place of the lines' own, as the command line does.
    pub fn replace(&mut self, name: &'static str, value: String) {
        self.options.retain(|given| name != "mem" || given.name != "mem-per-cpu");
        self.options.push(Given { name, value: Some(value), effect: Effect::Size, line: 0 });
    }

    pub fn last(&self, name: &str) -> Option<&Given> {
        self.options.iter().rfind(|given| given.name == name)
    }

    pub fn value(&self, name: &str) -> Option<&str> {
        self.last(name)?.value.as_deref()
    }

    pub fn values(&self, name: &str) -> impl Iterator<Item = &str> {
        let named = self.options.iter().filter(move |given| given.name == name);
        named.filter_map(|given| given.value.as_deref())
    }

    pub fn parsed<T>(&self, name: &str, parse: impl Fn(&str) -> Result<T>) -> Result<Option<T>> {
        let read = |given: &Given| {
            parse(given.value.as_deref().unwrap_or_default())
                .map_err(|e| Error(format!("line {}: `#SBATCH --{name}`: {e}", given.line)))
        };
        self.last(name).map(read).transpose()
    }

    pub fn count(&self, name: &str) -> Result<Option<u32>> {
        let read = |given: &Given| count(given, given.value.as_deref().unwrap_or_default());
        self.last(name).map(read).transpose()
    }

    /// Those of `--tee`, and of a variable in `--export`.
    pub fn levels(&self) -> Vec<String> {
        let exported = exported(self.value("export").unwrap_or_default());
        let all = self.values("tee").chain(exported.into_iter().filter_map(level_in));
        all.filter(|value| !value.is_empty()).flat_map(split_levels).map(String::from).collect()
    }

    /// The option by which the job gets all of its node's CPUs.
    pub fn whole_node(&self) -> Option<&Given> {
        let exclusive = self.last("exclusive").filter(|given| {
            given.value.as_deref().is_none_or(|kind| kind.eq_ignore_ascii_case("exclusive"))
        });
        exclusive.or(self.last("core-spec")).or(self.last("thread-spec"))
    }

    pub fn threads_per_core(&self) -> Result<Option<u32>> {
        let is_single = |hint: &str| hint.ends_with("_bound") || hint == "nomultithread";
        let hinted = self.value("hint").filter(|hints| hints.split(',').any(is_single));
        Ok(self.count("threads-per-core")?.or(hinted.map(|_| 1)))
    }

    pub fn shape(&self) -> Result<Shape> {
        let mut tasks = self.count("ntasks")?.or(self.count("ntasks-per-node")?);
        // With a number of nodes, sbatch starts a task for each thread that a node must have.
        if tasks.is_none()
            && self.value("nodes").is_some_and(|nodes| nodes == "1" || nodes == "1-1")
        {
            let (sockets, cores) =
                (self.count("sockets-per-node")?, self.count("cores-per-socket")?);
            let factors = [sockets, cores, self.threads_per_core()?];
            tasks = factors.into_iter().flatten().reduce(u32::saturating_mul);
        }
        let in_tres = self.last("tres-per-task").and_then(|given| {
            let item = given.value.as_deref()?.split(',').find(|item| gres::name(item) == "cpu")?;
            Some(count(given, item.rsplit([':', '=']).next()?))
        });
        let cpus_per_task = self.count("cpus-per-task")?.or(in_tres.transpose()?);
        let cpus = tasks.unwrap_or(1).saturating_mul(cpus_per_task.unwrap_or(1));
        Ok(Shape { tasks, cpus_per_task, cpus: cpus.max(self.node_cpus()?) })
    }

    pub fn layout(&self) -> Result<Layout> {
        let Shape { tasks, cpus_per_task, .. } = self.shape()?;
        let tasks_per_node = self.count("ntasks-per-node")?;
        let (min_nodes, max_nodes) = self.last("nodes").map_or(Ok((0, 0)), node_range)?;
        // With a slash, it is the name of a file.
        let listed = self.value("nodelist").filter(|list| !list.contains('/'));
        let mut named = listed.and_then(hostlist::expand).unwrap_or_default();
        let is_arbitrary =
            self.value("distribution").is_some_and(|how| how.starts_with("arbitrary"));
        let placed = is_arbitrary.then_some(named.len() as u32);
        named.sort_unstable();
        named.dedup();
        let tasks = self.count("ntasks")?.or(placed).or(tasks.filter(|_| tasks_per_node.is_none()));
        // sbatch asks for no more nodes than tasks.
        let most_nodes = tasks.unwrap_or(u32::MAX);
        Ok(Layout {
            min_nodes: min_nodes.min(most_nodes),
            max_nodes: max_nodes.min(most_nodes),
            named_nodes: named.len() as u32,
            tasks: tasks.unwrap_or(0),
            tasks_per_node: tasks_per_node.unwrap_or(0),
            cpus_per_task: cpus_per_task.unwrap_or(0),
            node_cpus: self.node_cpus()?,
            overcommit: self.last("overcommit").is_some(),
            spreads: self.last("spread-job").is_some(),
            no_kill: self
                .last("no-kill")
                .is_some_and(|given| !matches!(given.value.as_deref(), Some("off" | "no"))),
        })
    }

    fn node_cpus(&self) -> Result<u32> {
        let least = if self.value("mincpus") == Some("0") { None } else { self.count("mincpus")? };
        Ok(least.unwrap_or(0))
    }

    /// The job's memory in MiB, for the node and for each CPU.
    pub fn memory(&self) -> Result<[Option<u64>; 2]> {
        Ok([self.parsed("mem", units::mib)?, self.parsed("mem-per-cpu", units::mib)?])
    }

    /// Refuses what no TEE can hold.
    pub fn check_fit(&self) -> Result<()> {
        for given in self.options.iter().rev() {
            let value = given.value.as_deref().unwrap_or_default();
            let has_gpu = match given.name {
                "gres" | "tres-per-task" => gres::gpu(value.split(',')).is_some(),
                _ => given.effect == Effect::Gpu && value != "0",
            };
            let why = match given.name {
                _ if has_gpu && self.last(given.name) == Some(given) => {
                    format!("asks for a GPU, {NO_GPU}")
                }
                _ if given.effect == Effect::Outside => "acts outside the TEE; remove it".into(),
                _ => continue,
            };
            return Err(fault(given, &why));
        }
        Ok(())
    }
}

/// Refuses a script with a `--tee` that Slurm does not read, if it asks for more than `levels`.
pub fn check_levels(text: &str, site: &Site, levels: &[String]) -> Result<()> {
    let is_met = |level: &String| {
        levels.iter().any(|own| own == level || site.covers(std::slice::from_ref(own), level))
    };
    if let Some((level, line)) = script::scan(text).unread.iter().find(|(level, _)| !is_met(level))
    {
        fail!(
            "line {line}: Slurm does not read this --tee; write `#SBATCH --tee={level}` on a line of its own above the first command, or start the line with ##"
        );
    }
    Ok(())
}

/// `why` goes on from the option's name.
pub fn fault(given: &Given, why: &str) -> Error {
    Error(format!("line {}: `#SBATCH --{}` {why}", given.line, given.name))
}

/// The ends of `--nodes=2`, `2-8`, `2-8:2` or `2,4,8`.
fn node_range(given: &Given) -> Result<(u32, u32)> {
    let list = given.value.as_deref().unwrap_or_default();
    let ranges = list.split(',').map(|item| item.split(':').next().unwrap_or(item));
    ranges.flat_map(|range| range.split('-')).try_fold((u32::MAX, 0), |(fewest, most), end| {
        let nodes = count(given, end)?;
        Ok((fewest.min(nodes), most.max(nodes)))
    })
}

fn count(given: &Given, text: &str) -> Result<u32> {
    text.parse().ok().filter(|count| (1..=MAX_COUNT).contains(count)).ok_or_else(|| {
        let Given { line, name, .. } = given;
        Error(format!(
            "line {line}: `#SBATCH --{name}={text:.64}` is not a count; give 1 to {MAX_COUNT}"
        ))
    })
}

/// The `NAME` and `NAME=VALUE` items of `--export`. As in Slurm, quotes hide a comma, and are dropped
/// only from around a whole item.
pub fn exported(list: &str) -> Vec<&str> {
    let (mut single, mut double) = (false, false);
    let items = list.split(|c| {
        single ^= c == '\'';
        double ^= c == '"';
        c == ',' && !single && !double
    });
    let is_mode =
        |item: &str| ["", "ALL", "NONE", "NIL"].iter().any(|m| m.eq_ignore_ascii_case(item));
    let items = items.map(|item| {
        let inside = |quote| item.strip_prefix(quote)?.strip_suffix(quote);
        inside('\'').or(inside('"')).unwrap_or(item)
    });
    items.filter(|item| !is_mode(item)).collect()
}
