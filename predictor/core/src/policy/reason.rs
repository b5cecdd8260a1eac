//! Why a platform cannot take a job, and what would help.

use std::ops::RangeInclusive;

use teesched_common::refusal::Code;
use teesched_common::site::Property;

use super::Need;

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Reason {
    #[error("does not provide {}", missing.iter().map(AsRef::as_ref).collect::<Vec<_>>().join(" or "))]
    Level { missing: Vec<Property> },
    #[error("is not the platform that was asked for")]
    OtherPlatform,
    #[error("is in partition {own}, which --partition leaves out")]
    Partition { own: String },
    #[error("needs nodes with feature {own}, which --constraint does not ensure")]
    Constraint { own: String },
    #[error("needs a constraint that --prefer would replace")]
    Prefer,
    #[error("is not open to this user or account")]
    Access,
    #[error("{}", if *sealed { "runs a sealed job on only one node" } else { "cannot protect the traffic between nodes" })]
    OneNode { sealed: bool },
    #[error("ends a job that loses one of its nodes, which --no-kill forbids")]
    NoKill,
    #[error("{nodes} nodes are over {whose} of {limit}")]
    MaxNodes { nodes: u32, limit: u32, whose: &'static str },
    #[error("its partition takes only jobs with at least {least} nodes")]
    MinNodes { least: u32 },
    #[error("has only {has} of the {nodes} nodes that the job needs")]
    FewNodes { nodes: u32, has: u32 },
    #[error("only {up} of the {nodes} nodes that the job needs {} up", if *up == 1 { "is" } else { "are" })]
    FewUp { nodes: u32, up: u32 },
    #[error(
        "needs {cpus} CPUs on every node under MaxMemPerCPU, since any may get most of the tasks"
    )]
    Uneven { cpus: u32 },
    #[error("{cpus} CPUs in all are over {whose} of {limit}")]
    AllCpus { cpus: u32, limit: u32, whose: &'static str },
    #[error("{mib} MiB in all, with overhead, is over {whose} of {limit} MiB")]
    AllMemory { mib: u64, limit: u64, whose: &'static str },
    #[error("takes no jobs from a guest")]
    Guest,
    #[error("is not a VM, so it cannot record a profile")]
    Record,
    #[error("does not serve port {port}")]
    Port { port: u16, allowed: Option<RangeInclusive<u16>> },
    #[error("cannot fork, and {}", if *known { "the profile shows forks" } else { "this job may" })]
    Forks { known: bool },
    #[error("has no model yet")]
    NoModel,
    #[error(
        "predicted slowdown {slowdown:.2}x is over {} ceiling of {ceiling}x",
        if *of_site { "the site's" } else { "your" }
    )]
    Ceiling { slowdown: f64, ceiling: f64, of_site: bool },
    #[error("{cpus} CPUs are over its limit of {limit}")]
    Cpus { cpus: u32, limit: u32 },
    #[error("{mib} MiB with overhead is over its limit of {limit} MiB")]
    Memory { mib: u64, limit: u64 },
    #[error("needs an enclave of {} GiB, over its runtime's limit of {} GiB", mib >> 10, limit >> 10)]
    Enclave { mib: u64, limit: u64 },
    #[error("the expected time of {} is over {whose} of {}", duration(*expected_min), duration(*limit_min))]
    Time { expected_min: f64, limit_min: f64, whose: &'static str },
    #[error("the job needs {}, and --deadline leaves {}", duration(*expected_min), duration(*left_min))]
    Deadline { expected_min: f64, left_min: f64 },
    #[error("its partition {partition} is {state}")]
    State { partition: String, state: String },
    #[error("its partition {partition} is not open to this {whom}")]
    Closed { partition: String, whom: &'static str },
    #[error("runs jobs only in a reservation")]
    NeedsReservation,
    #[error("has no node in the reservation")]
    Reservation,
    #[error("has no node that --nodelist and --exclude allow")]
    NamedNodes,
    #[error("has no node with the features of --constraint")]
    Features,
    #[error("has no node with room for {cpus} CPUs, {mib} MiB and the job's key slots or EPC")]
    NodeSize { cpus: u32, mib: u64 },
    #[error("every node that could run the job is down or drained")]
    Down,
    #[error("no profile shows that the job works in an enclave")]
    Unproven,
    #[error("{0}")]
    Lacks(Need),
}

impl Reason {
    pub fn code(&self) -> Code {
        match self {
            Self::Level { .. } => Code::Level,
            Self::OtherPlatform => Code::OtherPlatform,
            Self::Partition { .. } => Code::Partition,
            Self::Constraint { .. } | Self::Prefer => Code::Constraint,
            Self::Access | Self::Closed { .. } => Code::Access,
            Self::Deadline { .. } => Code::Deadline,
            Self::State { .. } | Self::Down | Self::FewUp { .. } => Code::Down,
            Self::Unproven => Code::Unproven,
            Self::Lacks(_) => Code::EnclaveLacks,
            Self::NeedsReservation | Self::Reservation => Code::Reservation,
            Self::NamedNodes
            | Self::Features
            | Self::NodeSize { .. }
            | Self::MinNodes { .. }
            | Self::FewNodes { .. } => Code::Nodes,
            Self::OneNode { .. } | Self::NoKill | Self::MaxNodes { .. } => Code::MultiNode,
            Self::Guest => Code::Guest,
            Self::Record => Code::Record,
            Self::Port { .. } => Code::Port,
            Self::Forks { .. } => Code::Forks,
            Self::NoModel => Code::NoModel,
            Self::Ceiling { .. } => Code::Slowdown,
            Self::Cpus { .. } | Self::AllCpus { .. } | Self::Uneven { .. } => Code::Cpus,
            Self::Memory { .. } | Self::Enclave { .. } | Self::AllMemory { .. } => Code::Memory,
            Self::Time { .. } => Code::Time,
        }
    }

    /// Whether Slurm would take the job all the same, and start it once this has passed.
    pub(super) fn will_pass(&self) -> bool {
        match self {
            Self::State { state, .. } => state == "DOWN",
            other => matches!(other, Self::Down | Self::FewUp { .. }),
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
            Self::Record => "leave out --tee-record".into(),
            Self::Prefer => "leave out --prefer".into(),
            Self::Deadline { .. } => "give a later --deadline, or a shorter --time".into(),
            Self::State { .. } | Self::Down | Self::FewUp { .. } => {
                "submit it again when `sinfo` shows it up".into()
            }
            Self::Unproven => "give a --tee-profile from `teesched profile --probe`, \
                               or name the platform with --tee-platform"
                .into(),
            Self::Lacks(need) => need.remedy().into(),
            Self::Closed { whom: "user", .. } => "ask your administrator for access".into(),
            Self::Closed { whom: "host", .. } => {
                "submit it from one of the partition's AllocNodes".into()
            }
            Self::Closed { whom: "QOS", .. } => "name an allowed QOS with --qos".into(),
            Self::NeedsReservation => "give a --reservation".into(),
            Self::Reservation => "leave out --reservation".into(),
            Self::NamedNodes => "leave out --nodelist and --exclude".into(),
            Self::Features => "leave out --constraint".into(),
            Self::NodeSize { .. } => "ask for fewer CPUs or tasks, or less memory".into(),
            Self::Access | Self::Closed { .. } => {
                "name an allowed account with --account, or ask your administrator for access"
                    .into()
            }
            Self::OneNode { .. } => "make the job fit one node, and use --nodes=1".into(),
            Self::NoKill => "leave out --no-kill".into(),
            Self::MaxNodes { limit, .. } | Self::FewNodes { has: limit, .. } => {
                format!("make the job fit --nodes={limit}")
            }
            Self::MinNodes { least } => format!("give --nodes={least} or more"),
            Self::Uneven { .. } => "give --nodes and --ntasks-per-node, without --ntasks".into(),
            Self::Guest => "submit it from outside the guest".into(),
            Self::Port { allowed: Some(range), .. } => {
                format!("give a --tee-port from {} to {}", range.start(), range.end())
            }
            Self::Port { allowed: None, .. } => {
                "leave out --tee-port, or ask your administrator to set `qemu.ports`".into()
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
            Self::Cpus { limit, .. } | Self::AllCpus { limit, .. } => {
                format!("ask for at most {limit} CPUs")
            }
            Self::Memory { .. } | Self::Enclave { .. } | Self::AllMemory { .. } => {
                "ask for less memory".into()
            }
            Self::Time { .. } => {
                "shorten --time, or add --tee-keep-time if it already allows for the slowdown"
                    .into()
            }
        })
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

/// A wait, with no more precision than it has.
pub(super) fn roughly(seconds: f64) -> String {
    match seconds {
        ..90.0 => format!("{seconds:.0} s"),
        90.0..5400.0 => format!("{:.0} min", seconds / 60.0),
        5400.0..172_800.0 => format!("{:.0} h", seconds / 3600.0),
        _ => format!("{:.0} days", seconds / 86_400.0),
    }
}
