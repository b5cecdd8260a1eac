//! The node's part. The prolog, which alone sees the signed decision and the job's final account
//! and partition, judges each job once. Its steps then only read that verdict.

mod admit;
mod folder;
mod lineage;
mod plan;
mod verdict;

pub use admit::{Facts, judge, judge_unrecorded, open_question, read_site};
pub use folder::{FolderRecord, JobFolder, User};
pub use lineage::Question;
pub use plan::{Plan, Start, Step};
pub use verdict::{JobState, Verdict, VerdictFile};
