//! QEMU's monitor: asking whether the guest is protected, finding its vCPUs, and hearing it stop.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, bail, ensure};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;
use serde_json::{Value, json};
use teesched_common::receipt::launch::VcpuType;
use teesched_common::site::Tee;

use super::machine::PROTECTION;

/// Its methods give an [`io::Error`] once QEMU has gone.
pub struct Monitor {
    stream: BufReader<UnixStream>,
    /// QEMU's version.
    pub version: String,
    /// Whether QEMU has said that it stopped the guest.
    heard_stop: bool,
}

impl Monitor {
    pub fn open(socket: UnixStream) -> Result<Self> {
        let stream = BufReader::new(socket);
        let mut monitor = Self { stream, version: String::new(), heard_stop: false };
        monitor.ask("qmp_capabilities", &json!({}))?;
        let parts = &monitor.ask("query-version", &json!({}))?["qemu"];
        monitor.version = format!("{}.{}.{}", parts["major"], parts["minor"], parts["micro"]);
        Ok(monitor)
    }

    /// QEMU accepts an SEV object that is not attached to the machine, and starts an ordinary guest.
    pub fn confirm_protection(&mut self, tee: Tee) -> Result<()> {
        let object = format!("/objects/{PROTECTION}");
        ensure!(
            self.property("/machine", "confidential-guest-support")? == object.as_str(),
            "QEMU started an unprotected guest, so the job was not sent to it; check `qemu.binary`"
        );
        let as_promised = if tee == Tee::Tdx {
            self.property(&object, "attributes")?.as_u64().is_some_and(|bits| bits & 1 == 0)
        } else {
            sev_is_as_promised(&self.ask("query-sev", &json!({}))?, tee)
        };
        ensure!(
            as_promised,
            "QEMU's guest is not {} with debugging off, so the job was not sent to it; \
             check `qemu.binary`",
            tee.name()
        );
        Ok(())
    }

    /// What `-cpu` has come to on this node.
    pub fn vcpu_type(&mut self) -> Result<VcpuType> {
        let vcpus = self.ask("query-cpus-fast", &json!({}))?;
        let path = vcpus[0]["qom-path"].as_str().context("QEMU lists no vCPU")?;
        let mut number = |name| anyhow::Ok(serde_json::from_value(self.property(path, name)?)?);
        Ok(VcpuType {
            family: number("family")?,
            model: number("model")?,
            stepping: number("stepping")?,
        })
    }

    /// Binds the thread of each vCPU to the CPU that is listed for it.
    pub fn pin(&mut self, cpus: &[u32]) -> Result<()> {
        let vcpus = self.ask("query-cpus-fast", &json!({}))?;
        for (index, cpu) in cpus.iter().enumerate() {
            let thread = vcpus[index]["thread-id"].as_i64().context("QEMU lists too few vCPUs")?;
            let mut only = CpuSet::new();
            only.set(*cpu as usize)
                .and_then(|()| sched_setaffinity(Pid::from_raw(thread as i32), &only))
                .with_context(|| {
                    format!("cannot pin to CPU {cpu}; set `qemu.pin_vcpus = false`")
                })?;
        }
        Ok(())
    }

    /// Waits until QEMU stops the guest and stays, as after an error of KVM's. Returns its state.
    pub fn await_stop(&mut self) -> Result<String> {
        loop {
            self.heard_stop = false;
            let status = self.ask("query-status", &json!({}))?;
            if status["running"] == false {
                return Ok(status["status"].as_str().unwrap_or_default().into());
            }
            while !self.heard_stop {
                self.read()?;
            }
        }
    }

    fn property(&mut self, path: &str, name: &str) -> Result<Value> {
        self.ask("qom-get", &json!({"path": path, "property": name}))
    }

    fn ask(&mut self, command: &str, arguments: &Value) -> Result<Value> {
        let request = json!({"execute": command, "arguments": arguments});
        self.stream.get_mut().write_all(format!("{request}\n").as_bytes())?;
        // The greeting and events may come first.
        loop {
            let mut reply = self.read()?;
            if let Some(error) = reply.get("error") {
                bail!("QEMU refused {command}: {}; check `qemu.binary`", error["desc"]);
            }
            if let Some(value) = reply.get_mut("return") {
                return Ok(value.take());
            }
        }
    }

    fn read(&mut self) -> io::Result<Value> {
        let line = (&mut self.stream).lines().next().ok_or(io::ErrorKind::UnexpectedEof)??;
        let message: Value = serde_json::from_str(&line)?;
        self.heard_stop |= message["event"] == "STOP";
        Ok(message)
    }
}

/// Reads a `SevInfo` (qapi/misc-i386.json).
fn sev_is_as_promised(info: &Value, tee: Tee) -> bool {
    let (key, mask, wanted) = match tee {
        Tee::SevSnp => ("snp-policy", 1 << 19, 0),
        Tee::SevEs => ("policy", 0b101, 0b101),
        _ => ("policy", 1, 1),
    };
    info["enabled"] == true && info[key].as_u64().is_some_and(|policy| policy & mask == wanted)
}

#[cfg(test)]
mod tests {
    use std::os::fd::OwnedFd;
    use std::process::Command;

    use super::*;

    #[test]
    fn a_real_qemu_with_an_unattached_object_is_refused() {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let mut qemu = Command::new(crate::qemu::runtime::BINARY)
            .args(["-nodefaults", "-display", "none", "-S", "-machine", "q35", "-accel", "tcg"])
            .args(["-object", "sev-guest,id=cg,cbitpos=51,reduced-phys-bits=1"])
            .args(["-chardev", "socket,id=m,fd=0", "-qmp", "chardev:m"])
            .stdin(OwnedFd::from(theirs))
            .spawn()
            .unwrap();
        let verdict = Monitor::open(ours).and_then(|mut qemu| qemu.confirm_protection(Tee::Sev));
        qemu.kill().unwrap();
        qemu.wait().unwrap();
        assert!(verdict.unwrap_err().to_string().contains("unprotected guest"));
    }

    #[test]
    fn a_debuggable_or_weaker_guest_is_refused() {
        let accepts = |tee, key: &str, policy: u32| {
            sev_is_as_promised(&json!({"enabled": true, key: policy}), tee)
        };
        assert!(accepts(Tee::Sev, "policy", 1) && !accepts(Tee::Sev, "policy", 0));
        assert!(accepts(Tee::SevEs, "policy", 5) && !accepts(Tee::SevEs, "policy", 1));
        assert!(accepts(Tee::SevSnp, "snp-policy", 0x3_0000));
        assert!(
            !accepts(Tee::SevSnp, "snp-policy", 0xb_0000) && !accepts(Tee::SevSnp, "policy", 5)
        );
        assert!(!sev_is_as_promised(&json!({"enabled": false, "policy": 1}), Tee::Sev));
    }
}
