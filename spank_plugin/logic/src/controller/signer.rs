//! Signing on a thread of its own. libmunge tries for ten seconds if munged hangs, and slurmctld
//! holds its locks meanwhile, so every other user would wait too.

use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use crate::daemon::Daemon;

const PATIENCE: Duration = Duration::from_millis(500);
/// After a time-out, until munged has answered again.
const IMPATIENCE: Duration = Duration::from_millis(50);
const LATE: &str = "munged did not answer in time";

struct Worker {
    requests: Sender<(Option<String>, String)>,
    answers: Receiver<Result<String, String>>,
}

#[derive(Default)]
pub struct Signer {
    worker: Option<Worker>,
    /// The worker has not answered a request that was given up on.
    is_stuck: bool,
    was_late: bool,
}

impl Signer {
    pub fn sign(
        &mut self,
        daemon: &Daemon,
        socket: Option<&str>,
        payload: String,
    ) -> Result<String, String> {
        let worker = match &self.worker {
            Some(worker) => worker,
            None => self.worker.insert(start(daemon)?),
        };
        if self.is_stuck {
            let late = worker.answers.try_recv().map_err(|_| LATE)?;
            (self.is_stuck, self.was_late) = (false, late.is_err());
        }
        worker.requests.send((socket.map(String::from), payload)).map_err(|e| e.to_string())?;
        let answer = worker.answers.recv_timeout(if self.was_late { IMPATIENCE } else { PATIENCE });
        (self.is_stuck, self.was_late) = (answer.is_err(), answer.is_err());
        answer.map_err(|_| LATE)?
    }
}

fn start(daemon: &Daemon) -> Result<Worker, String> {
    let (requests, asked) = mpsc::channel::<(Option<String>, String)>();
    let (answered, answers) = mpsc::channel();
    let sign = daemon.services.signer();
    let work = move || {
        for (socket, payload) in asked {
            let _ = answered.send(sign(socket.as_deref(), &payload));
        }
    };
    let thread = std::thread::Builder::new().name("teesched-sign".into());
    thread.spawn(work).map(|_| Worker { requests, answers }).map_err(|e| e.to_string())
}
