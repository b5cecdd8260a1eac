//! The snapshot of the queue, with the jobs that were routed since it was taken.

use std::path::Path;

use teesched_common::files;
use teesched_common::load::Load;

use crate::daemon::Daemon;
use crate::last_good::{Stamp, stamp};

#[derive(Default)]
pub struct Snapshot {
    stamp: Option<Stamp>,
    load: Option<Load>,
}

impl Snapshot {
    /// `None` unless the file is good and fresh. Costs one `stat` while nothing changes.
    pub fn get(&mut self, daemon: &Daemon, path: &Path, now: f64) -> Option<&mut Load> {
        let stamp = Some(stamp(path));
        if stamp != self.stamp {
            self.stamp = stamp;
            let read = files::check_trusted(path, daemon.slurm_uid).and_then(|()| Load::read(path));
            if let Some(error) = read.as_ref().err().filter(|_| path.exists()) {
                daemon.log(&format!("{error} (routing without the queue)"));
            }
            self.load = read.ok();
        }
        self.load.as_mut().filter(|load| load.is_fresh(now))
    }
}
