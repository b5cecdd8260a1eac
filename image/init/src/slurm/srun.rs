//! What is checked before the real `srun` runs in a guest, which has no plugin of ours.

use std::ffi::OsString;

use anyhow::{Result, bail, ensure};
use teesched_common::asked::{self, Asked, command};
use teesched_common::slurm::options::{is_long, values};
use teesched_common::step::StepOptions;
use teesched_protocol::PROTECTION_FILE;

use super::syntax::Syntax;
use crate::environment::variable;
use crate::steps::inner_job_id;

const SYNTAX: Syntax = Syntax {
    long_flags: "async bcast compress consolidate-segments contiguous disable-status exact \
        exclusive external-launcher get-user-env help hold immediate interactive kill-on-bad-exit \
        label multi-prog nice no-allocate no-kill oom-kill-step overcommit overlap oversubscribe \
        preserve-env propagate pty quiet quit-on-interrupt reboot resv-ports send-libs spread-job \
        spread-segments stepmgr test-only unbuffered usage use-min-nodes verbose version whole x11",
    short_flags: "EhHlOQsuvVXZ",
    short_optional: "IkK",
};
const OURS: &str = "--tee --tee-k[eep-time] --tee-m[ax-slowdown] --tee-pl[atform] --tee-po[rt] \
    --tee-pr[ofile] --tee-r[ecord]";

/// Refuses a step that asks for more than job `job_id` has. Returns its words without our options.
pub fn check(arguments: &[OsString], job_id: Option<u32>) -> Result<Vec<OsString>> {
    let components = arguments.split(|word| word == ":").map(|words| component(words, job_id));
    Ok(components.collect::<Result<Vec<_>>>()?.join(&OsString::from(":")))
}

fn component(arguments: &[OsString], job_id: Option<u32>) -> Result<Vec<OsString>> {
    let (options, start) = SYNTAX.split(arguments);
    let step = Step { options: options.iter().map(|option| texts(option)).collect() };
    step.check_job(job_id)?;
    step.check_protection(&texts(&arguments[start..]))?;
    let is_passed = |option: &&[OsString]| {
        let word = option[0].to_string_lossy();
        !is_long(&word, OURS) && !is_long(&word, "--jobi[d]")
    };
    let rest = &arguments[options.iter().map(|option| option.len()).sum()..];
    Ok(options.into_iter().filter(is_passed).flatten().chain(rest).cloned().collect())
}

fn texts(words: &[OsString]) -> Vec<String> {
    words.iter().map(|word| word.to_string_lossy().into()).collect()
}

struct Step {
    options: Vec<Vec<String>>,
}

impl Step {
    fn values(&self, long: &str, short: Option<char>) -> Vec<String> {
        let is_flag = |letter| SYNTAX.short_flags.contains(letter);
        let first =
            |option: &Vec<String>| Some((*values(option, long, short, is_flag).first()?).into());
        self.options.iter().filter_map(first).collect()
    }

    fn last(&self, long: &str, short: Option<char>) -> Option<String> {
        self.values(long, short).pop()
    }

    fn check_job(&self, job_id: Option<u32>) -> Result<()> {
        let inner = inner_job_id(job_id);
        let is_own = |id: &String| id.parse().is_ok_and(|id| Some(id) == job_id || id == inner);
        let named = self.last("--jobi[d]", None).or_else(|| variable("SLURM_JOB_ID"));
        if let Some(other) = named.filter(|id| !is_own(id)) {
            bail!("job {other} is outside this TEE guest; run that step from outside");
        }
        for (long, short) in [("--ou[tput]", 'o'), ("--er[ror]", 'e'), ("--inp[ut]", 'i')] {
            let name = self.last(long, Some(short)).unwrap_or_default();
            let fields =
                name.split('%').skip(1).map(|field| field.trim_start_matches(char::is_numeric));
            ensure!(
                job_id.is_none_or(|id| id == inner)
                    || !fields.into_iter().any(|f| f.starts_with(['j', 'J', 'A'])),
                "in a TEE guest, {name} would not get a federated job's whole id; use $SLURM_JOB_ID"
            );
        }
        Ok(())
    }

    fn check_protection(&self, words: &[String]) -> Result<()> {
        let (platform, meets, ports): (_, Vec<_>, Vec<_>) =
            serde_json::from_slice(&std::fs::read(PROTECTION_FILE)?)?;
        let is_list = self.options.iter().any(|option| is_long(&option[0], "--mu[lti-prog]"));
        let read = if is_list { command::in_multi_prog } else { command::in_words };
        let cwd = self.last("--ch[dir]", Some('D')).unwrap_or_else(|| ".".into());
        let given = self.values("--tee", None);
        let export = self.last("--exp[ort]", None);
        let asked = Asked::of(&read(words, cwd.as_ref()), &given, export.as_deref());
        if !asked.misplaced.is_empty() {
            if let Some(objection) = asked::objection(&asked::site(), &asked.misplaced, &meets) {
                bail!(objection);
            }
        }
        let joined = |all: Vec<String>| (!all.is_empty()).then(|| all.join(","));
        let step = StepOptions {
            levels: joined([given, asked.levels].concat()),
            platform: self.last("--tee-pl[atform]", None),
            record: self.last("--tee-r[ecord]", None),
            ports: joined(self.values("--tee-po[rt]", None)),
        };
        step.objection(&platform, &meets, &ports).map_or(Ok(()), |objection| bail!(objection))
    }
}
