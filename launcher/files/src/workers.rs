//! The threads that answer requests.
//!
//! Any call on the node may take minutes, so a thread takes one request at a time, and leaves
//! another thread listening. They all wait on one edge-triggered `epoll`, which wakes just one. So
//! a lone request is answered by the thread that heard of it, with no second wake-up.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use virtiofsd::fuse::Opcode;
use virtiofsd::server::Server;
use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};
use vmm_sys_util::eventfd::EventFd;

use crate::request::{Memory, Queue, Request};
use crate::tree::Tree;
use crate::{end_job, extras};

const LONGEST_WAIT_FOR_CLOSES: Duration = Duration::from_millis(200);

pub struct Workers {
    server: Server<Tree>,
    tree: Tree,
    memory: Memory,
    events: Epoll,
    /// Rung by a thread that has left requests in a queue.
    bell: EventFd,
    /// How many threads have no request in hand.
    idle: AtomicUsize,
    /// How many threads may be closing a file that the guest has forgotten.
    forgetting: AtomicUsize,
}

impl Workers {
    pub fn new(tree: Tree, memory: Memory) -> io::Result<Arc<Self>> {
        let workers = Self {
            server: Server::new(tree.clone()),
            tree,
            memory,
            events: Epoll::new()?,
            bell: EventFd::new(0)?,
            idle: 1.into(),
            forgetting: 0.into(),
        };
        workers.listen_to(workers.bell.as_raw_fd())?;
        Ok(Arc::new(workers))
    }

    pub fn listen_to(&self, fd: RawFd) -> io::Result<()> {
        let event = EpollEvent::new(EventSet::IN | EventSet::EDGE_TRIGGERED, 0);
        self.events.ctl(ControlOperation::Add, fd, event)
    }

    /// The first queue says which files the guest has forgotten, and the second has all else.
    pub fn work(self: &Arc<Self>, queues: &[Queue; 2]) -> ! {
        loop {
            self.forgetting.fetch_add(1, SeqCst);
            let forgot = Request::take(&queues[0], &self.memory)
                .map(|(request, _)| self.answer(request, true, queues));
            self.forgetting.fetch_sub(1, SeqCst);
            if forgot.is_none() {
                match Request::take(&queues[1], &self.memory) {
                    Some((request, more)) => self.answer(request, more, queues),
                    None => drop(self.events.wait(-1, &mut [EpollEvent::default()])),
                }
            }
        }
    }

    fn answer(self: &Arc<Self>, request: Request, more: bool, queues: &[Queue; 2]) {
        if self.idle.fetch_sub(1, SeqCst) == 1 {
            self.idle.fetch_add(1, SeqCst);
            let (workers, queues) = (Arc::clone(self), queues.clone());
            if let Err(error) = thread::Builder::new().spawn(move || workers.work(&queues)) {
                end_job(format!("cannot start a thread: {error}; raise `ulimit -u`"));
            }
        }
        if more {
            let _ = self.bell.write(1);
        }
        if matches!(request.opcode(), Some(Opcode::Rmdir)) {
            self.await_closes();
        }
        match extras::answer(&request, &self.tree).transpose() {
            Some(result) => request.reply(result),
            None => request.answer_with(&self.server),
        }
        self.idle.fetch_add(1, SeqCst);
    }

    /// NFS keeps a deleted file under another name while it is open here.
    fn await_closes(&self) {
        let began = Instant::now();
        while self.forgetting.load(SeqCst) > 0 && began.elapsed() < LONGEST_WAIT_FOR_CLOSES {
            thread::sleep(Duration::from_micros(100));
        }
    }
}
