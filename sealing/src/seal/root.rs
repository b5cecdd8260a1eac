//! The script's root: a squashfs under dm-verity, made without privileges.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use nix::errno::Errno;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
use nix::sys::signal::{SigSet, Signal};
use serde_json::Value;
use teesched_bundle::job::USER;
use teesched_bundle::manifest::{BLOCK_BYTES, Root};
use teesched_common::files;
use teesched_common::process::which;

use super::sif;

/// What Apptainer does before a command: read the image's environment, and then the user's
/// variables, which are the words up to `--`.
const SIF_PREFIX: [&str; 4] = [
    "/bin/sh",
    "-c",
    r#"for f in /.singularity.d/env/*.sh; do case $f in */99-base.sh) ;; *) [ ! -f "$f" ] || . "$f";; esac; done; while [ "$1" != -- ]; do export "$1"; shift; done; shift; exec "$@""#,
    "sh",
];

pub enum Source {
    Directory(PathBuf),
    /// With a tag.
    Oci(PathBuf, Option<String>),
    Sif(PathBuf),
}

/// How an image wants its commands started.
#[derive(Default)]
pub struct Start {
    pub prefix: Vec<String>,
    pub environment: Vec<OsString>,
}

impl Source {
    /// `root` may be `LAYOUT:TAG`.
    pub fn find(root: &Path) -> Result<Self> {
        let is_layout = |path: &Path| path.join("oci-layout").is_file();
        let text = root.to_str().unwrap_or_default();
        let tagged =
            text.match_indices(':').map(|(at, _)| (Path::new(&text[..at]), &text[at + 1..]));
        if is_layout(root) {
            Ok(Self::Oci(root.canonicalize()?, None))
        } else if root.is_dir() {
            Ok(Self::Directory(root.canonicalize()?))
        } else if root.is_file() {
            Ok(Self::Sif(root.into()))
        } else if let Some((layout, tag)) = tagged.into_iter().find(|(path, _)| is_layout(path)) {
            Ok(Self::Oci(layout.canonicalize()?, Some(tag.into())))
        } else {
            bail!(
                "--root {} is not a directory, an OCI layout or a SIF; check the path",
                root.display()
            )
        }
    }

    /// Writes `image`. Its directory also serves as scratch space.
    pub fn build(&self, interpreter: &str, env: &[String], image: &Path) -> Result<(Root, Start)> {
        let mut start = Start::default();
        match self {
            Self::Directory(tree) => squash(tree, interpreter, image)?,
            Self::Sif(path) => {
                sif::extract(path, image).with_context(|| format!("--root {}", path.display()))?;
                let words = SIF_PREFIX.into_iter().chain(env.iter().map(String::as_str));
                start.prefix = words.chain(["--"]).map(Into::into).collect();
            }
            Self::Oci(layout, tag) => {
                let scratch = image.with_file_name("oci");
                let unpacked = unpack(layout, tag.as_deref(), &scratch).and_then(|environment| {
                    start.environment = environment;
                    squash(&scratch.join("bundle/rootfs"), interpreter, image)
                });
                // An image may have read-only directories.
                run(tool("chmod", "coreutils")?.args(["-R", "u+rwX"]).arg(&scratch))?;
                fs::remove_dir_all(scratch)?;
                unpacked?;
            }
        }
        Ok((add_hash_tree(image)?, start))
    }
}

/// Returns the image's environment.
fn unpack(layout: &Path, tag: Option<&str>, scratch: &Path) -> Result<Vec<OsString>> {
    let json = |path: PathBuf| -> Result<Value> {
        serde_json::from_slice(&files::read_bytes(&path, 4 << 20)?)
            .with_context(|| format!("{} is damaged; copy the image again", path.display()))
    };
    let name = "org.opencontainers.image.ref.name";
    // umoci needs a tag, and a path without a colon. So it gets a layout of its own with one image.
    let own = scratch.join("layout");
    fs::create_dir_all(&own)?;
    let mut index = json(layout.join("index.json"))?;
    let all = index["manifests"].as_array().cloned().unwrap_or_default();
    let wanted = |image: &&Value| tag.is_none_or(|tag| image["annotations"][name] == tag);
    let [chosen] = all.iter().filter(wanted).collect::<Vec<_>>()[..] else {
        let tags: Vec<_> =
            all.iter().filter_map(|image| image["annotations"][name].as_str()).collect();
        bail!("name one image of {0}, as --root {0}:TAG; its tags are {tags:?}", layout.display());
    };
    ensure!(chosen.is_object(), "the index of {} is damaged; copy it again", layout.display());
    index["manifests"] = vec![chosen.clone()].into();
    index["manifests"][0]["annotations"] = serde_json::json!({name: "root"});
    fs::write(own.join("index.json"), index.to_string())?;
    for part in ["blobs", "oci-layout"] {
        std::os::unix::fs::symlink(layout.join(part), own.join(part))?;
    }
    let words = ["unpack", "--rootless", "--image", "layout:root", "bundle"];
    run(tool("umoci", "umoci")?.args(words).current_dir(scratch))?;
    let config = json(scratch.join("bundle/config.json"))?;
    let entries =
        config["process"]["env"].as_array().into_iter().flatten().filter_map(Value::as_str);
    // umoci adds these two. The root is read-only, and there is no terminal.
    let is_the_images = |entry: &&str| !entry.starts_with("HOME=") && !entry.starts_with("TERM=");
    Ok(entries.filter(is_the_images).map(Into::into).collect())
}

fn squash(tree: &Path, interpreter: &str, image: &Path) -> Result<()> {
    let inside = OpenHow::new().flags(OFlag::O_PATH).resolve(ResolveFlag::RESOLVE_IN_ROOT);
    ensure!(
        openat2(File::open(tree)?, interpreter, inside).err() != Some(Errno::ENOENT),
        "the root has no {interpreter}, which runs the script; add it, or change the script's #! line"
    );
    let user = USER.to_string();
    let mut command = tool("mksquashfs", "squashfs-tools")?;
    command.args([tree, &std::path::absolute(image)?]).args([
        "-force-uid",
        &user,
        "-force-gid",
        &user,
    ]);
    // Without -exit-on-error, a file that cannot be read is stored empty.
    let options = "-noappend -exit-on-error -no-xattrs -quiet -no-progress -mem 64M -comp zstd \
        -Xcompression-level 3";
    run(command.args(options.split(' '))).map(drop)
}

fn add_hash_tree(image: &Path) -> Result<Root> {
    let file = File::options().write(true).open(image)?;
    // One block alone would have no tree.
    let blocks = file.metadata()?.len().div_ceil(BLOCK_BYTES).max(2);
    file.set_len(blocks * BLOCK_BYTES)?;
    let image = std::path::absolute(image)?;
    let mut command = tool("veritysetup", "cryptsetup-bin")?;
    command.arg("format").args([&image, &image]).args([
        "--no-superblock",
        "--salt=-",
        "--hash=sha256",
    ]);
    command.args(["data", "hash"].map(|kind| format!("--{kind}-block-size={BLOCK_BYTES}")));
    command
        .arg(format!("--data-blocks={blocks}"))
        .arg(format!("--hash-offset={}", blocks * BLOCK_BYTES));
    let said = run(&mut command)?;
    let hash = || said.split_once("Root hash:")?.1.split_whitespace().next()?.parse().ok();
    let blocks = blocks.try_into().context("the root is over the limit of 16 TiB")?;
    Ok(Root { blocks, hash: hash().context("veritysetup gave no root hash; upgrade it")? })
}

fn tool(name: &str, package: &str) -> Result<Command> {
    let mut path = std::env::var_os("PATH").unwrap_or_default();
    path.push(":/usr/bin:/bin:/usr/sbin:/sbin");
    let found = which(Path::new(name), Some(&path), &std::env::current_dir()?);
    let mut command =
        Command::new(found.with_context(|| format!("{name} is missing; install {package}"))?);
    command.env("LC_ALL", "C").stdin(Stdio::null());
    // SAFETY: the closure only makes system calls.
    unsafe {
        command.pre_exec(|| {
            nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
            SigSet::empty().thread_set_mask().map_err(|_| ErrorKind::Other.into())
        });
    }
    Ok(command)
}

fn run(command: &mut Command) -> Result<String> {
    let name = command.get_program().to_string_lossy().into_owned();
    let output = command.output().with_context(|| format!("cannot run {name}"))?;
    let said = String::from_utf8_lossy(&output.stderr);
    let said = said.split_whitespace().collect::<Vec<_>>().join(" ");
    ensure!(output.status.success(), "{name} failed: {said}; check --root, and the free space");
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
