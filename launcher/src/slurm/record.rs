//! `--tee-record` on a tagged job: the profiler runs around it, inside its guest.

use std::ffi::OsString;
use std::path::Path;

use anyhow::Result;
use teesched_common::files;
use teesched_common::order::Order;
use teesched_common::profile::Guest;

use crate::job::{Job, Recorder};

pub fn recorder(job: &Job, order: &Order, profile: &Path) -> Result<Recorder> {
    let folder = files::folder_of(profile);
    if files::user_data_dir().is_ok_and(|own| folder.starts_with(own)) {
        files::make_private_dir(folder, "set XDG_DATA_HOME, or give --tee-record a file")?;
    }
    let platform = &order.platform;
    let guest =
        Guest { platform: platform.name.clone(), tee: platform.tee, emulated: platform.emulated };
    let restarts = job.variable("SLURM_RESTART_COUNT").and_then(|count| count.to_str());
    let profiler = std::env::current_exe()?.with_file_name("teesched-profile");
    let (origin, guest) = (serde_json::to_string(&order.origin)?, serde_json::to_string(&guest)?);
    let words = |step: &str| {
        let options = [
            format!("--job={}.{}", order.job_id, restarts.unwrap_or("0")),
            format!("--step={step}"),
            format!("--task={}", order.task + u32::from(job.holds)),
            format!("--origin={origin}"),
            format!("--guest={guest}"),
            "--".into(),
        ];
        let first = [profiler.clone().into(), "--record".into(), profile.into()];
        first.into_iter().chain(options.map(OsString::from)).collect()
    };
    let step = order.step_id.map_or_else(|| "batch".into(), |id| id.to_string());
    Ok(Recorder { task: words(&step), steps: words("guest"), folder: folder.into() })
}
