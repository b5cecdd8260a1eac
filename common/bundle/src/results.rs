//! The names of a bundle's results. A bundle may run several times, and keeps each run's.

use std::path::{Path, PathBuf};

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
    pub fn all(bundle: &Path) -> Vec<Self> {
        let entries = bundle.read_dir().into_iter().flatten().flatten();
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
    pub fn result(self, bundle: &Path) -> PathBuf {
        bundle.join(self.name("age"))
    }

    pub fn signature(self, bundle: &Path) -> PathBuf {
        bundle.join(self.name("json"))
    }
}
