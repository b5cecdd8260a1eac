//! Every option of sbatch, by what it does to a job, and reading words as its getopt does.
//!
//! The names are those of Slurm 22.05 to 26.05 (src/common/slurm_opt.c), with teesched's own.

use crate::{Result, fail};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    /// Where, when and for whom the job runs, and what Slurm reports of it.
    Scheduling,
    /// The job's CPUs, tasks or memory.
    Size,
    /// What the script starts with, or can reach.
    Script,
    Gpu,
    /// Part of the job happens outside its TEE.
    Outside,
}

/// `LETTER/` comes before a name that has a short form. `=` follows one that needs a value, and
/// `?` one that may have a value attached.
const OPTIONS: [(Effect, &str); 5] = [
    (
        Effect::Scheduling,
        "A/account= acctg-freq= batch= b/begin= cluster= cluster-constraint= M/clusters= comment= \
         consolidate-segments C/constraint= contiguous cpu-freq= deadline= delay-boot= \
         d/dependency= m/distribution= e/error= x/exclude= extra= gid= gres= gres-flags= H/hold \
         ignore-pbs J/job-name= kill-on-invalid-dep= L/licenses= mail-type= mail-user= mcs-label= \
         mem-bind= network= nice? k/no-kill? no-requeue F/nodefile= w/nodelist= oom-kill-step? \
         open-mode= o/output= s/oversubscribe parsable p/partition= power= prefer= priority= \
         profile= q/qos= Q/quiet reboot requeue? reservation= resources= segment= signal= \
         spread-job spread-segments stepmgr switches= test-only t/time= time-min= tmp= tres-bind= \
         uid= use-min-nodes v/verbose W/wait wait-all-nodes= wckey= \
         tee= tee-keep-time tee-max-slowdown= tee-platform= tee-profile=",
    ),
    (
        Effect::Size,
        "S/core-spec= cores-per-socket= c/cpus-per-task= exclusive? B/extra-node-info= hint= mem= \
         mem-per-cpu= mincpus= N/nodes= n/ntasks= ntasks-per-core= ntasks-per-node= \
         ntasks-per-socket= sockets-per-node= tasks-per-node= thread-spec= threads-per-core= \
         tres-per-task=",
    ),
    (
        Effect::Script,
        "a/array= D/chdir= export= export-file= get-user-env? i/input= O/overcommit propagate? \
         resv-ports? wrap= tee-port= tee-record=",
    ),
    (
        Effect::Gpu,
        "cpus-per-gpu= gpu-bind= gpu-freq= G/gpus= gpus-per-node= gpus-per-socket= gpus-per-task= \
         mem-per-gpu= ntasks-per-gpu= ntasks-per-tres=",
    ),
    (Effect::Outside, "bb= bbf= container= container-id= external mem-update= runtime="),
];

/// The controller reads some scripts' lines while it holds its locks.
const MAX_OPTIONS: usize = 1000;

/// An option of an `#SBATCH` line.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Given {
    /// In full, and without its dashes.
    pub name: &'static str,
    pub value: Option<String>,
    pub effect: Effect,
    pub line: usize,
}

#[derive(Clone, Copy)]
struct Known {
    name: &'static str,
    letter: Option<char>,
    effect: Effect,
    needs_value: bool,
    is_flag: bool,
}

fn known() -> impl Iterator<Item = Known> {
    OPTIONS.into_iter().flat_map(|(effect, list)| {
        list.split_whitespace().map(move |entry| {
            let (letter, rest) = entry.split_once('/').unwrap_or(("", entry));
            let name = rest.trim_end_matches(['=', '?']);
            let (needs_value, is_flag) = (rest.ends_with('='), name == rest);
            Known { name, letter: letter.chars().next(), effect, needs_value, is_flag }
        })
    })
}

const UNKNOWN: &str = "is not an option that teesched knows; check its spelling, or give it on \
    sbatch's command line if it is your site's own";

fn long(start: &str, line: usize) -> Result<Known> {
    let all: Vec<Known> = known().filter(|option| option.name.starts_with(start)).collect();
    match (all.iter().find(|option| option.name == start), &all[..]) {
        (Some(option), _) | (None, [option]) => Ok(*option),
        (None, []) => fail!("line {line}: `#SBATCH --{start:.64}` {UNKNOWN}"),
        (None, [one, other, ..]) => fail!(
            "line {line}: `#SBATCH --{start}` could be --{} or --{}; write it in full",
            one.name,
            other.name
        ),
    }
}

/// Each word comes with the number of its line.
pub fn read(mut words: impl Iterator<Item = (usize, String)>) -> Result<Vec<Given>> {
    let mut found = Vec::new();
    while let Some((line, word)) = words.next() {
        let mut add = |option: Known, attached: Option<&str>| {
            let Known { name, effect, .. } = option;
            let mut value = attached.map(String::from);
            if found.len() == MAX_OPTIONS {
                fail!(
                    "line {line}: the #SBATCH lines have over {MAX_OPTIONS} options; remove some"
                );
            } else if option.is_flag && value.is_some() {
                fail!("line {line}: `#SBATCH --{name}` takes no value; remove the value");
            } else if option.needs_value && value.is_none() {
                let Some((_, next)) = words.next() else {
                    fail!("line {line}: `#SBATCH --{name}` needs a value; give one");
                };
                value = Some(next);
            }
            let name = if name == "tasks-per-node" { "ntasks-per-node" } else { name };
            found.push(Given { name, value, effect, line });
            Ok(())
        };
        if let Some(text) = word.strip_prefix("--") {
            let (start, value) = text.split_once('=').map_or((text, None), |(n, v)| (n, Some(v)));
            add(long(start, line)?, value)?;
        } else if let Some(letters) = word.strip_prefix('-').filter(|rest| !rest.is_empty()) {
            for (at, letter) in letters.char_indices() {
                let Some(option) = known().find(|option| option.letter == Some(letter)) else {
                    fail!("line {line}: `#SBATCH -{letter}` {UNKNOWN}");
                };
                let rest = &letters[at + 1..];
                add(option, Some(rest).filter(|rest| !option.is_flag && !rest.is_empty()))?;
                if !option.is_flag {
                    break;
                }
            }
        } else if ["hetjob", "packjob"].contains(&&*word.to_lowercase()) {
            fail!(
                "line {line}: `#SBATCH {word}` cannot run in one TEE; make each component a script of its own"
            );
        } else {
            fail!(
                "line {line}: `{word:.64}` in an #SBATCH line is not an option; quote a value that has spaces, and put # before a remark"
            );
        }
    }
    Ok(found)
}
