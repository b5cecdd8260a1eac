//! A sealed guest. The launcher gives it its disks and its manifest, carries its TLS stream to the
//! broker, and stores its result. It can read none of the job.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde_json::json;
use teesched_bundle::manifest::file;
use teesched_bundle::tls;
use teesched_common::process::warn;
use teesched_common::site::Tee;
use teesched_common::tmpdir;
use teesched_image::Image;
use teesched_image::manifest::file::KERNEL;
use teesched_image::options::Kind;
use teesched_image::table::OwnFirmware;
use teesched_protocol::sealed::{ByteBuf, FromGuest, disk};
use teesched_protocol::{CHUNK_BYTES, receive, send};

use super::boot::take_charge;
use super::machine::{BootFiles, Device, Machine};
use super::process::{DeviceFiles, Qemu};
use super::runtime::Runtime;
use super::sealed_end::End;
use super::vcpus::Vcpus;
use crate::backend::Outcome;
use crate::bundle::{BrokerUnavailable, Bundle};
use crate::job::Job;
use crate::node::cpus::Cpus;
use crate::process::readable;
use crate::signals::SignalWatcher;

/// The bundle's firmware, and what it holds if it is our own. Any other serves only SEV-SNP.
pub fn firmware(runtime: &Runtime, bundle: &Bundle) -> (Option<PathBuf>, Option<OwnFirmware>) {
    let path = bundle.manifest.firmware.map(|_| bundle.path(file::FIRMWARE));
    let own = path.as_ref().and_then(|path| OwnFirmware::new(fs::read(path).ok()?));
    let serves = own.is_some() || runtime.tee == Some(Tee::SevSnp);
    (path.filter(|_| serves).or_else(|| runtime.firmware.clone()), own)
}

/// The machine that the bundle was sealed for. `disks` are its root, its payload and any scratch.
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
    let kind = match runtime.tee {
        Some(Tee::Tdx) => Kind::Tdx,
        Some(_) => Kind::Snp,
        None => Kind::Emulated(bundle.digest),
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
        launch_data: Some(bundle.digest),
    };
    let serials =
        [disk::ROOT, disk::PAYLOAD].into_iter().chain(manifest.scratch_mib.map(|_| disk::SCRATCH));
    let disk = |(serial, file)| Device::Disk { serial, file, read_only: serial != disk::SCRATCH };
    // Polling is a kernel option, and those were fixed when the job was sealed.
    let mut vcpus = Vcpus::plan(&job.platform, manifest.cpus, &Cpus::own());
    vcpus.idle_poll = false;
    vcpus.close_gaps();
    Machine::new(job, runtime, vcpus, boot, serials.zip(disks).map(disk).collect())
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

pub fn run(
    job: &Job,
    bundle: &Bundle,
    runtime: &Runtime,
    devices: &DeviceFiles,
    signals: &mut SignalWatcher,
) -> Result<Outcome> {
    let started = Instant::now();
    let mut end = End::new(bundle)?;
    // There is no point in booting without a broker.
    let mut broker = Broker { address: &bundle.manifest.broker.address, connection: None };
    broker.connection()?;
    broker.connection = None;

    let open = |name| {
        let path = bundle.path(name);
        File::open(&path).with_context(|| format!("cannot read {}; copy it again", path.display()))
    };
    let mut disks = vec![open(file::ROOT)?, open(file::PAYLOAD)?];
    disks.extend(bundle.manifest.scratch_mib.map(|mib| scratch_disk(job, mib)).transpose()?);
    let machine = machine(job, runtime, bundle, disks.iter().map(File::as_raw_fd));

    let ((port, port_end), (monitor, monitor_end)) = (UnixStream::pair()?, UnixStream::pair()?);
    let shared = Arc::new(port.try_clone()?);
    let hang_up = move || drop(shared.shutdown(Shutdown::Both));
    let mut qemu = Qemu::start(&machine, None, [port_end, monitor_end], devices, hang_up.clone())?;
    let mut settings = machine.settings()?;
    // Until the guest speaks, then for as long as the job takes.
    let mut patience_s = Some(job.platform.qemu.boot_timeout_s(machine.mem_mib));
    let (mut stage, pause) = ("started", Arc::<OnceLock<String>>::default());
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
            let lost = "has no console, and stops if its memory runs out or a disk fails";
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
                send(&port, &ByteBuf::from(bundle.text.clone()))?;
            }
            // The guest's last words to an impostor may find it gone, and the guest then says so.
            FromGuest::ToBroker(bytes) => drop(broker.connection()?.write_all(&bytes)),
            FromGuest::Listen => send(&port, &broker.read()?)?,
            FromGuest::WhichJob => {
                send(&port, &ByteBuf::from(job.report_data.map(Vec::from).unwrap_or_default()))?;
            }
            FromGuest::Granted(signed) => drop(bundle.release.set(signed.into_vec())),
            FromGuest::Released => {
                (stage, broker.connection) = ("ended", None);
                end.has_key(&port);
            }
            FromGuest::Result(bytes) => end.add(&bytes)?,
            FromGuest::Draft(signature) => end.keep_draft(signature.into_vec())?,
            FromGuest::Unsuccessful => end.has_failed = true,
            FromGuest::Done(signature) => break Some(signature.into_vec()),
            FromGuest::Failed(why) => bail!(why.replace(char::is_control, "?")),
            FromGuest::BrokerUnavailable(why) => bail!(broker.unavailable(why)),
        }
    };
    let (path, outcome) = end.finish(signature)?;
    let _ = port.shutdown(Shutdown::Both);
    warn(format_args!(
        "platform {}: the result and the exit status are sealed in {}; run `teesched unseal`",
        job.platform.label(),
        path.display()
    ));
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

struct Broker<'a> {
    address: &'a str,
    connection: Option<TcpStream>,
}

impl Broker<'_> {
    fn unavailable(&self, why: impl std::fmt::Display) -> BrokerUnavailable {
        let why = why.to_string().replace(char::is_control, "?");
        BrokerUnavailable { address: self.address.into(), why }
    }

    fn connection(&mut self) -> Result<&TcpStream, BrokerUnavailable> {
        let connection = self.connection.take().map_or_else(|| tls::dial(self.address), Ok);
        let connection = connection.map_err(|error| self.unavailable(error))?;
        Ok(self.connection.insert(connection))
    }

    fn read(&mut self) -> Result<ByteBuf, BrokerUnavailable> {
        let mut bytes = vec![0; CHUNK_BYTES];
        let count = self.connection()?.read(&mut bytes).map_err(|error| self.unavailable(error))?;
        Ok(bytes[..count].to_vec().into())
    }
}
