//! `seal --try`: the whole of a sealed job on this machine, in an emulated guest, with keys and a
//! broker that go when it ends.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use teesched_bundle::data::{Description, Kind};
use teesched_bundle::manifest::file;
use teesched_bundle::tasks::{self, Task, Tasks};
use teesched_common::process::warn;

use super::script::Script;
use super::tools::command;
use super::{Options, data_set, inputs, policy, reads};
use crate::broker::rules::{self, ANYONE, Emulated, USUAL_DAYS, USUAL_RELEASES};
use crate::broker::server::Server;
use crate::broker::store::Store;
use crate::keyring::Keyring;
use crate::staging::Staging;
use crate::{measure, places, printable, unseal};

/// The node's launcher, which the client has under this name.
const LAUNCHER: &str = "teesched-try";
/// In the result of a job with `--keep`. It lists the tasks, whose outputs the next trial reads.
const KEPT: &str = "kept-tasks";

/// Returns the job's exit code.
pub fn run(options: &Options) -> Result<u8> {
    let launcher = std::env::current_exe()?.with_file_name(LAUNCHER);
    ensure!(launcher.exists(), "--try is not installed here; the package teesched-client has it");
    Staging::check_free(&options.output, "-o")?;
    let script = Script::read(&options.script, &options.env)?;
    let chosen = match (&options.tasks, &script.tasks) {
        (Some(_), None) => bail!("the script is no array; leave out --tasks"),
        (Some(some), Some(all)) if !some.indices().iter().all(|it| all.indices().contains(it)) => {
            bail!("--tasks {some} is not within the script's --array={all}; give some of those")
        }
        (some, all) => some.as_ref().or(all.as_ref()),
    };

    let scratch = Staging::scratch()?;
    let path = |name: &str| scratch.path().join(name);
    let rules = rules::first_files(Emulated::Yes, USUAL_DAYS * 86400, USUAL_RELEASES);
    let store = Store::create(&path("broker"), &rules)?;
    store.allow(ANYONE, "")?;
    let server = Server::listen(store, "127.0.0.1:0")?;
    let (url, keyring) = (server.url.clone(), Keyring::create_in(&path("keys"))?);
    std::thread::spawn(|| server.run());

    let sealed = |(place, source): (usize, &PathBuf)| {
        test_set(source, &path(&format!("set-{place}")), &keyring, &url)
            .with_context(|| format!("--data {}", source.display()))
    };
    let own = Options {
        data: options.data.iter().enumerate().map(sealed).collect::<Result<_>>()?,
        output: path("bundle"),
        keep: false,
        policy: policy::Options::of_trial(),
        guest: options.guest.of_trial(),
        ..options.clone()
    };
    super::make(&own, &script, &keyring, &url)?;
    let image = json!(options.guest.own.image()?.folder.canonicalize()?.to_string_lossy());
    let site = format!(
        "[platform.trial]\ntee = \"sev-snp\"\nlauncher = \"qemu\"\nemulated = true\n\
         qemu.image = {image}\n"
    );
    fs::write(path("site.toml"), site)?;
    for task in tasks::each(chosen) {
        let mut launch = command(&launcher);
        launch.args(["launch", "--platform=trial", "--config"]).arg(path("site.toml"));
        launch.arg("--bundle").arg(&own.output);
        launch.args(script.memory_mib()?.map(|mib| format!("--mem={mib}M")));
        run_task(launch, task)?;
    }
    let wishes = unseal::Wishes { tasks: chosen.cloned(), ..unseal::Wishes::default() };
    let code = unseal::open(&keyring, &own.output, &options.output, &wishes)?;
    if options.keep && code == 0 {
        fs::write(options.output.join(KEPT), chosen.map(Tasks::to_string).unwrap_or_default())?;
    }
    Ok(code)
}

fn run_task(mut launch: Command, task: Task) -> Result<()> {
    let what = task.map_or("the job".into(), |index| format!("task {index}"));
    warn(format_args!("running {what} in an emulated guest, which protects nothing"));
    let done = launch.args(task.map(|index| format!("--task={index}"))).output()?;
    let said = String::from_utf8_lossy(&done.stderr);
    let why = printable(said.trim().trim_start_matches("teesched: "));
    ensure!(matches!(done.status.code(), Some(0 | 1)), "{what} has no result: {why}");
    Ok(())
}

/// Seals test data into `folder`, and returns the set.
fn test_set(source: &Path, folder: &Path, keyring: &Keyring, url: &str) -> Result<PathBuf> {
    let set = reads::description(source).ok().flatten();
    if let Some((_, Description { kind: Kind::Public | Kind::Root { .. }, .. })) = set {
        return Ok(source.into());
    }
    ensure!(
        set.is_none() && !source.join(file::PAYLOAD).exists(),
        "it is sealed, and a trial gets no key; give a directory of test data with the same name"
    );
    let items = match fs::read_to_string(source.join(KEPT)) {
        Err(_) => inputs::list_set(source, Keyring::open().ok().as_ref())?,
        Ok(list) if list.is_empty() => inputs::list_set(&source.join("output"), None)?,
        Ok(list) => {
            let names =
                Tasks::parse(&list)?.indices().iter().map(u32::to_string).collect::<Vec<_>>();
            inputs::list_under_top(
                names.iter().map(|it| (it.into(), source.join(it).join("output"))),
                None,
            )?
        }
    };
    let output = folder.join(places::name(source)?);
    let (policy, guest) = (policy::Options::of_trial(), measure::Options::default());
    data_set::secret(&items, &output, keyring, url, &policy, &guest).map(|_| output)
}
