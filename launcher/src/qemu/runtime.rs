//! The QEMU, firmware and image that a platform uses on this node.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow, ensure};
use teesched_common::site::{Network, Platform, QuoteSocket, Tee};
use teesched_image::Image;
use teesched_image::firmware::{self, AMDSEV, Firmware};
use teesched_image::manifest::Driver;

use super::quotes;
use crate::programs::system_program;

pub const BINARY: &str = "qemu-system-x86_64";
/// Red Hat's relatives install it under this name alone.
const RED_HAT_BINARY: &str = "/usr/libexec/qemu-kvm";

pub struct Runtime {
    /// `None` if emulated.
    pub tee: Option<Tee>,
    pub binary: PathBuf,
    pub firmware: Option<PathBuf>,
    /// A sealed guest can do without it.
    pub image: teesched_common::Result<Image>,
    /// For TDX.
    pub quote_socket: Option<QuoteSocket>,
}

impl Runtime {
    pub fn find(platform: &Platform) -> Self {
        let (tee, settings) = (Some(platform.tee).filter(|_| !platform.emulated), &platform.qemu);
        let binary = settings.binary.clone().unwrap_or_else(usual_binary);
        let quote_socket = || settings.quote_socket.clone().or_else(quotes::usual);
        let image = Image::open(&teesched_image::folder(settings.image.as_deref()));
        let images = |tee| image.as_ref().ok()?.firmware(tee);
        let firmware = tee.map(|tee| images(tee).unwrap_or_else(|| firmware::usual(tee)));
        Self {
            tee,
            binary: system_program(&binary).unwrap_or(binary),
            firmware: settings.firmware.clone().or(firmware),
            image,
            quote_socket: (tee == Some(Tee::Tdx)).then(quote_socket).flatten(),
        }
    }

    /// Of QEMU, and of the firmware that a guest is to boot.
    pub fn missing(&self, firmware: Option<&Path>) -> Vec<anyhow::Error> {
        let qemu = system_program(&self.binary)
            .and_then(|path| self.tee.map_or(Ok(()), |tee| check_version(tee, &version(&path)?)));
        let firmware = firmware.filter(|path| !path.is_file()).map(|path| {
            let build = if self.tee.is_none_or(|tee| tee == Tee::Tdx) { "OVMF" } else { AMDSEV };
            anyhow!(
                "the firmware {} is missing; install {build}, or set `qemu.firmware`",
                path.display()
            )
        });
        [qemu.err(), firmware].into_iter().flatten().collect()
    }

    /// What else is wrong, once nothing is missing. Finding out is too slow for every launch.
    pub fn shortcomings(&self, image: &Image, platform: &Platform) -> Vec<anyhow::Error> {
        let mut checks =
            vec![self.check_device(), self.check_firmware(), image.check().map_err(Into::into)];
        let network = (platform.network == Network::User).then_some(Driver::Network);
        let needed =
            network.into_iter().chain([Driver::Link]).chain(self.tee.and_then(Driver::for_reports));
        checks.extend(needed.filter(|driver| !image.has(*driver)).map(|driver| {
            Err(anyhow!(
                "{} with another --kernel",
                image.fault(&format!("has no {driver} driver"))
            ))
        }));
        if self.tee == Some(Tee::Tdx) {
            checks.push(quotes::check(self.quote_socket.as_ref()));
        }
        checks.into_iter().filter_map(Result::err).collect()
    }

    fn check_device(&self) -> Result<()> {
        let device = "vhost-user-fs-pci";
        // Listing all devices would load every module, and another QEMU's can crash it.
        let help = output(&self.binary, &["-device", &format!("{device},help")]);
        ensure!(
            help.is_some_and(|help| help.contains(device)),
            "{} has no {device} device; set `qemu.binary` to a QEMU that has",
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
