//! Why a platform cannot take a job, and what would help.

use std::fmt;

use teesched_common::refusal::Code;
use teesched_common::site::Property;

#[derive(Debug, Clone, PartialEq)]
pub enum Reason {
    Level { missing: Vec<Property> },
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
    pub fn code(&self) -> Code {
        match self {
            Self::Level { .. } => Code::Level,
            Self::OtherPlatform => Code::OtherPlatform,
            Self::Partition { .. } => Code::Partition,
            Self::Constraint { .. } | Self::Prefer => Code::Constraint,
            Self::Access => Code::Access,
            Self::Forks { .. } => Code::Forks,
            Self::NoModel => Code::NoModel,
            Self::Ceiling { .. } => Code::Slowdown,
            Self::Cpus { .. } => Code::Cpus,
            Self::Memory { .. } => Code::Memory,
            Self::Time { .. } => Code::Time,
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
            Self::Level { missing } => {
                let names: Vec<&str> = missing.iter().map(Property::name).collect();
                write!(f, "does not provide {}", names.join(" or "))
            }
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

/// Minutes as Slurm writes a limit: `[D-]HH:MM:SS`.
pub(super) fn duration(minutes: f64) -> String {
    let minutes = minutes.ceil() as u64;
    let clock = format!("{:02}:{:02}:00", minutes / 60 % 24, minutes % 60);
    match minutes / 1440 {
        0 => clock,
        days => format!("{days}-{clock}"),
    }
}
