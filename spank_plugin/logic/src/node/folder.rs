//! Making and removing a job's private directory, and the record of its name.
//!
//! Users can write where the directory is, so it is only ever touched with its own user's rights.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::{Flock, FlockArg};
use nix::unistd::{setfsgid, setfsuid};
use serde::{Deserialize, Serialize};
use teesched_common::{Error, Result, files, tmpdir};

use super::verdict::{JobState, Verdict, VerdictFile};
use crate::daemon::Daemon;

const FORMAT: u32 = 1;
const NO_GROUP: u32 = 65534;

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
}

impl User {
    fn with_rights<T>(self, work: impl FnOnce() -> T) -> T {
        let own = (setfsgid(self.gid.into()), setfsuid(self.uid.into()));
        let result = work();
        setfsuid(own.1);
        setfsgid(own.0);
        result
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct FolderRecord {
    format: u32,
    pub user: User,
    pub path: PathBuf,
}

impl FolderRecord {
    pub fn from_json(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice(bytes).ok().filter(|record: &Self| record.format == FORMAT)
    }
}

/// One job's directory, whether or not it has been made.
#[derive(Debug, Clone, Default)]
pub struct JobFolder {
    job_id: u32,
    record: PathBuf,
    slurm_uid: u32,
}

impl JobFolder {
    pub fn new(daemon: &Daemon, job_id: u32) -> Self {
        let record = daemon.state_dir.join(format!("folders/{job_id}.json"));
        Self { job_id, record, slurm_uid: daemon.slurm_uid }
    }

    /// Makes the directory unless the job has it. The prolog calls this, and then each task: slurmd
    /// may skip a prolog, and under `job_container/tmpfs` a task has another /tmp.
    pub fn provide(&self, user: User) -> Result<PathBuf> {
        let records = files::folder_of(&self.record);
        files::make_private_dir(records, "tell your administrator")?;
        files::check_trusted(records, self.slurm_uid)?;
        self.find_or_make(user).map_err(|error| {
            Error(format!(
                "cannot make the job's directory ({error}); ask your administrator to check {} and {}",
                tmpdir::PARENT,
                records.display()
            ))
        })
    }

    fn find_or_make(&self, user: User) -> io::Result<PathBuf> {
        let mut options = File::options();
        let file = options.read(true).write(true).create(true).mode(0o600).open(&self.record)?;
        let mut file = Flock::lock(file, FlockArg::LockExclusive).map_err(|(_, error)| error)?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        let is_usable = |path: &PathBuf| {
            let _ = DirBuilder::new().mode(0o700).create(path);
            tmpdir::belongs_to(path, user.uid)
        };
        let known = FolderRecord::from_json(&bytes).filter(|record| record.user.uid == user.uid);
        if let Some(path) = user.with_rights(|| known.map(|record| record.path).filter(is_usable)) {
            return Ok(path);
        }
        let path = user.with_rights(|| tmpdir::make(self.job_id))?;
        let json = serde_json::to_vec(&FolderRecord { format: FORMAT, user, path: path.clone() })?;
        let written = file.set_len(0).and_then(|()| file.write_all_at(&json, 0));
        written.inspect_err(|_| drop(user.with_rights(|| fs::remove_dir(&path)))).map(|()| path)
    }

    /// At the job's end, before its verdict is retired.
    pub fn remove(&self, daemon: &Daemon) {
        let remove = |user: User, path: &Path| {
            let owned = || tmpdir::belongs_to(path, user.uid).then(|| tmpdir::remove(path));
            if let Some(Err(error)) = user.with_rights(owned) {
                daemon.log(&format!("job {} has left {}: {error}", self.job_id, path.display()));
            }
        };
        if files::check_trusted(&self.record, self.slurm_uid).is_ok() {
            let bytes = fs::read(&self.record).unwrap_or_default();
            FolderRecord::from_json(&bytes).inspect(|record| remove(record.user, &record.path));
            let _ = fs::remove_file(&self.record);
        }
        let verdict = VerdictFile::read(daemon, JobState::Running, self.job_id);
        if let Some(Verdict::Launch { decision, .. }) = verdict.map(|record| record.verdict) {
            // A verdict does not say the group, and the owner needs none.
            let user = User { uid: decision.uid, gid: NO_GROUP };
            tmpdir::from_before_upgrade(self.job_id, &decision).inspect(|path| remove(user, path));
        }
    }
}
