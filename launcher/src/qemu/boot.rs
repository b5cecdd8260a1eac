//! Taking an ordinary guest from QEMU's start to its first task.

use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use teesched_common::site::Tee;
use teesched_protocol::{Boot, FromInit, PROTOCOL, receive, send};

use super::monitor::Monitor;
use crate::link::Link;

pub type Settings = BTreeMap<String, Value>;

/// Has QEMU confirm the guest's protection, pins the vCPUs, and from then on reports a pause.
pub fn take_charge(
    monitor: UnixStream,
    tee: Option<Tee>,
    pinned: &[u32],
    paused: impl FnOnce(String) + Send + 'static,
) -> Result<Settings> {
    let mut monitor = Monitor::open(monitor)?;
    tee.map_or(Ok(()), |tee| monitor.confirm_protection(tee))?;
    monitor.pin(pinned)?;
    let vcpu_type = json!(monitor.vcpu_type()?);
    let settings =
        [("vcpu_type".into(), vcpu_type), ("qemu_version".into(), json!(monitor.version))];
    thread::spawn(move || monitor.await_stop().map(paused));
    Ok(settings.into())
}

/// Describes the machine to init, and gives a linked guest the keys of all.
pub fn set_up(
    port: &UnixStream,
    boot: Boot,
    link: Option<&Link>,
    too_old: teesched_common::Error,
) -> Result<()> {
    ensure!(matches!(receive(port)?, FromInit::Hello(PROTOCOL)), too_old);
    send(port, &Boot { now: SystemTime::now(), ..boot }).context("cannot set the guest up")?;
    loop {
        match (receive(port)?, link) {
            (FromInit::Key(own), Some(link)) => send(port, &link.exchange_keys(own))?,
            (FromInit::Ready, _) => return Ok(()),
            (FromInit::Failed(why), _) => bail!(why),
            _ => bail!("the guest started twice"),
        }
    }
}
