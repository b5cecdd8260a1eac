//! Why a platform cannot take a job, and what would help.

use std::fmt;

use super::duration;

#[derive(Debug, Clone, PartialEq)]
pub enum Reason {
    Level { missing: Vec<String> },
    OtherPlatform,
    Partition { own: String },
    Constraint { own: String },
    Prefer,
    Access,
    Forks { known: bool },
    NoModel,
    Ceiling { slowdown: f64, ceiling: f64, of_site: bool },
    Cpus { cpus: u32, limit: u32 },
    Memory { mib: u64, limit: u64 },
    Time { expected_min: f64, limit_min: f64 },
}

impl Reason {
    /// The name that the audit log and `teesched stats` use.
    pub fn code(&self) -> &'static str {
        match self {
            Self::Level { .. } => "level",
            Self::OtherPlatform => "other-platform",
            Self::Partition { .. } => "partition",
            Self::Constraint { .. } | Self::Prefer => "constraint",
            Self::Access => "access",
            Self::Forks { .. } => "forks",
            Self::NoModel => "no-model",
            Self::Ceiling { .. } => "slowdown",
            Self::Cpus { .. } => "cpus",
            Self::Memory { .. } => "memory",
            Self::Time { .. } => "time",
        }
    }

    /// What the user could change. Nothing for a level that is not met: that is never the way out.
    pub fn remedy(&self) -> Option<String> {
        Some(match self {
            Self::Level { .. } => return None,
            Self::OtherPlatform => "leave out --tee-platform".into(),
            Self::Partition { own } => format!("leave out --partition, or add {own} to it"),
            Self::Constraint { .. } => {
                "leave out --constraint, or join its features with & only".into()
            }
            Self::Prefer => "leave out --prefer".into(),
            Self::Access => {
                "name an allowed account with --account, or ask your administrator for access"
                    .into()
            }
            Self::Forks { known: true } => "run a single program that starts no others".into(),
            Self::Forks { known: false } => "give a --tee-profile that shows no forks".into(),
            Self::NoModel => {
                "ask your administrator to run `teesched calibrate` and `teesched train --promote`"
                    .into()
            }
            Self::Ceiling { slowdown, of_site: false, .. } => {
                format!("raise --tee-max-slowdown to {}", (slowdown * 100.0).ceil() / 100.0)
            }
            Self::Ceiling { of_site: true, .. } => {
                "split the job into smaller ones, or ask your administrator about the ceiling"
                    .into()
            }
            Self::Cpus { limit, .. } => format!("ask for at most {limit} CPUs"),
            Self::Memory { .. } => "ask for less memory".into(),
            Self::Time { .. } => {
                "shorten --time, or add --tee-keep-time if it already allows for the slowdown"
                    .into()
            }
        })
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Level { missing } => write!(f, "does not provide {}", missing.join(" or ")),
            Self::OtherPlatform => write!(f, "is not the platform that was asked for"),
            Self::Partition { own } => {
                write!(f, "is in partition {own}, which --partition leaves out")
            }
            Self::Constraint { own } => {
                write!(f, "needs nodes with feature {own}, which --constraint does not ensure")
            }
            Self::Prefer => write!(f, "needs a constraint that --prefer would replace"),
            Self::Access => write!(f, "is not open to this user or account"),
            Self::Forks { known: true } => write!(f, "cannot fork, and the profile shows forks"),
            Self::Forks { known: false } => write!(f, "cannot fork, and this job may"),
            Self::NoModel => write!(f, "has no model yet"),
            Self::Ceiling { slowdown, ceiling, of_site } => {
                let whose = if *of_site { "the site's" } else { "your" };
                write!(f, "predicted slowdown {slowdown:.2}x is over {whose} ceiling of {ceiling}x")
            }
            Self::Cpus { cpus, limit } => write!(f, "{cpus} CPUs are over its limit of {limit}"),
            Self::Memory { mib, limit } => {
                write!(f, "{mib} MiB with overhead is over its limit of {limit} MiB")
            }
            Self::Time { expected_min, limit_min } => {
                write!(
                    f,
                    "the expected time of {} is over its limit of {}",
                    duration(*expected_min),
                    duration(*limit_min)
                )
            }
        }
    }
}
