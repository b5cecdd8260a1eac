//! Where the guests' Slurm is found. All of its files are in the guest's memory.

/// It belongs to the job's owner.
pub const FOLDER: &str = "/dev/teesched/steps";
pub const CONF: &str = "/dev/teesched/steps/slurm.conf";
/// Holds the id of the process below which all steps run, once there is one.
pub const PID: &str = "/dev/teesched/steps.pid";

/// Only root can take this port, so it is no job's own.
pub const PORT: u16 = 681;
/// The descriptor on which the server inherits that port from init.
pub const LISTENER: i32 = 3;
pub const CONTROLLER_PORT: u16 = 6817;
pub const SLURMD_PORT: u16 = 6818;
