//! The codes by which the audit log and AdminComment say why a job, or a platform, was turned down.

use serde::Serialize;

/// In alphabetical order, which is the order in which a refusal lists them.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display, strum::EnumString,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Code {
    Access,
    BurstBuffer,
    Config,
    Constraint,
    Container,
    Cost,
    Cpus,
    Deadline,
    Down,
    EnclaveLacks,
    Forks,
    Gpu,
    Groups,
    Guest,
    Heterogeneous,
    LateDirective,
    Level,
    Memory,
    Model,
    MultiNode,
    Munge,
    NoModel,
    Nodes,
    Option,
    OtherPlatform,
    Partition,
    Port,
    Profile,
    Record,
    Reservation,
    Slowdown,
    Time,
    Unproven,
}

impl Code {
    /// What the code says about one platform. `None` if it is about the whole job.
    pub fn about_a_platform(self) -> Option<&'static str> {
        Some(match self {
            Self::Access => "is not open to this user or account",
            Self::Constraint => "does not fit --constraint or --prefer",
            Self::Cost => "eligible, but not the best choice",
            Self::Cpus => "too many CPUs",
            Self::Deadline => "would not finish by --deadline",
            Self::Down => "is down",
            Self::EnclaveLacks => "the job needs what an enclave lacks",
            Self::Unproven => "no profile shows that the job works in an enclave",
            Self::Nodes => "has no node that fits the request",
            Self::Reservation => "does not fit the reservation",
            Self::Forks => "cannot fork",
            Self::Guest => "takes no jobs from a guest",
            Self::Level => "does not meet the level",
            Self::Memory => "too much memory",
            Self::MultiNode => "cannot link that many nodes",
            Self::NoModel => "has no model",
            Self::OtherPlatform => "is not the platform that was asked for",
            Self::Partition => "is outside --partition",
            Self::Port => "does not serve that --tee-port",
            Self::Record => "cannot record a profile",
            Self::Slowdown => "predicted slowdown is over the ceiling",
            Self::Time => "the expected time is over its limit",
            _ => return None,
        })
    }
}
