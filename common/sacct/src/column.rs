//! The columns that teesched knows, and what their cells may hold.

use crate::value;

#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    strum::Display,
    strum::EnumCount,
    strum::EnumString,
)]
#[strum(ascii_case_insensitive)]
pub enum Column {
    Account,
    AdminComment,
    AllocCpus,
    #[strum(to_string = "AllocGRES", serialize = "ReqGRES")]
    AllocGres,
    AllocTres,
    AveDiskRead,
    AveDiskWrite,
    AveRss,
    Cluster,
    CpuTime,
    CpuTimeRaw,
    Elapsed,
    ElapsedRaw,
    End,
    ExitCode,
    JobId,
    JobIdRaw,
    JobName,
    MaxDiskRead,
    MaxDiskWrite,
    MaxRss,
    NCpus,
    #[strum(to_string = "NNodes", serialize = "AllocNodes")]
    NNodes,
    NodeList,
    NTasks,
    Partition,
    ReqCpus,
    ReqMem,
    ReqTres,
    Start,
    State,
    Submit,
    SystemCpu,
    TotalCpu,
    User,
    UserCpu,
    /// Any other column that people fill with their own words.
    #[strum(
        serialize = "Comment",
        serialize = "Constraints",
        serialize = "Container",
        serialize = "Extra",
        serialize = "Flags",
        serialize = "StdErr",
        serialize = "StdIn",
        serialize = "StdOut",
        serialize = "SubmitLine",
        serialize = "SystemComment",
        serialize = "WorkDir"
    )]
    Text,
}

impl Column {
    /// In any letter case, and with any spaces or underscores.
    pub(crate) fn named(heading: &str) -> Option<Self> {
        heading.replace([' ', '_'], "").parse().ok()
    }

    /// Where a cell is, for a message.
    pub fn on_line(self, number: usize) -> String {
        format!("line {number}, {}", self.to_string().to_lowercase())
    }

    pub(crate) fn is_free_text(self) -> bool {
        matches!(self, Self::JobName | Self::AdminComment | Self::Text)
    }

    /// sacct quotes nothing, so these cells may hold its delimiter.
    pub(crate) fn may_hold(self, delimiter: &str) -> bool {
        match self {
            Self::AllocTres | Self::ReqTres | Self::AllocGres | Self::NodeList => delimiter == ",",
            // As in `CANCELLED by 0`.
            Self::State => delimiter == " ",
            _ => self.is_free_text(),
        }
    }

    /// Whether sacct could have printed `cell` here. It tells where a row's cells begin and end.
    pub(crate) fn admits(self, cell: &str) -> bool {
        let starts_with_digit = cell.starts_with(|c: char| c.is_ascii_digit());
        match self {
            Self::JobId | Self::JobIdRaw => starts_with_digit,
            Self::Elapsed | Self::CpuTime | Self::TotalCpu | Self::UserCpu | Self::SystemCpu => {
                value::seconds(cell).is_ok() || cell.eq_ignore_ascii_case("INVALID")
            }
            _ if cell.is_empty() => self != Self::State,
            Self::AllocCpus | Self::NCpus | Self::ReqCpus | Self::NNodes | Self::NTasks => {
                value::count(cell).is_ok()
            }
            Self::MaxRss
            | Self::MaxDiskRead
            | Self::MaxDiskWrite
            | Self::AveRss
            | Self::AveDiskRead
            | Self::AveDiskWrite => value::mib(cell.trim_end_matches(['+', '?'])).is_ok(),
            Self::ElapsedRaw | Self::CpuTimeRaw | Self::ExitCode | Self::ReqMem => {
                starts_with_digit && !cell.contains('=')
            }
            Self::Start | Self::End | Self::Submit => {
                starts_with_digit || value::moment(cell, 0).is_ok()
            }
            Self::State => !cell.contains(['=', ':']) && !starts_with_digit,
            Self::AllocTres | Self::ReqTres => {
                let mut names: Vec<_> =
                    cell.split(',').map(|item| Some(item.split_once('=')?.0)).collect();
                names.sort_unstable();
                names[0].is_some() && names.windows(2).all(|pair| pair[0] != pair[1])
            }
            _ => true,
        }
    }
}
