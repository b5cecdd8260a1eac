//! Asking QEMU itself whether the guest is protected, before the job is sent to it.
//!
//! QEMU accepts an SEV object that is not attached to the machine, and starts an ordinary guest.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use teesched_common::site::Tee;

use super::machine::PROTECTION;

pub fn confirm_protection(socket: &UnixStream, tee: Tee) -> Result<()> {
    let mut monitor = Monitor(BufReader::new(socket));
    monitor.ask("qmp_capabilities", &json!({}))?;
    let object = format!("/objects/{PROTECTION}");
    let mut property =
        |path: &str, name: &str| monitor.ask("qom-get", &json!({"path": path, "property": name}));
    ensure!(
        property("/machine", "confidential-guest-support")? == object.as_str(),
        "QEMU started an unprotected guest, so the job was not sent to it; check `qemu.binary`"
    );
    let as_promised = if tee == Tee::Tdx {
        property(&object, "attributes")?.as_u64().is_some_and(|bits| bits & 1 == 0)
    } else {
        sev_is_as_promised(&monitor.ask("query-sev", &json!({}))?, tee)
    };
    ensure!(
        as_promised,
        "QEMU's guest is not {} with debugging off, so the job was not sent to it; \
         check `qemu.binary`",
        tee.name()
    );
    Ok(())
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

struct Monitor<'a>(BufReader<&'a UnixStream>);

impl Monitor<'_> {
    fn ask(&mut self, command: &str, arguments: &Value) -> Result<Value> {
        let request = json!({"execute": command, "arguments": arguments});
        self.0.get_mut().write_all(format!("{request}\n").as_bytes())?;
        // The greeting and events may come first.
        for line in (&mut self.0).lines() {
            let mut reply: Value = serde_json::from_str(&line.context("QEMU did not answer")?)?;
            if let Some(error) = reply.get("error") {
                bail!("cannot confirm that the guest is protected: {}", error["desc"]);
            }
            if let Some(value) = reply.get_mut("return") {
                return Ok(value.take());
            }
        }
        bail!("QEMU ended before it confirmed that the guest is protected")
    }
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
            .args(["-chardev", "socket,id=m,fd=0", "-mon", "chardev=m,mode=control"])
            .stdin(OwnedFd::from(theirs))
            .spawn()
            .unwrap();
        let verdict = confirm_protection(&ours, Tee::Sev);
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
