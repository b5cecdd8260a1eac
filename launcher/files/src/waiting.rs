//! Requests that wait for a lock. A blocking call here could not be interrupted, so they are tried
//! again and again. Virtiofs carries no interrupts either: the guest's init asks who is waiting,
//! and says which of them have a signal.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use teesched_protocol::ioctl::MAX_WAITERS;
use virtiofsd::fuse::InHeader;

use crate::fail;
use crate::places::Places;
use crate::wishes::Wish;

const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(20);
/// These places in the device's queue are left for other requests.
const KEPT_FREE: usize = 16;

pub struct Waiting {
    /// By the request's number, with the guest's thread.
    waiters: Mutex<BTreeMap<u64, (u32, Wish)>>,
    changed: Condvar,
    places: Arc<Places>,
}

impl Waiting {
    pub fn new(places: Arc<Places>) -> Self {
        Self { waiters: Mutex::default(), changed: Condvar::new(), places }
    }

    /// `F_SETLK`, or `F_SETLKW` if the wish blocks.
    pub fn lock(&self, request: &InHeader, wish: &Wish) -> io::Result<()> {
        let outcome = match wish.grant() {
            Err(error) if wish.blocks && is_taken(&error) => {
                let Some(_place) = self.places.take(KEPT_FREE) else { return fail(libc::ENOLCK) };
                self.waiters.lock().insert(request.unique, (request.pid, wish.clone()));
                self.changed.notify_all();
                let outcome = self.wait(request.unique, wish);
                self.waiters.lock().remove(&request.unique);
                outcome
            }
            outcome => outcome,
        };
        self.changed.notify_all();
        outcome
    }

    fn wait(&self, request: u64, wish: &Wish) -> io::Result<()> {
        if self.would_deadlock(wish) {
            return fail(libc::EDEADLK);
        }
        let mut pause = FIRST_PAUSE;
        loop {
            let mut waiters = self.waiters.lock();
            self.changed.wait_for(&mut waiters, pause);
            if !waiters.contains_key(&request) {
                return fail(libc::EINTR);
            }
            drop(waiters);
            match wish.grant() {
                Err(error) if is_taken(&error) => pause = LONGEST_PAUSE.min(pause * 2),
                outcome => return outcome,
            }
        }
    }

    /// Waits until there is a waiter. Gives the number and the thread of each.
    pub fn list(&self) -> Vec<[u64; 2]> {
        let mut waiters = self.waiters.lock();
        self.changed.wait_while(&mut waiters, |waiters| waiters.is_empty());
        let listed = waiters.iter().take(MAX_WAITERS);
        listed.map(|(request, (thread, _))| [*request, (*thread).into()]).collect()
    }

    pub fn interrupt(&self, request: u64) {
        self.waiters.lock().remove(&request);
        self.changed.notify_all();
    }

    fn would_deadlock(&self, new: &Wish) -> bool {
        let wishes: Vec<_> = self.waiters.lock().values().map(|(_, wish)| wish.clone()).collect();
        let (mut ahead, mut seen) = (new.blockers(), HashSet::new());
        while let Some(owner) = ahead.pop() {
            if seen.insert(owner) {
                let own = wishes.iter().filter(|wish| wish.owner == owner);
                ahead.extend(own.flat_map(Wish::blockers));
            }
        }
        seen.contains(&new.owner)
    }
}

fn is_taken(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::EAGAIN)
}
