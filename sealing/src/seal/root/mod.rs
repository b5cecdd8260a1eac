//! The script's root: a squashfs under dm-verity, made without privileges. An image of any form is
//! first unpacked, so that one check and one way of packing serve them all.

mod elf;
mod environment;
mod oci;
mod sif;
mod start;
mod store;
mod tools;
mod view;

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use teesched_bundle::archive::Item;
use teesched_bundle::job::{SCRIPT, USER};
use teesched_bundle::manifest::{BLOCK_BYTES, Root};

use environment::{Environment, SHELL};
use store::Store;
use tools::{run, tool};
use view::View;

/// What Apptainer and skopeo write before the path of an image.
const TRANSPORTS: [&str; 3] = ["oci:", "oci-archive:", "docker-archive:"];

pub enum Source {
    Directory(PathBuf),
    /// An OCI layout or a file, with a tag.
    Image(PathBuf, Option<String>),
}

/// How an image wants its commands started.
pub struct Start {
    pub prefix: Vec<String>,
    pub environment: Vec<String>,
    /// The commands that were asked about, and that it does not have.
    pub lacking: Vec<String>,
}

impl Source {
    /// `root` may be `PATH:TAG`, and both may have colons.
    pub fn find(root: &Path) -> Result<Self> {
        let is_image = |path: &Path| path.is_file() || path.join("oci-layout").is_file();
        if is_image(root) {
            return Ok(Self::Image(root.canonicalize()?, None));
        } else if root.is_dir() {
            return Ok(Self::Directory(root.canonicalize()?));
        }
        let text = root.to_string_lossy();
        let mut splits = text.rmatch_indices(':').map(|(at, _)| (&text[..at], &text[at + 1..]));
        if let Some((path, tag)) = splits.find(|(path, _)| is_image(Path::new(path))) {
            Ok(Self::Image(Path::new(path).canonicalize()?, Some(tag.into())))
        } else if let Some(path) = TRANSPORTS.iter().find_map(|name| text.strip_prefix(name)) {
            Self::find(Path::new(path))
        } else if text.contains("://") || text.starts_with("docker-daemon:") {
            bail!(
                "--root {text} is not a file, and seal downloads nothing; make one with `apptainer build tools.sif {text}`, or with `docker save -o tools.tar NAME`"
            )
        } else {
            bail!(
                "--root {text} is not a directory, an OCI layout, an image's archive or a SIF; check the path, or make a file with `docker save -o tools.tar NAME`"
            )
        }
    }

    /// Writes `image`, unless the root cannot start the script, which is among the payload's
    /// `items`. The directory of `image` also serves as scratch space.
    pub fn build(
        &self,
        items: &[Item],
        env: &[String],
        commands: &[String],
        image: &Path,
    ) -> Result<(Root, Start)> {
        let image = std::path::absolute(image)?;
        let scratch = image.with_file_name("scratch");
        fs::create_dir(&scratch)?;
        let start = self.unpack(&scratch).and_then(|(tree, variables)| {
            let view = View { tree: &tree, items };
            let environment = Environment::new(&view, variables, env)?;
            let script = items.iter().find(|item| item.name == Path::new(SCRIPT));
            let script = fs::read(&script.context("there is no script")?.source)?;
            let shell = start::check(&view, &environment, &script)?;
            environment.check(&view)?;
            let mut prefix = environment.prefix(&scratch.join(SHELL))?;
            prefix.extend(shell);
            squash(&tree, &scratch, &image)?;
            let own = view.programs_among(commands);
            let lacking = commands.iter().filter(|name| !own.contains(name)).cloned().collect();
            Ok(Start { prefix, environment: environment.image, lacking })
        });
        // An image may have read-only directories.
        chmod("u+rwX", &scratch)?;
        fs::remove_dir_all(scratch)?;
        let start = start?;
        Ok((add_hash_tree(&image)?, start))
    }

    /// Returns the root's directory, and the variables of an OCI config.
    fn unpack(&self, scratch: &Path) -> Result<(PathBuf, Vec<String>)> {
        let (path, tag) = match self {
            Self::Directory(tree) => return Ok((tree.clone(), Vec::new())),
            Self::Image(path, tag) => (path, tag.as_deref()),
        };
        ensure!(
            !scratch.with_file_name("SCRATCH").exists(),
            "the disk of -o ignores letter case, so an image that is unpacked there could lose files; give -o on another disk, and copy the bundle"
        );
        let tree = scratch.join("tree");
        let unpack = || {
            if path.is_dir() {
                return oci::unpack(&Store::Directory(path.clone()), tag, scratch, &tree);
            }
            match (sif::find_squashfs(&File::open(path)?)?, tag) {
                (Some(_), Some(tag)) => bail!("a SIF has no tags; leave out :{tag}"),
                (Some(offset), None) => sif::unpack(path, offset, &tree).map(|()| Vec::new()),
                (None, _) => oci::unpack(&Store::archive(path, scratch)?, tag, scratch, &tree),
            }
        };
        let variables = unpack().with_context(|| format!("--root {}", path.display()))?;
        let is_directory = tree.symlink_metadata().is_ok_and(|about| about.is_dir());
        ensure!(is_directory, "the top of {} is not a directory", path.display());
        chmod("u+rX", &tree)?;
        Ok((tree, variables))
    }
}

/// Follows no link below `tree`.
fn chmod(mode: &str, tree: &Path) -> Result<String> {
    run(tool("chmod", "coreutils")?.args(["-R", mode]).arg(tree))
}

/// The script's user owns every file, and can read it. The root also gets any shell in `scratch`.
fn squash(tree: &Path, scratch: &Path, image: &Path) -> Result<()> {
    // Without -exit-on-error, a file that cannot be read is stored empty.
    let options = format!(
        "-noappend -exit-on-error -no-xattrs -quiet -no-progress -mem 64M -comp zstd \
        -Xcompression-level 3 -force-uid {USER} -force-gid {USER} -action chmod(u+rX)@true"
    );
    let mut words: Vec<OsString> = vec![tree.into(), image.into()];
    words.extend(options.split(' ').map(Into::into));
    if let Ok(entries) = fs::read_dir(scratch.join(SHELL)) {
        words.extend(["-p".into(), format!("{SHELL} d 555 0 0").into()]);
        for entry in entries {
            let path = format!("{SHELL}/{}", entry?.file_name().to_string_lossy());
            words.extend(["-p".into(), format!("{path} f 555 0 0 /bin/cat {path}").into()]);
        }
    }
    let mut command = tool("mksquashfs", "squashfs-tools")?;
    let packed = run(command.args(&words).current_dir(scratch)).or_else(|error| {
        // In a namespace of their own, users can read their own files of mode 0000.
        let mut again = tool("unshare", "util-linux")?;
        again.arg("--map-root-user").arg(command.get_program()).args(&words);
        run(again.current_dir(scratch)).or(Err(error))
    });
    packed.map(drop)
}

fn add_hash_tree(image: &Path) -> Result<Root> {
    let file = File::options().write(true).open(image)?;
    // One block alone would have no tree.
    let blocks = file.metadata()?.len().div_ceil(BLOCK_BYTES).max(2);
    file.set_len(blocks * BLOCK_BYTES)?;
    let mut command = tool("veritysetup", "cryptsetup-bin")?;
    command.arg("format").args([image, image]).args([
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
