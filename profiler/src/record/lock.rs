//! Taking turns at a profile that jobs on many nodes write.
//!
//! On some shared file systems `flock` holds only within a node, or is refused. All of them can
//! create a file exclusively.

use std::cell::Cell;
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

/// A turn takes milliseconds, so a holder that stays this long was killed. Each waiter times that
/// by itself, since the nodes' clocks may differ.
const ABANDONED: Duration = Duration::from_secs(10);
/// How long a lock is watched if its own date says that it is abandoned.
const SECOND_LOOK: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(400);

/// A lock file's content and date.
type Holder = (Vec<u8>, Option<SystemTime>);

/// One process's turns at a profile.
pub struct Turns {
    profile: PathBuf,
    path: PathBuf,
    /// Who was last in the way, and since when. A checkpoint's short wait counts towards the next.
    seen: Cell<Option<(Holder, Instant)>>,
}

pub struct Lock {
    path: PathBuf,
    /// What the file holds while the turn is this one's.
    token: String,
}

impl Turns {
    pub fn at(profile: &Path) -> Self {
        let name = Sha256::digest(profile.file_name().unwrap_or_default().as_bytes());
        let path = profile.with_file_name(format!(".teesched-{}.lock", hex::encode(&name[..8])));
        Self { profile: profile.into(), path, seen: Cell::new(None) }
    }

    pub fn take(&self, deadline: Instant) -> Result<Lock> {
        self.take_or_break(deadline, ABANDONED)
    }

    fn take_or_break(&self, deadline: Instant, abandoned: Duration) -> Result<Lock> {
        let (path, shown) = (&self.path, self.profile.display());
        let random = || RandomState::new().hash_one(std::process::id());
        let token = format!("{:016x}\n", random());
        let mut pause = Duration::from_millis(4);
        loop {
            match File::create_new(path) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                created => {
                    let failure = || format!("cannot write {}", path.display());
                    let mut file = created.with_context(failure)?;
                    let written = file.write_all(token.as_bytes());
                    written.inspect_err(|_| drop(fs::remove_file(path))).with_context(failure)?;
                    return Ok(Lock { path: path.clone(), token });
                }
            }
            if self.has_stayed(abandoned) && fs::remove_file(path).is_ok() {
                self.seen.set(None);
                continue;
            }
            ensure!(Instant::now() < deadline, "{shown} stayed locked by other jobs");
            // Tasks that ended together should not come back together.
            let share = (random() % 100 + 1) as f64 / 100.0;
            let left = deadline.saturating_duration_since(Instant::now());
            std::thread::sleep(pause.mul_f64(share).min(left));
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }

    /// Looks at the lock, and returns whether one holder has had it for so long.
    fn has_stayed(&self, long: Duration) -> bool {
        let content = fs::read(&self.path).unwrap_or_default();
        let date = fs::metadata(&self.path).and_then(|file| file.modified()).ok();
        let holder = (content, date);
        let earlier = self.seen.take().filter(|(earlier, _)| *earlier == holder);
        let since = earlier.map_or_else(Instant::now, |(_, since)| since);
        self.seen.set(Some((holder, since)));
        let looks_old = date.and_then(|date| date.elapsed().ok()).is_some_and(|age| age > long);
        since.elapsed() > if looks_old { SECOND_LOOK.min(long) } else { long }
    }
}

impl Lock {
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
        let (turns, soon) = (Turns::at(&folder.path().join("p.json")), Duration::from_millis(50));
        let stuck = turns.take(Instant::now()).unwrap();
        assert!(turns.take(Instant::now() + soon).is_err() && stuck.is_held());
        // The first wait counts, so this one needs no time.
        let next = turns.take_or_break(Instant::now(), soon / 2).unwrap();
        assert!(!stuck.is_held());
        drop(stuck);
        assert!(next.is_held());
        drop(next);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
    }

    #[test]
    fn an_old_lock_is_taken_over_after_a_second_look() {
        let folder = tempfile::tempdir().unwrap();
        let turns = Turns::at(&folder.path().join("p.json"));
        File::create(&turns.path).unwrap().set_modified(SystemTime::now() - 2 * ABANDONED).unwrap();
        assert!(turns.take(Instant::now()).is_err());
        assert!(turns.take(Instant::now() + ABANDONED / 2).unwrap().is_held());
    }
}
