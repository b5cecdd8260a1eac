//! Taking turns at a profile that jobs on many nodes write.
//!
//! On some shared file systems `flock` holds only within a node, or is refused. All of them can
//! create a file exclusively.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

/// A turn takes milliseconds, so a holder that stays this long was killed. Each waiter times that
/// by itself, since the nodes' clocks may differ.
const ABANDONED: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(400);

pub struct Lock {
    path: PathBuf,
    /// What the file holds while the turn is this one's.
    token: String,
}

impl Lock {
    pub fn take(profile: &Path, deadline: Instant) -> Result<Self> {
        Self::take_or_break(profile, deadline, ABANDONED)
    }

    fn take_or_break(profile: &Path, deadline: Instant, abandoned: Duration) -> Result<Self> {
        let name = Sha256::digest(profile.file_name().unwrap_or_default().as_bytes());
        let path = profile.with_file_name(format!(".teesched-{}.lock", hex::encode(&name[..8])));
        let random = || RandomState::new().hash_one(std::process::id());
        let token = format!("{:016x}\n", random());
        let (mut holder, mut since) = (None, Instant::now());
        let mut pause = Duration::from_millis(4);
        loop {
            match File::create_new(&path) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                created => {
                    let failure = || format!("cannot write {}", path.display());
                    let mut file = created.with_context(failure)?;
                    let written = file.write_all(token.as_bytes());
                    written.inspect_err(|_| drop(fs::remove_file(&path))).with_context(failure)?;
                    return Ok(Self { path, token });
                }
            }
            let seen = Some(fs::read(&path).unwrap_or_default());
            if seen != holder {
                (holder, since) = (seen, Instant::now());
            } else if since.elapsed() > abandoned && fs::remove_file(&path).is_ok() {
                holder = None;
                continue;
            }
            ensure!(Instant::now() < deadline, "{} stayed locked by other jobs", profile.display());
            // Tasks that ended together should not come back together.
            let share = (random() % 100 + 1) as f64 / 100.0;
            let left = deadline.saturating_duration_since(Instant::now());
            std::thread::sleep(pause.mul_f64(share).min(left));
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }

    /// False once another job has taken this one for killed.
    pub fn is_held(&self) -> bool {
        fs::read(&self.path).is_ok_and(|content| content == self.token.as_bytes())
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        if self.is_held() {
            let _ = fs::remove_file(&self.path);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lock_is_waited_for_and_then_taken_over() {
        let folder = tempfile::tempdir().unwrap();
        let (profile, soon) = (folder.path().join("p.json"), Duration::from_millis(50));
        let stuck = Lock::take(&profile, Instant::now()).unwrap();
        assert!(Lock::take(&profile, Instant::now() + soon).is_err() && stuck.is_held());
        let next = Lock::take_or_break(&profile, Instant::now() + ABANDONED, soon).unwrap();
        assert!(!stuck.is_held());
        drop(stuck);
        assert!(next.is_held());
        drop(next);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
    }
}
