//! Getting a kernel's files from apt without installing it.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow, bail, ensure};
use teesched_common::decision::sha256_hex;
use teesched_common::files::{self, folder_of};
use teesched_image::MAX_FILE_BYTES;

/// Debian 12 has Linux 6.12 under a name of its own.
const DEFAULTS: [&str; 2] = ["linux-image-6.12-amd64", "linux-image-amd64"];
/// From Linux 7 on, Debian's linux-image package is empty, and depends on these.
const PARTS: [&str; 3] = ["linux-base-", "linux-binary-", "linux-modules-"];

/// A program's output, or an error with its last words.
pub fn run(command: &mut Command) -> Result<Vec<u8>> {
    let name = command.get_program().to_string_lossy().into_owned();
    let hint = if name.starts_with("apt") || name.starts_with("dpkg") {
        ", or give --kernel DIR"
    } else {
        ""
    };
    let done = command.output().ok();
    let done = done.with_context(|| format!("{name} is not installed; install it{hint}"))?;
    let said = String::from_utf8_lossy(&done.stderr);
    ensure!(done.status.success(), "{name} failed: {}", said.lines().last().unwrap_or_default());
    Ok(done.stdout)
}

fn text(program: &str, options: &[String], words: &[impl AsRef<OsStr>]) -> Result<String> {
    let output = run(Command::new(program).env("LC_ALL", "C").args(options).args(words))?;
    Ok(String::from_utf8_lossy(&output).into())
}

/// A directory with the kernel's boot/ and lib/modules/.
pub fn unpacked(source: Option<&Path>, cache: &Path) -> Result<PathBuf> {
    if let Some(folder) = source.filter(|path| path.is_dir()) {
        return Ok(folder.into());
    }
    let scratch = fs::create_dir_all(cache).and_then(|()| tempfile::tempdir_in(cache));
    let scratch = scratch
        .with_context(|| format!("cannot write to {}; give another --cache", cache.display()))?;
    let (here, name) = (std::path::absolute(scratch.path())?, source.map(Path::to_string_lossy));
    let is_file =
        |path: &&Path| path.extension() == Some("deb".as_ref()) || path.iter().count() > 1;
    let (target, debs) = if let Some(deb) = source.filter(is_file) {
        let digest = sha256_hex(&files::read_bytes(deb, MAX_FILE_BYTES)?);
        (cache.join(format!("deb-{digest:.16}")), with_parts(&std::path::absolute(deb)?)?)
    } else {
        let options = if source.is_some() { Vec::new() } else { security_archive(&here)? };
        let names = resolve(name.as_deref(), &options)?;
        let target = cache.join(&names[0]);
        if !target.is_dir() {
            let mut apt = Command::new("apt-get");
            run(apt.args(options).args(["download", "--"]).args(names).current_dir(&here))
                .map_err(|error| anyhow!("{error}; run `apt-get update` and try again"))?;
        }
        (target, debs_in(&here, ""))
    };
    if !target.is_dir() {
        for deb in debs {
            run(Command::new("dpkg-deb").arg("--extract").arg(deb).arg(here.join("tree")))?;
        }
        fs::rename(here.join("tree"), &target)?;
    }
    Ok(target)
}

fn debs_in(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let named = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    named
        .map(|entry| entry.path())
        .filter(|path| path.extension() == Some("deb".as_ref()))
        .collect()
}

/// A field of a package's record.
fn field<'a>(record: &'a str, name: &str) -> &'a str {
    let value = record.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
    value.unwrap_or_default()
}

/// The packages that a record depends on whose names are one of `stems` and a version.
fn dependencies<'a>(record: &'a str, stems: &[&str]) -> Vec<&'a str> {
    let is_one = |word: &&str| {
        let mut versions = stems.iter().filter_map(|stem| word.strip_prefix(stem));
        versions.any(|version| version.starts_with(|c: char| c.is_ascii_digit()))
    };
    field(record, "Depends").split([' ', ',']).filter(is_one).collect()
}

/// The file, and the other parts of its kernel, which lie beside it.
fn with_parts(deb: &Path) -> Result<Vec<PathBuf>> {
    let record = text("dpkg-deb", &[], &[OsStr::new("--field"), deb.as_os_str()])?;
    let (version, mut debs, mut absent) = (field(&record, "Version"), vec![deb.into()], Vec::new());
    for part in dependencies(&record, &PARTS) {
        match debs_in(folder_of(deb), &format!("{part}_{version}_")).pop() {
            Some(found) => debs.push(found),
            None => absent.push(format!("{part}={version}")),
        }
    }
    // The base package alone also goes with a kernel that is not split.
    ensure!(
        absent.is_empty() || dependencies(&record, &["linux-binary-"]).is_empty(),
        "{} needs other packages; run `apt-get download {}` beside it",
        deb.display(),
        absent.join(" ")
    );
    Ok(debs)
}

/// apt's options for a private index of Debian 12's security archive, if one is needed. Only that
/// archive has 6.12, and a minimal installation does not list it.
fn security_archive(scratch: &Path) -> Result<Vec<String>> {
    let listed = text("apt-get", &[], &["indextargets", "--format", "$(CODENAME) $(REPO_URI)"])?;
    let mirror =
        listed.lines().find_map(|line| line.strip_prefix("bookworm ")?.strip_suffix("/debian/"));
    let is_known =
        text("apt-cache", &[], &["show", DEFAULTS[0]]).is_ok_and(|found| !found.is_empty());
    let Some(mirror) = mirror.filter(|_| !is_known) else { return Ok(Vec::new()) };
    let archive = format!("{mirror}/debian-security");
    fs::create_dir(scratch.join("lists"))?;
    fs::write(scratch.join("sources.list"), format!("deb {archive} bookworm-security main\n"))?;
    let here = scratch.display();
    let settings = [
        format!("Etc::SourceList={here}/sources.list"),
        "Etc::SourceParts=-".into(),
        format!("State::Lists={here}/lists"),
        format!("Cache={here}"),
    ];
    let options = settings.map(|setting| format!("--option=Dir::{setting}"));
    text("apt-get", &options, &["--error-on=any", "update"]).map_err(|error| {
        let remedy = "add bookworm-security to apt's sources, or give --kernel";
        anyhow!("Linux 6.12 is not at {archive} ({error}); {remedy}")
    })?;
    Ok(options.into())
}

/// `NAME=VERSION` of the packages that hold the kernel, behind any metapackage.
fn resolve(wanted: Option<&str>, options: &[String]) -> Result<Vec<String>> {
    for name in wanted.as_ref().map_or(&DEFAULTS[..], std::slice::from_ref) {
        let words = ["show", "--no-all-versions", "--", name];
        let record = text("apt-cache", options, &words).unwrap_or_default();
        if let Some(real) = dependencies(&record, &["linux-image-"]).first() {
            return resolve(Some(real), options);
        }
        let (package, version) = (field(&record, "Package"), field(&record, "Version"));
        if !version.is_empty() {
            let parts = [package].into_iter().chain(dependencies(&record, &PARTS));
            return Ok(parts.map(|part| format!("{part}={version}")).collect());
        }
    }
    bail!(
        "apt knows no package {:?}; run `apt-get update`, or give a .deb or a directory with --kernel",
        wanted.unwrap_or(DEFAULTS[1])
    )
}
