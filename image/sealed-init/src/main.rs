//! `teesched-sealed-init`: the first process of a sealed guest. It takes no orders from the host.
//! All that it does follows from the manifest whose digest is in the guest's launch data.

#[cfg(not(any(target_feature = "crt-static", test, clippy)))]
compile_error!("an image has no C library, so cargo must run from a checkout, with image/rustc.sh");

mod broker;
mod container;
mod data;
mod disks;
mod hardware;
mod host;
mod keep;
mod mapper;
mod opens;
mod outputs;
mod refusals;
mod result;
mod room;
mod run;
mod scratch;
mod stand_in;
mod thrashing;

use std::fs;
use std::io::ErrorKind;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use nix::unistd::{Gid, Uid, setfsgid, setfsuid};
use teesched_bundle::archive::Fault;
use teesched_bundle::broker::{Keys, Start};
use teesched_bundle::bytes::digest;
use teesched_bundle::disk::Disk;
use teesched_bundle::job::{Job, Status};
use teesched_bundle::keys::{self, Identity};
use teesched_bundle::manifest::Manifest;
use teesched_bundle::root::USER;
use teesched_bundle::{envelope, tasks};
use teesched_guest::{network, system};
use teesched_image::options::Kind;
use teesched_protocol::Network;
use teesched_protocol::sealed::{FromGuest, disk};

use broker::Signer;
use host::{GONE, Host};
use result::{Sealer, UNSEALABLE};

/// Holds the job's files: in memory, or on the encrypted disk.
const SCRATCH: &str = "/scratch";
const NO_SCRIPT: &str = "the script could not be set up";

fn main() -> ExitCode {
    if std::process::id() != 1 {
        if Path::new(stand_in::PROGRAM).exists() {
            return stand_in::act();
        }
        eprintln!("teesched: teesched-sealed-init only runs in a guest");
    } else if let Ok(host) = system::start().map(Host) {
        let last = match prepare(&host) {
            Err(error) if error.is::<broker::Unavailable>() => {
                FromGuest::BrokerUnavailable(error.root_cause().to_string())
            }
            Err(error) => FromGuest::Failed(format!("{error:#}")),
            Ok((manifest, start, signer)) => {
                let sealer = Sealer { host: &host, manifest: &manifest, signer: &signer };
                let signature = match start {
                    Start::Keys(keys) => work(&sealer, &keys),
                    Start::Kept(disk) => skip(&sealer, &disk),
                };
                signature.map_or_else(
                    |why| FromGuest::Failed(why.into()),
                    |it| FromGuest::Done(it.into()),
                )
            }
        };
        // The launcher ends the guest.
        while host.tell(&last).is_ok() {
            std::thread::park();
        }
    }
    // Returning makes the kernel panic.
    ExitCode::FAILURE
}

/// All that needs no secret, so that a fault here spends no release and may be told in full.
fn prepare(host: &Host) -> Result<(Manifest, Start, Signer)> {
    let kind = Kind::from_kernel_options(&fs::read_to_string("/proc/cmdline")?)
        .context("the kernel's command line is not a sealed guest's")?;
    ensure!(
        !Path::new("/sys/firmware/acpi").exists(),
        "this kernel loaded its host's ACPI code in spite of its options; build the image from Debian's"
    );
    let launch_data = hardware::launch_data(kind)?;
    let text = host.ask(&FromGuest::Hello)?;
    let task = String::from_utf8_lossy(&host.ask(&FromGuest::WhichTask)?).parse().ok();
    let id = digest(&text);
    ensure!(
        tasks::launch_data(&id, task) == launch_data,
        "the manifest is not the one that was sealed, or the guest was launched for another task"
    );
    let manifest = Manifest::parse(&text)?;
    let cpus = std::thread::available_parallelism()?.get();
    ensure!(
        cpus == manifest.cpus as usize,
        "the guest has {cpus} CPUs, and the job was sealed for {}; report it to the node's administrator",
        manifest.cpus
    );
    container::mount_root(&manifest)?;
    scratch::mount(manifest.scratch_mib, manifest.payload.bytes)?;
    data::prepare(&manifest)?;
    refusals::watch()?;
    network::start(Network::None(None))?;
    nix::unistd::sethostname(container::HOSTNAME)?;
    // The default refuses a mapping larger than memory, and a guest has far less than its node.
    fs::write("/proc/sys/vm/overcommit_memory", "1")?;
    let (start, signer) = broker::release(host, kind, &manifest, id, task)?;
    Ok((manifest, start, signer))
}

/// The run that kept the output may have died before its result was stored.
fn skip(sealer: &Sealer, kept: &Disk) -> Result<Vec<u8>, &'static str> {
    keep::tell_standing(sealer.host, kept)?;
    sealer.seal(&Status { skipped: true, ..Status::default() }, std::iter::empty())
}

/// Returns the result's signature. The host reads any error, so each is fixed text.
fn work(sealer: &Sealer, keys: &Keys) -> Result<Vec<u8>, &'static str> {
    let Sealer { host, manifest, signer } = *sealer;
    fs::write("/proc/sys/kernel/modules_disabled", "1").or(Err("the kernel cannot be locked"))?;
    host.tell(&FromGuest::Released).or(Err(GONE))?;
    let job = unpack(manifest, &keys::identity(&keys.job).or(Err("the key is damaged"))?)?;
    container::furnish(&job).or(Err(NO_SCRIPT))?;
    // Only now is all of the job known to be what the data's owner approved.
    data::mount(manifest, &keys.data)?;
    let inputs = outputs::Inputs::now(manifest.scratch_mib.is_none());
    let inputs = inputs.or(Err("the inputs cannot be listed"))?;
    let mut status =
        run::script(host, &job, manifest, signer.certificate.run.task).or(Err(NO_SCRIPT))?;
    if manifest.keep {
        keep::output(host, manifest, signer, &inputs, &mut status)?;
        return sealer.send(&status, Vec::new());
    }
    if status.cut_short {
        sealer.send_streams(&status)?;
    }
    let list = if manifest.is_guarded() { outputs::list_guarded } else { outputs::list };
    let items = list(&inputs, &mut status);
    scratch::check()?;
    let items = items.or(Err(UNSEALABLE))?;
    sealer.send(&status, items)
}

/// Decrypts the script and every input, as the user who will run them.
fn unpack(manifest: &Manifest, key: &Identity) -> Result<Job, &'static str> {
    let payload = disks::find(disk::PAYLOAD).and_then(|path| Ok(fs::File::open(path)?));
    let payload = payload.or(Err("the disk with the inputs is missing"))?;
    let act_as = |id| (setfsgid(Gid::from_raw(id)), setfsuid(Uid::from_raw(id)));
    act_as(USER);
    let job: Result<Job, _> = envelope::open(payload, &manifest.payload, key, Path::new(SCRATCH));
    act_as(0);
    let job = job.map_err(|fault| match fault {
        Fault::Altered => "the script or the inputs were changed; copy the bundle again",
        Fault::Unwritable(_, error) if error.kind() == ErrorKind::StorageFull => {
            "the inputs do not fit; raise --mem, or seal the job with a larger --scratch"
        }
        Fault::Unwritable(..) => "the inputs could not be written",
    })?;
    let is_usual = job.is_all_of(Path::new(SCRATCH));
    is_usual.then_some(job).ok_or("the job holds more than a script and inputs; seal it again")
}
