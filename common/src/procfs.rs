//! The text of files in /proc and /sys.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::fs::{self, File};
use std::io::Read;
use std::path::Path;
use std::str::FromStr;

/// The first field of `stat` after the program's name, which may hold any character.
pub const STATE: usize = 3;

/// A process may give itself a name that is not UTF-8.
pub fn read(path: impl AsRef<Path>) -> Option<String> {
    let mut bytes = Vec::with_capacity(4096);
    // `take` keeps `read_to_end` from asking for a size that /proc does not know.
    File::open(path).ok()?.take(u64::MAX).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

/// What follows the colon on the line that starts with `key`.
pub fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines()
        .find_map(|line| Some(line.strip_prefix(key)?.trim_start().strip_prefix(':')?.trim()))
}

/// A field of the `status` of a process or thread, or of `"self"`.
pub fn status(process: impl Display, key: &str) -> Option<String> {
    field(&read(format!("/proc/{process}/status"))?, key).map(String::from)
}

/// The processes, threads or descriptors in a directory of /proc.
pub fn numbered_entries(folder: &str) -> impl Iterator<Item = i32> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// A field of a process's `stat`, as proc_pid_stat(5) numbers them.
pub fn stat_field<T: FromStr>(stat: &str, number: usize) -> Option<T> {
    stat.rsplit_once(") ")?.1.split(' ').nth(number - STATE)?.parse().ok()
}

/// Whether the process or thread with this `stat` file runs, or waits for a CPU.
pub fn is_runnable(stat: impl AsRef<Path>) -> bool {
    read(stat).and_then(|text| stat_field(&text, STATE)) == Some('R')
}

/// Reads a list of CPUs or NUMA nodes, such as `0-3,8`.
pub fn parse_list(list: &str) -> BTreeSet<u32> {
    let range = |item: &str| {
        let (low, high) = item.split_once('-').unwrap_or((item, item));
        Some(low.parse::<u16>().ok()?..=high.parse().ok()?)
    };
    list.trim().split(',').filter_map(range).flatten().map(u32::from).collect()
}
