//! The node's own programs, where this one stands in for them.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use anyhow::Result;
use nix::mount::MsFlags;

use crate::system;

/// The node's tree with nothing mounted on it, so that a program finds what was installed beside it.
const TREE: &str = "/dev/teesched/node/root";

/// For init, before any is run.
pub fn uncover() -> Result<()> {
    static TURN: Mutex<()> = Mutex::new(());
    let (tree, _turn) = (Path::new(TREE), TURN.lock());
    if tree.exists() {
        return Ok(());
    }
    // A program that walks /dev must not find a second tree there.
    DirBuilder::new().mode(0o711).create(tree.parent().unwrap_or(tree))?;
    fs::create_dir(tree)?;
    system::attach("/", tree, MsFlags::MS_BIND)
}

pub fn path(program: &Path) -> PathBuf {
    Path::new(TREE).join(program.strip_prefix("/").unwrap_or(program))
}

pub fn holds(program: &Path) -> bool {
    program.starts_with(TREE)
}

/// The program that this process stands in for, under the name by which it was called.
pub fn own_command(program: &Path) -> Command {
    let mut command = Command::new(path(program));
    command.arg0(std::env::args_os().next().as_deref().unwrap_or(OsStr::new("")));
    command
}
