//! What goes into an image: the kernel, an initramfs for each init, and any firmware.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use teesched_common::decision::sha256_hex;
use teesched_common::process::warn;
use teesched_image::firmware::{AMDSEV, Firmware};
use teesched_image::manifest::{Driver, Manifest, file};

use crate::cpio;
use crate::kernel::Kernel;

const BASE: &str = "virtio_pci virtio_console virtiofs dummy";
/// No driver for a network or for shared files is among them.
const SEALED_BASE: &str = "virtio_pci virtio_console virtio_blk dm_verity squashfs overlay dummy";
/// It does not load without AES-NI, so a host cannot force a cipher whose table look-ups it could
/// watch. SEV-SNP's driver encrypts each request with whichever AES is loaded by then.
const AES: &str = "aesni_intel";
const SCRATCH: &str = "aesni_intel loop brd dm_integrity dm_crypt crc32c_generic ext4";
const DATA: &str = "aesni_intel sha256_ssse3 loop dm_crypt crc32c_generic erofs";
/// The groups that only some sealed jobs need, and the option that asks for each.
const SEALED: [(Driver, &str, &str); 2] =
    [(Driver::Scratch, SCRATCH, "--scratch"), (Driver::Data, DATA, "--data")];
/// Taken where the kernel has them. An older sev-guest asks for its cipher by name, which is no
/// recorded dependency.
const SNP_CIPHERS: [&str; 3] = ["ctr", "ghash_generic", "gcm"];
/// Likewise. With it, `--tee-record` counts what the guests send each other.
const TRAFFIC: &str = "tcp_diag";
/// Each group that a guest can do without, its modules, and what is lost with it.
const OPTIONAL: [(Driver, &str, &str); 6] = [
    (Driver::Overlay, "overlay", "containers cannot use overlays"),
    (Driver::Network, "virtio_net", "it cannot serve `network = \"user\"`"),
    (Driver::Link, "virtio_net wireguard", "no job can have several nodes"),
    (Driver::SevSnp, "sev_guest", "SEV-SNP receipts will hold no report"),
    (Driver::Tdx, "tdx_guest", "TDX receipts will hold no quote"),
    (Driver::IdlePoll, "cpuidle_haltpoll", "idle vCPUs will not poll"),
];

type Groups = Vec<(Driver, Vec<&'static str>)>;
/// By name.
type Files = Vec<(&'static str, Vec<u8>)>;

pub fn assemble(linux: &Kernel, firmware: Option<&Path>) -> Result<(Manifest, Files)> {
    let (mut manifest, groups) = (Manifest::default(), ordinary_groups(linux)?);
    let mut files = vec![(file::KERNEL, linux.packed.clone())];
    files.extend(linux.unpacked()?.map(|elf| (file::UNPACKED, elf)));
    files.push((file::INITRAMFS, initramfs(linux, "teesched-init", &groups)?));
    manifest.drivers = groups.iter().map(|(driver, _)| *driver).collect();
    if let Some(groups) = sealed_groups(linux, groups) {
        files.push((file::SEALED_INITRAMFS, initramfs(linux, "teesched-sealed-init", &groups)?));
        let whole = SEALED.iter().filter(|(_, modules, _)| linux.lacks(modules).is_none());
        manifest.drivers.extend(whole.map(|(driver, ..)| *driver));
        // It lies beside this program, like the inits. `make demo` and pip build none.
        let own = std::env::current_exe()?.with_file_name("teesched-firmware.fd");
        if own.exists() {
            files.push((file::SEALED_FIRMWARE, Firmware::read(&own)?.bytes));
        }
    }
    if let Some(path) = firmware {
        let firmware = Firmware::read(path)?;
        manifest.firmware = firmware.serves();
        ensure!(
            !manifest.firmware.is_empty(),
            "the firmware {} serves no TEE; give {AMDSEV}, or an OVMF that can run TDX",
            path.display()
        );
        files.push((file::FIRMWARE, firmware.bytes));
    }
    manifest.kernel.clone_from(&linux.version);
    manifest.sha256 =
        files.iter().map(|(name, bytes)| ((*name).into(), sha256_hex(bytes))).collect();
    Ok((manifest, files))
}

fn lose(linux: &Kernel, driver: impl std::fmt::Display, loss: &str) {
    let version = &linux.version;
    warn(format_args!(
        "warning: Linux {version} has no {driver} driver, so {loss}; give another --kernel"
    ));
}

fn ordinary_groups(linux: &Kernel) -> Result<Groups> {
    if let Some(missing) = linux.lacks(BASE) {
        anyhow::bail!(
            "Linux {} lacks {missing}; use a general kernel, not a cloud one",
            linux.version
        );
    }
    let mut groups = vec![(Driver::Base, BASE.split(' ').collect())];
    for (driver, modules, loss) in OPTIONAL {
        // The kernel's command line turns polling on, so it must be built in.
        if linux.lacks(modules).is_none()
            && (driver != Driver::IdlePoll || linux.has_built_in(modules))
        {
            let ciphers =
                SNP_CIPHERS.into_iter().filter(|c| driver == Driver::SevSnp && linux.has(c));
            let traffic = (driver == Driver::Link && linux.has(TRAFFIC)).then_some(TRAFFIC);
            groups.push((driver, ciphers.chain(modules.split(' ')).chain(traffic).collect()));
        } else {
            lose(linux, driver, loss);
        }
    }
    Ok(groups)
}

/// The report drivers are those of an ordinary guest.
fn sealed_groups(linux: &Kernel, ordinary: Groups) -> Option<Groups> {
    if let Some(missing) = linux.lacks(SEALED_BASE).or_else(|| linux.lacks(AES)) {
        lose(linux, missing, "no job can be sealed with this image");
        return None;
    }
    let mut groups = vec![(Driver::Base, SEALED_BASE.split(' ').collect())];
    for (driver, modules, option) in SEALED {
        match linux.lacks(modules) {
            Some(missing) => lose(linux, missing, &format!("no job can be sealed with {option}")),
            None => groups.push((driver, modules.split(' ').collect())),
        }
    }
    groups.extend(ordinary.into_iter().filter_map(|(driver, modules)| match driver {
        Driver::SevSnp => Some((driver, [vec![AES], modules].concat())),
        Driver::Tdx => Some((driver, modules)),
        _ => None,
    }));
    Some(groups)
}

/// `init` is a static program beside this one.
fn initramfs(linux: &Kernel, init: &str, groups: &Groups) -> Result<Vec<u8>> {
    let init = std::env::current_exe()?.with_file_name(init);
    let program = fs::read(&init)
        .with_context(|| format!("cannot read {}; install teesched again", init.display()))?;
    // A guest without a console starts its init with no streams, which opens this in their place.
    let mut files = BTreeMap::from([("init".into(), program), ("dev/null".into(), Vec::new())]);
    let mut folders = vec!["dev".into(), "modules".into()];
    for (driver, names) in groups {
        folders.push(format!("modules/{driver}"));
        for (index, (name, content)) in linux.modules(names)?.into_iter().enumerate() {
            files.insert(format!("modules/{driver}/{index:02}-{name}.ko"), content);
        }
    }
    Ok(cpio::archive(&folders, &files))
}
