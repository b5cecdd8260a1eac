//! Whether a job may go to an enclave, which lacks much that a guest has.

use std::fmt;

use nix::libc::{SIGKILL, SIGTERM};
use nix::sys::signal::Signal;
use serde::Serialize;
use teesched_common::profile::{Lack, Profile};
use teesched_common::site::{Launcher, Platform, Requirement, Site};

use super::{Reason, Request};

/// A message names this many of a profile's lacks.
const SHOWN: usize = 3;

/// What lets an enclave take a job, or keeps it from doing so.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(tag = "kind", content = "of", rename_all = "kebab-case")]
pub enum Evidence {
    /// The profile shows that the job works there.
    Works,
    /// Nothing is known, but the user named the platform.
    Named,
    /// Nothing is known, but no guest meets the level.
    NotNeeded,
    /// Nothing is known, and a guest meets the level.
    Missing,
    Lacks(Need),
}

/// What a job needs that an enclave lacks.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub enum Need {
    Used(Vec<Lack>),
    /// Gramine encrypts its pipes on SGX hardware, and an end then serves one process.
    SharedPipe,
    /// The number of `--signal`.
    Signal(i32),
}

impl Evidence {
    /// `None` unless the platform is an enclave that the job's level could send it to.
    pub(super) fn of(
        site: &Site,
        request: &Request,
        requirement: &Requirement,
        platform: &Platform,
    ) -> Option<Self> {
        let meets_level = |p: &Platform| requirement.missing_from(p).next().is_none();
        if requirement.is_none() || !platform.tee.is_enclave() || !meets_level(platform) {
            return None;
        }
        let lacks = request.profile.map(Profile::lacks).unwrap_or_default();
        let signal = request.signal.filter(|number| ![SIGTERM, SIGKILL].contains(number));
        let encrypts_pipes = platform.launcher() == Launcher::Gramine && !platform.emulated;
        Some(if !lacks.is_empty() {
            Self::Lacks(Need::Used(lacks.into()))
        } else if encrypts_pipes && request.profile.is_some_and(|profile| profile.shares_pipes) {
            Self::Lacks(Need::SharedPipe)
        } else if let Some(number) = signal {
            Self::Lacks(Need::Signal(number))
        } else if request.profile.is_some_and(Profile::works_in_an_enclave) {
            Self::Works
        } else if !site.platforms.values().any(|other| other.tee.is_vm() && meets_level(other)) {
            Self::NotNeeded
        } else if request.platform == Some(&platform.name) {
            Self::Named
        } else {
            Self::Missing
        })
    }

    pub(super) fn objection(&self) -> Option<Reason> {
        match self {
            Self::Works | Self::Named | Self::NotNeeded => None,
            Self::Missing => Some(Reason::Unproven),
            Self::Lacks(need) => Some(Reason::Lacks(need.clone())),
        }
    }
}

impl fmt::Display for Evidence {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let unproven = Reason::Unproven;
        match self {
            Self::Works => write!(f, "the profile shows that the job works in an enclave"),
            Self::Named => write!(f, "{unproven}, but --tee-platform names this one"),
            Self::NotNeeded => write!(f, "{unproven}, but no guest meets the level"),
            Self::Missing => write!(f, "{unproven}; {}", unproven.remedy().unwrap_or_default()),
            Self::Lacks(need) => write!(f, "{need}; {}", need.remedy()),
        }
    }
}

impl Need {
    pub(super) fn remedy(&self) -> &'static str {
        match self {
            Self::Used(_) => "change the job to do without that, and profile it again",
            Self::SharedPipe => "put a temporary file in its place, and profile the job again",
            Self::Signal(_) => "use TERM in --signal, or leave the option out",
        }
    }
}

impl fmt::Display for Need {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Used(lacks) => {
                let shown: Vec<_> = lacks.iter().take(SHOWN).map(ToString::to_string).collect();
                write!(f, "the job uses what an enclave lacks: {}", shown.join(", "))?;
                match lacks.len() - shown.len() {
                    0 => Ok(()),
                    more => write!(f, " and {more} more"),
                }
            }
            Self::SharedPipe => {
                write!(f, "the job's processes share an end of a pipe, which SGX does not allow")
            }
            Self::Signal(number) => {
                let name = Signal::try_from(*number)
                    .map_or_else(|_| format!("signal {number}"), |signal| signal.to_string());
                write!(f, "--signal asks for {name}, which does not reach an enclave")
            }
        }
    }
}
