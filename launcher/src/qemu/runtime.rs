//! The QEMU, firmware and image that a platform uses on this node.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow, ensure};
use teesched_common::site::{Platform, Tee};

use super::image::Image;
use crate::programs::system_program;

pub const BINARY: &str = "qemu-system-x86_64";
/// Where Debian, then Fedora and its relatives, keep firmware for confidential guests.
const FIRMWARE_FOLDERS: [&str; 2] = ["/usr/share/ovmf", "/usr/share/edk2/ovmf"];

pub struct Runtime {
    /// `None` if emulated.
    pub tee: Option<Tee>,
    pub binary: PathBuf,
    pub firmware: Option<PathBuf>,
    pub image: Image,
}

impl Runtime {
    pub fn find(platform: &Platform) -> Self {
        let (tee, settings) = (Some(platform.tee).filter(|_| !platform.emulated), &platform.qemu);
        let binary = settings.binary.as_deref().unwrap_or(Path::new(BINARY));
        Self {
            tee,
            binary: system_program(binary).unwrap_or_else(|_| binary.into()),
            firmware: settings.firmware.clone().or_else(|| tee.map(usual_firmware)),
            image: Image::find(settings.image.as_deref()),
        }
    }

    pub fn missing(&self) -> Vec<anyhow::Error> {
        let qemu = system_program(&self.binary)
            .and_then(|path| self.tee.map_or(Ok(()), |tee| check_version(tee, &version(&path)?)));
        let firmware = self.firmware.as_ref().filter(|path| !path.is_file()).map(|path| {
            let remedy = "install OVMF built for this TEE, or set `qemu.firmware`";
            anyhow!("the firmware {} is missing; {remedy}", path.display())
        });
        [qemu.err(), firmware, self.image.manifest().err()].into_iter().flatten().collect()
    }
}

fn usual_firmware(tee: Tee) -> PathBuf {
    let name = if tee == Tee::Tdx { "OVMF.inteltdx.fd" } else { "OVMF.amdsev.fd" };
    let paths = FIRMWARE_FOLDERS.map(|folder| Path::new(folder).join(name));
    paths.iter().find(|path| path.exists()).unwrap_or(&paths[0]).clone()
}

/// The version of the QEMU that is used unless the site names another.
pub fn usual_version() -> Option<String> {
    version(&system_program(Path::new(BINARY)).ok()?).ok()
}

fn version(binary: &Path) -> Result<String> {
    let read = || {
        let output = Command::new(binary).arg("--version").env_clear().output().ok()?;
        let text = String::from_utf8(output.stdout).ok()?;
        Some(text.split_once("version ")?.1.split_whitespace().next()?.into())
    };
    read().with_context(|| format!("{} gives no version; check that it is QEMU", binary.display()))
}

fn check_version(tee: Tee, found: &str) -> Result<()> {
    // SEV is older than 6.2, but measuring the kernel with it is not.
    let needed = match tee {
        Tee::Tdx => [10, 1],
        Tee::SevSnp => [9, 1],
        _ => [6, 2],
    };
    let numbers: Vec<u32> = found.split('.').map_while(|part| part.parse().ok()).collect();
    ensure!(
        numbers.as_slice() >= needed.as_slice(),
        "{} needs QEMU {}.{} or later, and this is {found}; upgrade it, or set `qemu.binary`",
        tee.name(),
        needed[0],
        needed[1]
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_qemu_is_refused_with_the_version_needed() {
        let refusal = |tee, found| check_version(tee, found).err().map(|e| e.to_string());
        assert!(refusal(Tee::SevSnp, "7.2.22").unwrap().contains("needs QEMU 9.1"));
        assert!(refusal(Tee::Tdx, "10.0.2").unwrap().contains("needs QEMU 10.1"));
        assert_eq!(refusal(Tee::SevSnp, "10.0.2"), None);
        assert_eq!(refusal(Tee::SevEs, "6.2.0"), None);
    }
}
