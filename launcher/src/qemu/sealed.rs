//! A sealed guest. The launcher gives it its disks and its manifest, carries its TLS stream to the
//! broker, and stores its result. It can read none of the job.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use nix::poll::{PollFd, PollFlags, poll};
use serde_json::{Value, json};
use teesched_bundle::boot::{Kind, disk};
use teesched_bundle::manifest::file;
use teesched_bundle::port::{ByteBuf, FromGuest};
use teesched_bundle::tls;
use teesched_common::decision::sha256_hex;
use teesched_common::process::{exited, warn};
use teesched_common::site::Tee;
use teesched_common::tmpdir;
use teesched_protocol::{CHUNK_BYTES, receive, send};

use super::keeper::take_charge;
use super::machine::{Machine, Sealed};
use super::process::{Devices, Qemu};
use crate::backend::Outcome;
use crate::bundle::{BrokerUnavailable, Bundle};
use crate::job::Job;
use crate::signals::{Event, SignalWatcher};

/// Names a file that gets a copy of every byte that passes between the launcher and the guest.
const RELAY_LOG: &str = "TEESCHED_RELAY_LOG";
const ENDINGS: [i32; 4] = [libc::SIGTERM, libc::SIGINT, libc::SIGHUP, libc::SIGQUIT];

/// Makes `machine` the one that the bundle was sealed for.
pub fn adapt(machine: &mut Machine, job: &Job, bundle: &Bundle) {
    let (manifest, runtime) = (&bundle.manifest, &mut machine.runtime);
    if manifest.cpus > machine.vcpus.count {
        warn(format_args!(
            "warning: the job was sealed for {} CPUs, which now share {}",
            manifest.cpus, machine.vcpus.count
        ));
    }
    let (mut kernel, mut launch_data) = (bundle.path(file::KERNEL), bundle.digest.0.to_vec());
    let kind = match runtime.tee {
        Some(Tee::Tdx) => {
            launch_data.resize(48, 0);
            Kind::Tdx
        }
        Some(_) => {
            runtime.firmware =
                manifest.firmware.map(|_| bundle.path(file::FIRMWARE)).or(runtime.firmware.take());
            Kind::Snp
        }
        None => {
            // The node may have the same kernel unpacked, which emulation boots much faster.
            let own =
                std::fs::read(&kernel).map(|content| sha256_hex(&content)).unwrap_or_default();
            if runtime.image.manifest().is_ok_and(|image| image["sha256"][file::KERNEL] == own) {
                kernel = runtime.image.kernel(runtime.firmware.is_none());
            }
            Kind::Emulated(bundle.digest)
        }
    };
    machine.vcpus.count = manifest.cpus;
    machine.follow_affinity(&job.platform);
    // Polling is a kernel option, and those were fixed when the job was sealed.
    (machine.vcpus.idle_poll, machine.network) = (false, false);
    machine.sealed = Some(Sealed {
        kernel,
        initramfs: bundle.path(file::INITRAMFS),
        kernel_options: kind.kernel_options(manifest.cpus),
        launch_data: BASE64_STANDARD.encode(launch_data),
        disks: Vec::new(),
    });
}

/// QEMU opens the file through the launcher's descriptor, so it needs no name, or none in UTF-8.
fn drive(file: &File, read_only: bool) -> Value {
    let path = format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
    json!({"driver": "file", "filename": path, "read-only": read_only, "locking": "off"})
}

fn scratch_folder(job: &Job) -> &Path {
    job.variable("TMPDIR").map_or(Path::new(tmpdir::PARENT), Path::new)
}

/// A sparse file without a name, which goes however the job ends.
fn scratch_disk(job: &Job, mib: u32) -> Result<File> {
    let folder = scratch_folder(job);
    // dm-integrity's tags and journal take under 1% and 1 MiB.
    let bytes = (u64::from(mib) + u64::from(mib) / 100 + 2) << 20;
    let file = tempfile::tempfile_in(folder).and_then(|file| file.set_len(bytes).map(|()| file));
    file.with_context(|| format!("cannot make a scratch disk in {}; set TMPDIR", folder.display()))
}

pub fn run(
    job: &Job,
    bundle: &Bundle,
    mut machine: Machine,
    devices: &Devices,
    signals: &mut SignalWatcher,
) -> Result<Outcome> {
    let started = Instant::now();
    let mut result = bundle.start_result()?;
    // There is no point in booting without a broker.
    let mut broker = Broker { address: &bundle.manifest.broker.address, connection: None };
    broker.connection()?;
    broker.connection = None;

    let open = |name| {
        let path = bundle.path(name);
        File::open(&path).with_context(|| format!("cannot read {}; copy it again", path.display()))
    };
    let mut disks = vec![(disk::ROOT, open(file::ROOT)?), (disk::PAYLOAD, open(file::PAYLOAD)?)];
    if let Some(mib) = bundle.manifest.scratch_mib {
        disks.push((disk::SCRATCH, scratch_disk(job, mib)?));
    }
    let drives = disks.iter().map(|(name, file)| (*name, drive(file, *name != disk::SCRATCH)));
    machine.sealed.as_mut().context("the machine is not a sealed one")?.disks = drives.collect();
    let log =
        job.variable(RELAY_LOG).map(|path| File::options().append(true).create(true).open(path));
    let log =
        log.transpose().with_context(|| format!("cannot write {RELAY_LOG}; check its path"))?;

    let ((socket, port_end), (monitor, monitor_end)) = (UnixStream::pair()?, UnixStream::pair()?);
    let shared = Arc::new(socket.try_clone()?);
    let hang_up = move || drop(shared.shutdown(Shutdown::Both));
    let mut qemu = Qemu::start(&machine, None, [port_end, monitor_end], devices, hang_up.clone())?;
    let (mut port, mut settings) = (Port { socket, log }, machine.settings()?);
    // Until the guest speaks, then for as long as the job takes.
    let mut patience_s = Some(job.platform.qemu.boot_timeout_s(machine.mem_mib));
    let (mut stage, pause) = ("started", Arc::<OnceLock<String>>::default());
    let signature = loop {
        if !port.wait(signals, patience_s.take())? {
            return Err(qemu.explain("the guest did not boot in time (`qemu.boot_timeout_s`)"));
        }
        let Ok(message) = receive(&mut port) else {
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
                let (tee, pinned) = (machine.runtime.tee, &machine.vcpus.pinned);
                let (hang_up, pause) = (hang_up.clone(), Arc::clone(&pause));
                let paused = move |state| {
                    let _ = pause.set(state);
                    hang_up();
                };
                settings.extend(take_charge(monitor.try_clone()?, tee, pinned, paused)?);
                send(&mut port, &ByteBuf::from(bundle.text.clone()))?;
            }
            FromGuest::ToBroker(bytes) => broker.write(&bytes)?,
            FromGuest::Listen => send(&mut port, &broker.read()?)?,
            FromGuest::Released => (stage, broker.connection) = ("ended", None),
            FromGuest::Result(bytes) => bundle.add_to_result(&mut result, &bytes)?,
            FromGuest::Done(signature) => break signature,
            FromGuest::Failed(why) => bail!(why.replace(char::is_control, "?")),
            FromGuest::BrokerUnavailable(why) => bail!(broker.unavailable(why)),
        }
    };
    bundle.finish_result(result, &signature)?;
    let _ = port.socket.shutdown(Shutdown::Both);
    warn(format_args!(
        "platform {}: the result and the exit status are sealed in {}; run `teesched unseal`",
        job.platform.label(),
        bundle.folder.display()
    ));
    settings.retain(|key, _| !["file_sharing", "image", "image_dir"].contains(&key.as_str()));
    settings.insert("manifest".into(), json!(bundle.digest));
    let elapsed = started.elapsed();
    Ok(Outcome { status: exited(0), elapsed, settings, ..Outcome::default() })
}

struct Port {
    socket: UnixStream,
    log: Option<File>,
}

impl Port {
    /// Whether the guest spoke, or stopped, in time. The time of a suspended job does not count.
    fn wait(&self, signals: &mut SignalWatcher, patience_s: Option<u32>) -> Result<bool> {
        let mut waited_s = 0;
        while patience_s.is_none_or(|patience_s| waited_s < patience_s) {
            let mut ready =
                [self.socket.as_fd(), signals.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            poll(&mut ready, 1000_u16)?;
            match ready.map(|fd| fd.any() == Some(true)) {
                [_, true] => match signals.wait()? {
                    Event::Child => {}
                    Event::ForLeader(signal) | Event::ForAll(signal) => {
                        if ENDINGS.contains(&signal) {
                            bail!("signal {signal} ended the sealed job, so it has no result");
                        }
                        warn(format_args!("warning: signal {signal} cannot reach a sealed job"));
                    }
                },
                [true, _] => return Ok(true),
                _ => waited_s += 1,
            }
        }
        Ok(false)
    }

    fn note(&self, bytes: &[u8]) -> std::io::Result<usize> {
        self.log.as_ref().map_or(Ok(()), |mut log| log.write_all(bytes)).map(|()| bytes.len())
    }
}

impl Read for Port {
    fn read(&mut self, bytes: &mut [u8]) -> std::io::Result<usize> {
        self.socket.read(bytes).and_then(|count| self.note(&bytes[..count]))
    }
}

impl Write for Port {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.socket.write(bytes).and_then(|count| self.note(&bytes[..count]))
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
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

    fn write(&mut self, bytes: &[u8]) -> Result<(), BrokerUnavailable> {
        // The guest's last words to an impostor may find it gone, and the guest then says so.
        let _ = self.connection()?.write_all(bytes);
        Ok(())
    }

    fn read(&mut self) -> Result<ByteBuf, BrokerUnavailable> {
        let mut bytes = vec![0; CHUNK_BYTES];
        let count = self.connection()?.read(&mut bytes).map_err(|error| self.unavailable(error))?;
        Ok(bytes[..count].to_vec().into())
    }
}
