//! The script's root: a squashfs under dm-verity, made without privileges. An image of any form is
//! first unpacked, so that one check and one way of packing serve them all.

mod elf;
mod environment;
mod oci;
mod sif;
mod start;
mod store;
mod view;

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use teesched_bundle::archive::Item;
use teesched_bundle::data::{self, Description, Kind};
use teesched_bundle::disk::{self, BLOCK_BYTES, Disk};
use teesched_bundle::job::SCRIPT;
use teesched_bundle::root::USER;

use super::reads;
use super::tools::{run, tool};
use environment::{Environment, SHELL};
use store::Store;
use view::View;

/// What Apptainer and skopeo write before the path of an image.
const TRANSPORTS: [&str; 3] = ["oci:", "oci-archive:", "docker-archive:"];

pub enum Source {
    Directory(PathBuf),
    /// An OCI layout or a file, with a tag.
    Image(PathBuf, Option<String>),
    /// The file, the disk and the variables of what `data seal --root` wrote.
    Shared(PathBuf, Disk, Vec<String>),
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
        } else if let Ok(Some((_, Description { disk, kind, .. }))) = reads::description(root) {
            let Kind::Root { variables } = kind else {
                bail!(
                    "--root {} is a data set, and no root; make it with `teesched data seal --root`",
                    root.display()
                );
            };
            return Ok(Self::Shared(root.canonicalize()?.join(data::file::DISK), disk, variables));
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

    /// Refuses a root that would hold one of these paths, since it is not encrypted.
    pub fn check_apart<'a>(&self, paths: impl Iterator<Item = &'a Path>) -> Result<()> {
        let Self::Directory(tree) = self else { return Ok(()) };
        for path in paths {
            ensure!(
                !path.canonicalize().is_ok_and(|path| path.starts_with(tree)),
                "{} is inside the root, which is not encrypted; move it out of {}",
                path.display(),
                tree.display()
            );
        }
        Ok(())
    }

    /// Refuses a root that cannot start the script, which is among the payload's `items`. Unless
    /// the root is shared, it writes `image`.
    pub fn build(
        &self,
        items: &[Item],
        env: &[String],
        commands: &[String],
        image: &Path,
    ) -> Result<(Disk, Start)> {
        self.pack(items, env, image, |view, environment| {
            let script = items.iter().find(|item| item.name == Path::new(SCRIPT));
            let script = fs::read(&script.context("there is no script")?.source)?;
            let shell = start::check(view, environment, &script)?;
            environment.check(view)?;
            let prefix = environment.prefix().into_iter().chain(shell).collect();
            let own = view.programs_among(commands);
            let lacking = commands.iter().filter(|name| !own.contains(name)).cloned().collect();
            Ok(Start { prefix, environment: environment.image.clone(), lacking })
        })
    }

    /// Writes `image`, for the jobs of any script. Also returns the root's variables.
    pub fn share(&self, image: &Path) -> Result<(Disk, Vec<String>)> {
        ensure!(
            !matches!(self, Self::Shared(..)),
            "--root is a data set already; give it to `seal`"
        );
        self.pack(&[], &[], image, |_, environment| Ok(environment.image.clone()))
    }

    /// The directory of `image` also serves as scratch space.
    fn pack<T>(
        &self,
        items: &[Item],
        env: &[String],
        image: &Path,
        look: impl FnOnce(&View, &Environment) -> Result<T>,
    ) -> Result<(Disk, T)> {
        let image = std::path::absolute(image)?;
        let scratch = image.with_file_name("scratch");
        fs::create_dir(&scratch)?;
        let packed = self.unpack(&scratch).and_then(|(tree, variables)| {
            let view = View { tree: &tree, items };
            let environment = Environment::new(&view, variables, env)?;
            let found = look(&view, &environment)?;
            if let Self::Shared(_, disk, _) = self {
                return Ok((*disk, found));
            }
            environment.add_shell(&scratch.join(SHELL))?;
            squash(&tree, &scratch, &image)?;
            Ok((add_hash_tree(&image)?, found))
        });
        // An image may have read-only directories.
        chmod("u+rwX", &scratch)?;
        fs::remove_dir_all(scratch)?;
        packed
    }

    /// Returns the root's directory, and the variables of an OCI config.
    fn unpack(&self, scratch: &Path) -> Result<(PathBuf, Vec<String>)> {
        let (path, tag) = match self {
            Self::Directory(tree) => return Ok((tree.clone(), Vec::new())),
            Self::Image(path, tag) => (path, tag.as_deref()),
            Self::Shared(path, ..) => (path, None),
        };
        ensure!(
            !scratch.with_file_name("SCRATCH").exists(),
            "the disk of -o ignores letter case, so an image that is unpacked there could lose files; give -o on another disk, and copy the bundle"
        );
        let tree = scratch.join("tree");
        let unpack = || {
            if let Self::Shared(_, disk, variables) = self {
                ensure!(disk.is_whole_in(&File::open(path)?), "it was changed; copy it again");
                return sif::unpack(path, 0, &tree).map(|()| variables.clone());
            }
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

fn add_hash_tree(image: &Path) -> Result<Disk> {
    let file = File::options().read(true).write(true).open(image)?;
    let blocks = file.metadata()?.len().div_ceil(BLOCK_BYTES).max(2);
    file.set_len(blocks * BLOCK_BYTES)?;
    let add = |at, bytes: &[u8]| {
        if at < blocks * BLOCK_BYTES { Ok(()) } else { file.write_all_at(bytes, at) }
    };
    let count = blocks.try_into().context("the root is over the limit of 16 TiB")?;
    disk::write(&file, count, None, add).context("cannot write the root; check the free space")
}
