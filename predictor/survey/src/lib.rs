//! What each TEE would cost the jobs that a cluster has run. docs/survey.md describes the method.

mod allocation;
mod cells;
mod cost;
mod flaws;
mod history;
mod id;
mod identity;
mod platforms;
mod programs;
mod reader;
mod record;
mod totals;
mod usage;

pub use history::Selection;
pub use reader::Reader;
pub use totals::Survey;

/// What to ask sacct for. The name is not last, so that a line break in it shows.
pub const COLUMNS: &str = "JobID,JobName,User,Account,Partition,State,Start,End,Elapsed,AllocCPUS,\
    NNodes,NTasks,AllocTRES,TotalCPU,SystemCPU,MaxRSS,MaxDiskRead,MaxDiskWrite,AdminComment";
