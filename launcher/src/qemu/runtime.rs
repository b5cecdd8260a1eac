//! The QEMU, firmware and image that a platform uses on this node.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow, ensure};
use teesched_common::firmware::{AMDSEV, Firmware};
use teesched_common::site::{FileSharing, Platform, QuoteSocket, Tee};

use super::image::Image;
use super::quotes;
use crate::programs::system_program;

pub const BINARY: &str = "qemu-system-x86_64";
/// Red Hat's relatives install it under this name alone.
const RED_HAT_BINARY: &str = "/usr/libexec/qemu-kvm";
/// Where Debian, then Fedora and its relatives, keep firmware for confidential guests.
const FIRMWARE_FOLDERS: [&str; 2] = ["/usr/share/ovmf", "/usr/share/edk2/ovmf"];

pub struct Runtime {
    /// `None` if emulated.
    pub tee: Option<Tee>,
    pub binary: PathBuf,
    pub firmware: Option<PathBuf>,
    pub image: Image,
    /// For TDX.
    pub quote_socket: Option<QuoteSocket>,
}

impl Runtime {
    pub fn find(platform: &Platform) -> Self {
        let (tee, settings) = (Some(platform.tee).filter(|_| !platform.emulated), &platform.qemu);
        let binary = settings.binary.clone().unwrap_or_else(usual_binary);
        let quote_socket = || settings.quote_socket.clone().or_else(quotes::usual);
        Self {
            tee,
            binary: system_program(&binary).unwrap_or(binary),
            firmware: settings.firmware.clone().or_else(|| tee.map(usual_firmware)),
            image: Image::find(settings.image.as_deref()),
            quote_socket: (tee == Some(Tee::Tdx)).then(quote_socket).flatten(),
        }
    }

    pub fn missing(&self) -> Vec<anyhow::Error> {
        let qemu = system_program(&self.binary)
            .and_then(|path| self.tee.map_or(Ok(()), |tee| check_version(tee, &version(&path)?)));
        let firmware = self.firmware.as_ref().filter(|path| !path.is_file()).map(|path| {
            let build = if self.tee.is_none_or(|tee| tee == Tee::Tdx) { "OVMF" } else { AMDSEV };
            anyhow!(
                "the firmware {} is missing; install {build}, or set `qemu.firmware`",
                path.display()
            )
        });
        [qemu.err(), firmware, self.image.manifest().err()].into_iter().flatten().collect()
    }

    /// What else is wrong, once nothing is missing. Finding out is too slow for every launch.
    pub fn shortcomings(&self, platform: &Platform) -> Vec<anyhow::Error> {
        let (device, group) = match platform.qemu.file_sharing {
            FileSharing::Virtiofs => ("vhost-user-fs-pci", None),
            FileSharing::NineP => ("virtio-9p-pci", Some("9p")),
        };
        let reports = self.tee.filter(|tee| matches!(tee, Tee::SevSnp | Tee::Tdx)).map(Tee::name);
        let lacking = group.into_iter().chain(reports).filter(|group| self.image.lacks(group));
        let mut checks = vec![self.check_device(device), self.check_firmware()];
        checks.extend(lacking.map(|group| {
            Err(anyhow!(
                "{} with another --kernel",
                self.image.remedy(&format!("has no {group} driver"))
            ))
        }));
        if self.tee == Some(Tee::Tdx) {
            checks.push(quotes::check(self.quote_socket.as_ref()));
        }
        checks.into_iter().filter_map(Result::err).collect()
    }

    fn check_device(&self, device: &str) -> Result<()> {
        // Listing all devices would load every module, and another QEMU's can crash it.
        let help = output(&self.binary, &["-device", &format!("{device},help")]);
        ensure!(
            help.is_some_and(|help| help.contains(device)),
            "{} has no {device} device; change `qemu.file_sharing`, or `qemu.binary`",
            self.binary.display()
        );
        Ok(())
    }

    fn check_firmware(&self) -> Result<()> {
        let Some((tee, path)) = self.tee.zip(self.firmware.as_ref()) else { return Ok(()) };
        let (firmware, path) = (Firmware::read(path)?, path.display());
        if tee == Tee::Tdx {
            ensure!(firmware.runs_tdx(), "the firmware {path} cannot run TDX; use a newer OVMF");
        } else {
            ensure!(
                firmware.checks_kernel(),
                "the firmware {path} does not check the kernel that it boots; use {AMDSEV}"
            );
        }
        Ok(())
    }
}

fn usual_binary() -> PathBuf {
    let found = [BINARY, RED_HAT_BINARY].iter().find_map(|name| system_program(name.as_ref()).ok());
    found.unwrap_or_else(|| BINARY.into())
}

/// Debian's only build for TDX has Secure Boot on, and refuses the image. Its ordinary one serves.
fn usual_firmware(tee: Tee) -> PathBuf {
    let names: &[&str] =
        if tee == Tee::Tdx { &["OVMF.inteltdx.fd", "OVMF.fd"] } else { &["OVMF.amdsev.fd"] };
    let mut paths = names.iter().flat_map(|name| FIRMWARE_FOLDERS.map(|f| Path::new(f).join(name)));
    let last_resort = || Path::new(FIRMWARE_FOLDERS[0]).join(names[names.len() - 1]);
    paths.find(|path| path.exists()).unwrap_or_else(last_resort)
}

/// The version of the QEMU that is used unless the site names another.
pub fn usual_version() -> Option<String> {
    version(&system_program(&usual_binary()).ok()?).ok()
}

fn output(binary: &Path, arguments: &[&str]) -> Option<String> {
    String::from_utf8(Command::new(binary).args(arguments).env_clear().output().ok()?.stdout).ok()
}

fn version(binary: &Path) -> Result<String> {
    let read = || {
        let text = output(binary, &["--version"])?;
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
