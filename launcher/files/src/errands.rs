//! Asking the guest's init to do something. Virtiofs lets only the guest begin an exchange, so init
//! always has a request waiting here.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, mpsc};

use parking_lot::{Condvar, Mutex};
use teesched_protocol::ioctl::Errand;

use crate::end_job;
use crate::node::Node;
use crate::places::{Place, Places};

/// Two places for init's standing requests, and two for what an errand itself needs.
const KEPT_FREE: usize = 4;

#[derive(Default)]
struct State {
    unsent: VecDeque<(u32, Errand)>,
    unanswered: HashMap<u32, mpsc::Sender<u32>>,
    last_id: u32,
}

pub struct Errands {
    state: Mutex<State>,
    added: Condvar,
    places: Arc<Places>,
}

impl Errands {
    pub fn new(places: Arc<Places>) -> Self {
        Self { state: Mutex::default(), added: Condvar::new(), places }
    }

    /// There is none if so many requests are waiting that init could not answer.
    pub fn place(&self) -> Option<Place<'_>> {
        self.places.take(KEPT_FREE)
    }

    /// For an errand without which the job could get a wrong result.
    pub fn needed_place(&self) -> Place<'_> {
        self.place().unwrap_or_else(|| {
            end_job("too many threads wait for the file server at once; raise --mem")
        })
    }

    /// Waits for init's answer.
    pub fn ask(&self, _: &Place, errand: Errand) -> u32 {
        let (answer, answered) = mpsc::channel();
        let mut state = self.state.lock();
        let id = state.last_id.wrapping_add(1);
        state.last_id = id;
        state.unsent.push_back((id, errand));
        state.unanswered.insert(id, answer);
        drop(state);
        self.added.notify_one();
        answered.recv().unwrap_or(0)
    }

    /// Has the guest forget the file's size and pages.
    pub fn refresh(&self, place: &Place, node: &Node) {
        let inode = node.status().map_or(0, |status| status.stx_ino ^ node.inode_mask());
        self.ask(place, Errand::Refresh { path: node.name().into(), inode });
    }

    /// Waits until there is one.
    pub fn next(&self) -> (u32, Errand) {
        let mut state = self.state.lock();
        loop {
            match state.unsent.pop_front() {
                Some(errand) => return errand,
                None => self.added.wait(&mut state),
            }
        }
    }

    pub fn done(&self, id: u32, answer: u32) {
        self.state.lock().unanswered.remove(&id).map(|asker| asker.send(answer));
    }
}
