//! The directory that `teesched image build` writes.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use teesched_common::files;
use teesched_common::receipt::launch::{INITRAMFS, KERNEL};

const FORMAT: u64 = 1;
const INSTALLED: &str = "/var/lib/teesched/guest";
const MANIFEST: &str = "image.json";

pub struct Image {
    pub folder: PathBuf,
}

impl Image {
    /// The site's image, else `guest` beside the launcher, else the installed one.
    pub fn find(configured: Option<&Path>) -> Self {
        let beside = std::env::current_exe().map(|launcher| launcher.with_file_name("guest"));
        let beside = beside.ok().filter(|folder| folder.join(MANIFEST).exists());
        Self { folder: configured.map(Into::into).or(beside).unwrap_or_else(|| INSTALLED.into()) }
    }

    /// An emulated guest boots the unpacked kernel, since unpacking it under emulation is slow.
    pub fn kernel(&self, emulated: bool) -> PathBuf {
        let unpacked = Some(self.folder.join("vmlinux")).filter(|path| emulated && path.exists());
        unpacked.unwrap_or_else(|| self.folder.join(KERNEL))
    }

    pub fn initramfs(&self) -> PathBuf {
        self.folder.join(INITRAMFS)
    }

    /// The kernel's version and each file's digest.
    pub fn manifest(&self) -> Result<Value> {
        let read = || {
            let text = files::read_text(&self.folder.join(MANIFEST), 64 << 10).ok()?;
            serde_json::from_str::<Value>(&text).ok()
        };
        let manifest = read().with_context(|| self.remedy("is missing or unreadable"))?;
        ensure!(manifest["format"] == FORMAT, self.remedy("is from another version of teesched"));
        Ok(manifest)
    }

    /// Whether it is known to lack this group of drivers. An older image does not list them.
    pub fn lacks(&self, group: &str) -> bool {
        let manifest = self.manifest().unwrap_or_default();
        manifest["drivers"].as_array().is_some_and(|all| !all.contains(&group.into()))
    }

    pub fn remedy(&self, fault: &str) -> String {
        let folder = self.folder.display();
        format!("the guest image in {folder} {fault}; run `teesched image build -o {folder}`")
    }
}
