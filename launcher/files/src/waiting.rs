//! Requests that wait for a lock. A blocking call here could not be interrupted, so they are tried
//! again and again. Virtiofs carries no interrupts either: the guest's init asks who is waiting,
//! and says which of them have a signal.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use teesched_protocol::ioctl::MAX_WAITERS;
use virtiofsd::fuse::FileLock;
use vm_memory::ByteValued;

use crate::fail;
use crate::handles::Handle;
use crate::locks::Locks;
use crate::nodes::TRUST;
use crate::request::{Request, ioctl_reply};

const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(20);
/// Each waiter holds a place in the device's queue. These places are left for other requests.
const KEPT_FREE: usize = 16;

pub struct Wish {
    pub handle: Arc<Handle>,
    pub owner: u64,
    pub lock: FileLock,
    pub blocks: bool,
}

struct Waiter {
    request: Request,
    wish: Wish,
    not_before: Instant,
}

#[derive(Default)]
struct State {
    waiters: Vec<Waiter>,
    /// Init's question, which is answered once there is a waiter.
    watcher: Option<Request>,
}

pub struct Waiting {
    state: Mutex<State>,
    changed: Condvar,
    locks: Arc<Locks>,
    capacity: usize,
}

impl Waiting {
    pub fn start(locks: Arc<Locks>, queue_size: u16) -> Arc<Self> {
        let capacity = MAX_WAITERS.min(usize::from(queue_size).saturating_sub(KEPT_FREE));
        let waiting =
            Arc::new(Self { state: Mutex::default(), changed: Condvar::new(), locks, capacity });
        let retrying = Arc::clone(&waiting);
        std::thread::spawn(move || retrying.retry_for_ever());
        waiting
    }

    pub fn lock(&self, request: Request, wish: Wish) {
        let mut not_before = Instant::now();
        // Who locks a file expects it to change, so what the guest has cached must expire first.
        if wish.handle.node.distrust() {
            not_before += TRUST + LONGEST_PAUSE;
        }
        if let Some(waiter) = self.attempt(Waiter { request, wish, not_before }) {
            let mut state = self.state.lock();
            if self.would_deadlock(&state.waiters, &waiter.wish) {
                waiter.request.reply(fail(libc::EDEADLK));
            } else if state.waiters.len() >= self.capacity {
                waiter.request.reply(fail(libc::ENOLCK));
            } else {
                state.waiters.push(waiter);
            }
        }
        self.changed.notify_one();
    }

    pub fn watch(&self, request: Request) {
        self.state.lock().watcher = Some(request);
        self.changed.notify_one();
    }

    pub fn interrupt(&self, unique: u64) {
        let mut state = self.state.lock();
        if let Some(at) = state.waiters.iter().position(|w| w.request.header.unique == unique) {
            state.waiters.remove(at).request.reply(fail(libc::EINTR));
        }
    }

    /// Gives the waiter back if it must go on waiting.
    fn attempt(&self, waiter: Waiter) -> Option<Waiter> {
        let Wish { handle, owner, lock, blocks } = &waiter.wish;
        if Instant::now() < waiter.not_before {
            return Some(waiter);
        }
        match self.locks.set(handle, *owner, *lock) {
            Err(error) if *blocks && error.raw_os_error() == Some(libc::EAGAIN) => Some(waiter),
            result => {
                waiter.request.reply(result.map(|()| Vec::new()));
                None
            }
        }
    }

    fn would_deadlock(&self, waiters: &[Waiter], new: &Wish) -> bool {
        let blockers = |wish: &Wish| self.locks.blockers(&wish.handle, wish.owner, wish.lock);
        let (mut ahead, mut seen) = (blockers(new), HashSet::new());
        while let Some(owner) = ahead.pop() {
            if seen.insert(owner) {
                let wishes = waiters.iter().map(|waiter| &waiter.wish);
                ahead.extend(wishes.filter(|wish| wish.owner == owner).flat_map(blockers));
            }
        }
        seen.contains(&new.owner)
    }

    fn retry_for_ever(&self) {
        let (mut state, mut pause) = (self.state.lock(), FIRST_PAUSE);
        loop {
            if state.waiters.is_empty() {
                self.changed.wait(&mut state);
            } else if self.changed.wait_for(&mut state, pause).timed_out() {
                pause = LONGEST_PAUSE.min(pause * 2);
            } else {
                pause = FIRST_PAUSE;
            }
            let waiters = std::mem::take(&mut state.waiters);
            state.waiters = waiters.into_iter().filter_map(|waiter| self.attempt(waiter)).collect();
            let blocked = state.waiters.iter().filter(|waiter| waiter.wish.blocks);
            let list: Vec<_> =
                blocked.map(|w| [w.request.header.unique, w.request.header.pid.into()]).collect();
            if let Some(watcher) = state.watcher.take_if(|_| !list.is_empty()) {
                let bytes: Vec<u8> = list.iter().flat_map(ByteValued::as_slice).copied().collect();
                watcher.reply(Ok(ioctl_reply(list.len() as i32, &bytes)));
            }
        }
    }
}
