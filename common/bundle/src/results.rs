//! The names of a bundle's results. A bundle may run several times, and keeps each run's.

use std::path::{Path, PathBuf};

use crate::tasks::Task;

const TASKS: &str = "tasks";
/// What a task of a `--keep` job kept, once its broker has taken it.
pub const KEPT: &str = "kept.img";

/// Where a task's results are, and what it kept.
pub fn folder(bundle: &Path, task: Task) -> PathBuf {
    task.map_or(bundle.into(), |index| bundle.join(TASKS).join(index.to_string()))
}

/// The reverse of [`folder`].
pub fn bundle_and_task(folder: &Path) -> (&Path, Task) {
    let of_task = || {
        let index = folder.file_name()?.to_str()?.parse().ok()?;
        let tasks = folder.parent().filter(|parent| parent.ends_with(TASKS))?;
        Some((teesched_common::files::folder_of(tasks), Some(index)))
    };
    of_task().unwrap_or((folder, None))
}

/// Where one result is. The order is that of the runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Slot {
    Earlier(u32),
    Main,
    /// A run that was seen to fail, and so did not take the place of the main result.
    Later(u32),
}

impl Slot {
    /// Those that have a result, oldest first.
    pub fn all(folder: &Path) -> Vec<Self> {
        let entries = folder.read_dir().into_iter().flatten().flatten();
        let mut slots: Vec<Self> = entries.filter_map(|entry| Self::of(&entry.path())).collect();
        slots.sort();
        slots
    }

    /// The slot whose result has this file's name.
    pub fn of(file: &Path) -> Option<Self> {
        let name = file.file_name()?.to_str()?;
        let number = name.trim_matches(|c: char| !c.is_ascii_digit()).parse().unwrap_or(0);
        let slots = [Self::Main, Self::Earlier(number), Self::Later(number)];
        slots.into_iter().find(|slot| slot.name("age") == name)
    }

    fn name(self, extension: &str) -> String {
        match self {
            Self::Earlier(number) => format!("result.earlier-{number}.{extension}"),
            Self::Main => format!("result.{extension}"),
            Self::Later(number) => format!("result.later-{number}.{extension}"),
        }
    }

    /// It is written after its signature, and taken away before it.
    pub fn result(self, folder: &Path) -> PathBuf {
        folder.join(self.name("age"))
    }

    pub fn signature(self, folder: &Path) -> PathBuf {
        folder.join(self.name("json"))
    }
}
