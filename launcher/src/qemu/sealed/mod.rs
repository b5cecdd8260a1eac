//! A sealed guest. The launcher gives it its disks and its manifest, carries its TLS stream to the
//! broker, and stores its result. It can read none of the job.

mod broker;
mod end;
mod nbd;

use std::fs::{self, File};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde_json::json;
use teesched_bundle::bytes::Bytes;
use teesched_bundle::disk::Disk;
use teesched_bundle::manifest::file;
use teesched_bundle::tasks;
use teesched_common::process::{raise_file_limit, warn};
use teesched_common::site::Tee;
use teesched_common::tmpdir;
use teesched_image::Image;
use teesched_image::manifest::file::KERNEL;
use teesched_image::options::Kind;
use teesched_image::table::OwnFirmware;
use teesched_protocol::sealed::{ByteBuf, FromGuest, disk};
use teesched_protocol::{receive, send};

use super::boot::take_charge;
use super::machine::{BootFiles, Device, Machine};
use super::process::{DeviceFiles, Qemu};
use super::runtime::Runtime;
use super::vcpus::Vcpus;
use crate::backend::Outcome;
use crate::bundle::Bundle;
use crate::job::Job;
use crate::node::cpus::Cpus;
use crate::process::readable;
use crate::signals::SignalWatcher;
use broker::Broker;
use end::End;

/// The bundle's firmware, and what it holds if it is our own. Any other serves only SEV-SNP.
pub fn firmware(runtime: &Runtime, bundle: &Bundle) -> (Option<PathBuf>, Option<OwnFirmware>) {
    let path = bundle.manifest.firmware.map(|_| bundle.path(file::FIRMWARE));
    let own = path.as_ref().and_then(|path| OwnFirmware::new(fs::read(path).ok()?));
    let serves = own.is_some() || runtime.tee == Some(Tee::SevSnp);
    (path.filter(|_| serves).or_else(|| runtime.firmware.clone()), own)
}

/// The machine that the bundle was sealed for. `disks` are as [`open_disks`] gives them.
pub fn machine(
    job: &Job,
    runtime: &Runtime,
    bundle: &Bundle,
    disks: impl Iterator<Item = RawFd>,
) -> Machine {
    let (manifest, (firmware, own_firmware)) = (&bundle.manifest, firmware(runtime, bundle));
    if manifest.cpus > job.cpus.max(1) {
        warn(format_args!(
            "warning: the job was sealed for {} CPUs, which now share {}",
            manifest.cpus, job.cpus
        ));
    }
    let launch_data = tasks::launch_data(&bundle.digest, bundle.task);
    let kind = match runtime.tee {
        Some(Tee::Tdx) => Kind::Tdx,
        Some(_) => Kind::Snp,
        None => Kind::Emulated(launch_data),
    };
    // The node may have the same kernel unpacked.
    let kernel = bundle.path(file::KERNEL);
    let has_it = |image: &&Image| fs::read(&kernel).is_ok_and(|own| image.lists(KERNEL, &own));
    let image = runtime.image.as_ref().ok().filter(|_| firmware.is_none()).filter(has_it);
    let boot = BootFiles {
        firmware,
        own_firmware,
        kernel: image.map_or_else(|| kernel.clone(), Image::emulated_kernel),
        initramfs: bundle.path(file::INITRAMFS),
        kernel_options: kind.kernel_options(manifest),
        launch_data: Some(launch_data),
    };
    let fixed = [disk::ROOT, disk::PAYLOAD].into_iter();
    let fixed =
        fixed.chain(manifest.scratch_mib.map(|_| disk::SCRATCH)).map(|name| (name.into(), 1));
    let sets =
        manifest.data.iter().enumerate().map(|(at, set)| (disk::data(at), set.tasks().len()));
    let device = |((serial, files), file): ((String, usize), RawFd)| match files {
        1 => Device::Disk { read_only: serial != disk::SCRATCH, serial, file },
        _ => Device::Served { serial, socket: file },
    };
    // Polling is a kernel option, and those were fixed when the job was sealed.
    let mut vcpus = Vcpus::plan(&job.platform, manifest.cpus, &Cpus::own());
    vcpus.idle_poll = false;
    vcpus.close_gaps();
    Machine::new(job, runtime, vcpus, boot, fixed.chain(sets).zip(disks).map(device).collect())
}

fn scratch_folder(job: &Job) -> &Path {
    job.variable("TMPDIR").map_or(Path::new(tmpdir::PARENT), Path::new)
}

/// A sparse file without a name, which goes however the job ends.
fn scratch_disk(job: &Job, mib: u32) -> Result<File> {
    let folder = scratch_folder(job);
    // A guest of format 1 keeps its tags and their journal here too: under 1% and 1 MiB.
    let bytes = (u64::from(mib) + u64::from(mib) / 100 + 2) << 20;
    let file = tempfile::tempfile_in(folder).and_then(|file| file.set_len(bytes).map(|()| file));
    file.with_context(|| format!("cannot make a scratch disk in {}; set TMPDIR", folder.display()))
}

/// The root, the payload, any scratch, and each data set.
fn open_disks(job: &Job, bundle: &Bundle) -> Result<Vec<OwnedFd>> {
    let path = bundle.path(file::PAYLOAD);
    let payload = File::open(&path).with_context(|| format!("cannot read {}", path.display()))?;
    let mut disks: Vec<OwnedFd> = vec![bundle.root()?.into(), payload.into()];
    if let Some(mib) = bundle.manifest.scratch_mib {
        disks.push(scratch_disk(job, mib)?.into());
    }
    raise_file_limit();
    for input in &bundle.manifest.data {
        disks.push(match <[File; 1]>::try_from(bundle.disks(input)?) {
            Ok([file]) => file.into(),
            Err(files) => nbd::serve(files)?.into(),
        });
    }
    Ok(disks)
}

pub fn run(
    job: &Job,
    bundle: &Bundle,
    runtime: &Runtime,
    devices: &DeviceFiles,
    signals: &mut SignalWatcher,
) -> Result<Outcome> {
    let started = Instant::now();
    let mut end = End::new(bundle)?;
    let disks = open_disks(job, bundle)?;
    let mut broker = Broker::reach(&bundle.manifest.broker.address)?;
    let machine = machine(job, runtime, bundle, disks.iter().map(AsRawFd::as_raw_fd));

    let ((port, port_end), (monitor, monitor_end)) = (UnixStream::pair()?, UnixStream::pair()?);
    let shared = Arc::new(port.try_clone()?);
    let hang_up = move || drop(shared.shutdown(Shutdown::Both));
    let mut qemu = Qemu::start(&machine, None, [port_end, monitor_end], devices, hang_up.clone())?;
    let mut settings = machine.settings()?;
    // Until the guest speaks, then for as long as the job takes.
    let mut patience_s = Some(job.platform.qemu.boot_timeout_s(machine.mem_mib));
    let (mut stage, pause) = ("started", Arc::<OnceLock<String>>::default());
    let answer = |bytes: Vec<u8>| send(&port, &ByteBuf::from(bytes));
    let signature = loop {
        if !wait(&port, signals, &mut end, patience_s.take())? {
            if end.is_overdue() {
                break None;
            }
            return Err(qemu.explain("the guest did not boot in time (`qemu.boot_timeout_s`)"));
        }
        let Ok(message) = receive(&port) else {
            // QEMU pauses a guest for no error but a full disk, and it writes no other.
            if pause.get().is_some_and(|state| state == "io-error") {
                bail!(
                    "{} has no room for the job's --scratch disk; set TMPDIR to a directory that has",
                    scratch_folder(job).display()
                );
            }
            let lost = "has no console, and stops if its memory runs out, a disk fails or a data set was changed";
            let fault = format!("the sealed guest stopped before the job {stage} (it {lost})");
            return Err(qemu.explain(&fault));
        };
        match message {
            FromGuest::Hello => {
                let (tee, pinned) = (machine.tee, &machine.vcpus.pinned);
                let (hang_up, pause) = (hang_up.clone(), Arc::clone(&pause));
                let paused = move |state| {
                    let _ = pause.set(state);
                    hang_up();
                };
                settings.extend(take_charge(monitor.try_clone()?, tee, pinned, paused)?);
                answer(bundle.text.clone())?;
            }
            FromGuest::ToBroker(bytes) => broker.write(&bytes),
            FromGuest::Listen => answer(broker.read())?,
            FromGuest::Redial => {
                answer(vec![1; redial(&mut broker, &port, signals, &mut end)?.into()])?;
            }
            FromGuest::WhichTask => {
                answer(bundle.task.map(|index| index.to_string()).unwrap_or_default().into())?;
            }
            FromGuest::WhichJob => answer(job.report_data.map(Vec::from).unwrap_or_default())?,
            FromGuest::Granted(signed) => drop(bundle.release.set(signed.into_vec())),
            FromGuest::Released => {
                stage = "ended";
                broker.has_given_key();
                end.has_key(&port);
            }
            FromGuest::Result(bytes) => end.add(&bytes)?,
            FromGuest::Draft(signature) => end.keep_draft(signature.into_vec())?,
            FromGuest::Keep { at, bytes } => end.add_to_kept(at, &bytes)?,
            FromGuest::EndNotices => end.end_notices(&port),
            FromGuest::Store { blocks, hash } => {
                end.offer(&Disk { blocks, hash: Bytes(hash) })?;
                answer(Vec::new())?;
            }
            FromGuest::Kept { blocks, hash } => end.settle(&Disk { blocks, hash: Bytes(hash) })?,
            FromGuest::Unsuccessful => end.has_failed = true,
            FromGuest::Done(signature) => break Some(signature.into_vec()),
            FromGuest::Failed(why) => bail!(why.replace(char::is_control, "?")),
            FromGuest::BrokerUnavailable(why) => bail!(broker.unavailable(&why)),
        }
    };
    let (said, outcome) = end.finish(signature)?;
    let _ = port.shutdown(Shutdown::Both);
    warn(format_args!("platform {}: {said}", job.platform.label()));
    settings.insert("manifest".into(), json!(bundle.digest));
    settings.insert("exit_code".into(), json!("sealed"));
    Ok(Outcome { elapsed: started.elapsed(), settings, ..outcome })
}

/// Whether the guest spoke, or stopped, in time. The time of a suspended job does not count.
fn wait(
    port: &UnixStream,
    signals: &mut SignalWatcher,
    end: &mut End,
    patience_s: Option<u32>,
) -> Result<bool> {
    let mut waited_s = 0;
    while patience_s.is_none_or(|patience_s| waited_s < patience_s) && !end.is_overdue() {
        let next_second = Instant::now() + Duration::from_secs(1);
        match readable([port.as_fd(), signals.as_fd()].map(Some), Some(next_second))? {
            [_, true] => end.hear(signals.wait()?, port)?,
            [true, _] => return Ok(true),
            _ => waited_s += 1,
        }
    }
    Ok(false)
}

/// Waits until the guest may call its broker again, and says whether it may.
fn redial(
    broker: &mut Broker,
    port: &UnixStream,
    signals: &mut SignalWatcher,
    end: &mut End,
) -> Result<bool> {
    let Some(time) = broker.redial_at() else { return Ok(false) };
    while readable([Some(signals.as_fd())], Some(time))? == [true] {
        end.hear(signals.wait()?, port)?;
    }
    Ok(!end.is_stopped())
}
