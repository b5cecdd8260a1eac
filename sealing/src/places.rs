//! The names of bundles and data sets, and the paths between them.

use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};
use teesched_bundle::data;
use teesched_common::files;

/// As it was typed: `..` takes away the name before it, be that a link or not.
pub fn as_typed(path: &Path) -> Result<PathBuf> {
    let mut plain = PathBuf::new();
    for part in std::path::absolute(path)?.components() {
        if part == Component::ParentDir {
            plain.pop();
        } else {
            plain.push(part);
        }
    }
    Ok(plain)
}

/// Where it is, or will be.
fn real(path: &Path) -> Result<PathBuf> {
    let path = std::path::absolute(path)?;
    let found =
        |above: &Path| Some(above.canonicalize().ok()?.join(path.strip_prefix(above).ok()?));
    as_typed(&path.ancestors().find_map(found).unwrap_or_default())
}

fn text(path: &Path) -> Result<String> {
    let text = path.to_str().map(String::from);
    text.with_context(|| format!("the name {} is not UTF-8; rename it", path.display()))
}

pub fn name(folder: &Path) -> Result<String> {
    let name = text(as_typed(folder)?.file_name().unwrap_or_default().as_ref())?;
    data::check_name(&name).map(|()| name)
}

/// From the directory `from`, which need not exist yet, to `to`. It is by the names that were typed,
/// unless a link makes that way end elsewhere.
pub fn way(from: &Path, to: &Path) -> Result<String> {
    let typed = files::way(&as_typed(from)?, &as_typed(to)?);
    let arrives = real(&as_typed(&real(from)?.join(&typed))?)? == real(to)?;
    text(&if arrives { typed } else { files::way(&real(from)?, &real(to)?) })
}
