//! Reasons to doubt a prediction. Each says what would remove it.

use serde::Serialize;

use super::Cause;
use teesched_common::site::Tee;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, thiserror::Error)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Warning {
    #[error(
        "this TEE has no measurements, so those of {} stand in; `teesched calibrate` measures it",
        from.name()
    )]
    Borrowed { from: Tee },
    #[error(
        "extrapolating: no measured job showed this much {}; `teesched calibrate` measures more",
        cause.text()
    )]
    Extrapolating { cause: Cause },
    #[error("extrapolating: the job has {factor:.1} times the memory or threads of any measured")]
    Larger { factor: f64 },
    /// The job over the profiled run.
    #[error(
        "the profile was scaled to {} the memory, {} the CPUs and {} the time, which widens the \
         interval; a larger sample narrows it",
        times(*memory), times(*cpus), times(*time)
    )]
    Scaled { memory: f64, cpus: f64, time: f64 },
    #[error("the job's memory is unknown, and it may not fit the EPC; give --mem or a profile")]
    MemoryUnknown,
    #[error("the profile has only a lower bound on system calls; `--probe` counts them")]
    CallsBounded,
    #[error(
        "paging was sampled and not counted, which widens the interval; `--probe` counts it where \
         Valgrind is installed"
    )]
    Uncounted,
    #[error(
        "the profile widens the interval: the job may often sleep or be in the kernel, and the \
         cost of that varies between machines; `teesched calibrate` measures yours"
    )]
    Waits,
    #[error(
        "the profile widens the interval: the cost of {} varies between programs and machines; \
         `teesched calibrate` measures yours",
        cause.text()
    )]
    Varies { cause: Cause },
    #[error(
        "the profile ran on one thread and cannot show how the job does on more, which widens the \
         interval; profile it on two or more"
    )]
    OneThread,
    #[error(
        "the sample left some of its CPUs idle, and the job may not, which widens the interval; \
         a sample that spends less of its time in starting narrows it"
    )]
    IdleCpus,
    #[error(
        "the sample seems to be a server, so this is for a job that its clients keep busy; one that \
         idles as much loses less"
    )]
    Server,
    #[error("the profile is of a run that did not finish; profile a whole run")]
    PartialProfile,
    #[error("the probe ran on another kind of CPU; repeat it on one of this platform's nodes")]
    ForeignProbe,
    /// The link's extra time, over the native time.
    #[error(
        "this job loses badly without RDMA, which guests lack: its traffic between nodes adds about \
         {:.0}% to its time; use fewer nodes, or send fewer messages and bytes",
        100.0 * extra
    )]
    NeedsRdma { extra: f64 },
    #[error(
        "its traffic between nodes was not counted, and a tightly coupled job loses badly without \
         RDMA; --tee-record or `teesched profile --probe` counts it"
    )]
    TrafficUncounted,
    #[error("the link's cost is a rough figure until `teesched calibrate` has timed it here")]
    LinkRough,
}

impl Warning {
    pub fn is_about_link(&self) -> bool {
        matches!(self, Self::NeedsRdma { .. } | Self::TrafficUncounted | Self::LinkRough)
    }
}

fn times(ratio: f64) -> String {
    let decimals = (1.0 - ratio.log10().floor()).clamp(0.0, 9.0) as usize;
    format!("{ratio:.decimals$}x")
}
