//! What `seal` and the guest both know about the script's root.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

/// The user and group that own the root and run the script: `nobody`.
pub const USER: u32 = 65_534;
/// Directories that the guest supplies. Each hides whatever the image has under that name.
pub const MOUNT_POINTS: [&str; 8] =
    ["dev", "input", "output", "proc", "sys", "teesched", "tmp", "var/tmp"];
/// The script's, unless the image or the user sets another. It is Apptainer's too.
pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// As in Linux.
const MAX_LINKS: usize = 40;

pub fn is_hidden(place: &Path) -> bool {
    MOUNT_POINTS.iter().any(|point| place.starts_with(point))
}

/// Where `path` leads if `tree` is the root, relative to `tree`. The place need not exist, and no
/// link leads out of `tree`. Links for which `ignore` holds are taken as plain names. A loop of
/// links gives `None`.
pub fn resolve(tree: &Path, path: &Path, ignore: fn(&Path) -> bool) -> Option<PathBuf> {
    let backwards = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
    let (mut place, mut ahead, mut links) = (PathBuf::new(), backwards(path), 0);
    while let Some(part) = ahead.pop() {
        if part == "/" {
            place.clear();
        } else if part == ".." {
            place.pop();
        } else if part != "." {
            place.push(part);
            if let Some(target) = fs::read_link(tree.join(&place)).ok().filter(|_| !ignore(&place))
            {
                links += 1;
                (links <= MAX_LINKS).then_some(())?;
                place.pop();
                ahead.extend(backwards(&target));
            }
        }
    }
    Some(place)
}
