//! The submit host's part: files are read there, as the user, never by a daemon.

use std::collections::BTreeSet;
use std::ffi::c_char;
use std::os::unix::ffi::OsStringExt;
use std::ptr;

use teesched_common::profile::{self, Profile};
use teesched_common::site::{is_tag, split_levels};
use teesched_common::slurm::options::is_long;
use teesched_common::{Error, Result, sealed};

use super::{CRASHED, Text, give};
use crate::catch_panic;
use crate::client::{Client, CommandLine, ONLY_STEPS};

fn answer(value: &mut *mut c_char, error: &mut *mut c_char, work: impl Fn() -> Result<Vec<u8>>) {
    match catch_panic(work).unwrap_or_else(|| Err(Error(CRASHED.into()))) {
        Ok(bytes) => *value = give(bytes),
        Err(Error(message)) => *error = give(message),
    }
}

/// Sets `json` to the profile as the controller needs it, or else sets `error`.
#[unsafe(no_mangle)]
extern "C" fn teesched_read_profile(name: Text, json: &mut *mut c_char, error: &mut *mut c_char) {
    answer(json, error, || {
        let mut profile = Profile::load(&name.path().unwrap_or_default())?;
        // Of the sources, only bounds change a prediction.
        profile.sources.retain(|_, source| source.lower_bound);
        // The list may be long, and `partial` says whether it is complete.
        profile.array.iter_mut().for_each(|array| array.succeeded.clear());
        serde_json::to_vec(&profile).map_err(|e| Error(e.to_string()))
    });
}

/// Sets `path` to the absolute path that --tee-record will write, or else sets `error`.
#[unsafe(no_mangle)]
extern "C" fn teesched_locate_record(name: Text, path: &mut *mut c_char, error: &mut *mut c_char) {
    answer(path, error, || {
        let found = std::path::absolute(profile::locate(&name.path().unwrap_or_default())?);
        Ok(found
            .map_err(|e| Error(format!("{e}; give a file or a name")))?
            .into_os_string()
            .into_vec())
    });
}

/// Whether this is `srun --jobid=N --overlap`. Slurm cannot say: it takes `SLURM_JOB_ID` for `--jobid`.
#[unsafe(no_mangle)]
extern "C" fn teesched_step_joins() -> bool {
    let has = |long| std::env::args_os().any(|word| is_long(&word.to_string_lossy(), long));
    has("--jobi[d]") && (has("--overl[ap]") || std::env::var_os("SLURM_OVERLAP").is_some())
}

/// What Slurm has parsed of this process's command line.
#[repr(C)]
#[allow(clippy::struct_excessive_bools)]
struct CCommandLine {
    chdir: Text,
    wrap: Text,
    export_list: Text,
    input: Text,
    propagate: Text,
    /// Every `--tee`, wherever Slurm read it.
    levels: Text,
    options_end: usize,
    client: Client,
    export_file: bool,
    user_env: bool,
    multi_prog: bool,
    no_shell: bool,
    quiet: bool,
    interactive_step: bool,
}

impl CCommandLine {
    /// The options for which [`sealed::feeds`] holds. Their values may be secret, and are not sent.
    fn feeding(&self) -> Vec<String> {
        let options = [
            ("export", self.export_list.owned()),
            ("input", self.input.owned()),
            ("propagate", self.propagate.owned()),
            ("export-file", self.export_file.then(String::new)),
            ("get-user-env", self.user_env.then(String::new)),
        ];
        let feeds = |(name, value): (&str, Option<String>)| {
            sealed::feeds(name, &value?).then(|| name.into())
        };
        options.into_iter().filter_map(feeds).collect()
    }
}

/// Lists are joined by commas, and NULL if empty. The fields are those of [`crate::client::Reading`].
#[repr(C)]
struct CReading {
    /// Those of the options too.
    levels: *mut c_char,
    misplaced: *mut c_char,
    /// For a sealed job, the options that cannot reach its script.
    feeding: *mut c_char,
    native: *mut c_char,
    /// What the user must hear, although `--quiet` hides the controller's message.
    notice: *mut c_char,
    keeps_arguments: bool,
    is_bare: bool,
    steps_only: bool,
}

/// Returns false after a fault of its own.
#[unsafe(no_mangle)]
extern "C" fn teesched_read_command(line: &CCommandLine, out: &mut CReading) -> bool {
    let read = || {
        let words: Vec<String> = std::env::args_os().map(|w| w.to_string_lossy().into()).collect();
        let (wrap, export) = (line.wrap.given(), line.export_list.given());
        let reading = CommandLine {
            client: line.client,
            words: &words,
            options_end: line.options_end,
            cwd: &line.chdir.path().unwrap_or_else(|| ".".into()),
            wrap: wrap.as_deref(),
            export: export.as_deref(),
            multi_prog: line.multi_prog,
            no_shell: line.no_shell,
        }
        .read();
        let list = |items: &[String]| {
            let unique: BTreeSet<&str> = items.iter().map(String::as_str).collect();
            let items: Vec<&str> = unique.into_iter().collect();
            if items.is_empty() { ptr::null_mut() } else { give(items.join(",")) }
        };
        let levels: Vec<_> = line.levels.owned().into_iter().chain(reading.asked.levels).collect();
        let is_tagged = levels.iter().flat_map(|value| split_levels(value)).any(is_tag);
        let is_sealed =
            levels.iter().flat_map(|value| split_levels(value)).any(|level| level == sealed::LEVEL);
        let is_step = reading.steps_only || (reading.is_bare && line.interactive_step);
        let is_outside = line.client == Client::Salloc && !is_step;
        CReading {
            levels: list(&levels),
            misplaced: list(&reading.asked.misplaced),
            feeding: if is_sealed { list(&line.feeding()) } else { ptr::null_mut() },
            native: reading.native.map_or(ptr::null_mut(), give),
            notice: if line.quiet && is_tagged && is_outside {
                give(ONLY_STEPS)
            } else {
                ptr::null_mut()
            },
            keeps_arguments: reading.keeps_arguments,
            is_bare: reading.is_bare,
            steps_only: reading.steps_only,
        }
    };
    catch_panic(read).map(|reading| *out = reading).is_some()
}
