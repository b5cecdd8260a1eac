//! The launcher's side of a task in a guest: hand it over, carry its streams and signals.

use std::io::{self, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use nix::errno::Errno;
use teesched_protocol::channels::{Channels, Side};
use teesched_protocol::{Audience, End, Link, Streams, ToGuest, ToHost, receive, send};

use super::rendezvous::{self, Notice, Progress, Ready};
use super::spec;
use super::streams::{self, RawTerminal};
use crate::job::{Job, LISTENING, PmiLine, StepSignals};
use crate::process::readable;
use crate::signals::{ENDINGS, Event, SignalWatcher};

/// How long a job gets to set its handlers before a signal that came during the boot.
const SETTLING: Duration = Duration::from_secs(3);
/// A signal that reaches both the relay and the launcher within this time is one signal.
const SAME_SIGNAL: Duration = Duration::from_secs(1);
/// The longest that a job's first step is held up for the relay.
const RELAY_START: Duration = Duration::from_secs(30);
/// How long the keeper gets to say why the guest has gone.
const EXPLAINING: Duration = Duration::from_secs(60);

pub struct Ended {
    pub end: End,
    /// When the task's first process started, if it did.
    pub began: Option<Instant>,
    /// `None` if the task was cancelled during the boot.
    pub ready: Option<Ready>,
    /// Why the first failed write of the task's output failed.
    pub lost_output: Option<Errno>,
}

struct Session<'a> {
    job: &'a Job,
    guest: Arc<Link<ToGuest>>,
    on_terminal: bool,
    raw_terminal: Option<RawTerminal>,
    began: Option<Instant>,
    wants_input: bool,
    relay: Option<Box<dyn StepSignals>>,
    /// Messages for the guest, and when each is due. None goes before the job has started.
    later: Vec<(Instant, ToGuest)>,
    /// Recent signals that went to every process.
    broadcasts: Vec<(Instant, i32)>,
}

pub fn run(job: &Job, keeper: &UnixStream, signals: &mut SignalWatcher) -> Result<Ended> {
    let task = spec::task(job)?;
    let guest = rendezvous::offer_channel(keeper).map_err(|_| explanation(keeper))?;
    let (lost_output, mut ready) = (Arc::default(), None);
    let mut session = Session {
        job,
        guest: Arc::new(Link::new(guest.try_clone()?)),
        on_terminal: matches!(task.streams, Streams::Terminal(_)),
        raw_terminal: None,
        began: None,
        wants_input: false,
        relay: None,
        later: Vec::new(),
        broadcasts: Vec::new(),
    };
    let messages = copy_output(guest, Arc::clone(&session.guest), Arc::clone(&lost_output))?;
    let pmi = job.scheduler.pmi.as_ref().map(|line| serve_pmi(line, &session.guest)).transpose()?;
    let (task, stdin) = (ToGuest::Task(task.into()), io::stdin());
    let end = loop {
        let next_due = session.later.iter().map(|(due, _)| *due).min();
        let is_ready = ready.is_some();
        let [has_message, has_notice, signalled, has_input, relayed] = readable(
            [
                Some(messages.as_fd()).filter(|_| is_ready),
                // After that, a failure also ends the messages, and all output is written first.
                Some(keeper.as_fd()).filter(|_| !is_ready || job.holds),
                Some(signals.as_fd()),
                Some(stdin.as_fd()).filter(|_| session.wants_input && !job.holds),
                session.relay.as_ref().map(|relay| relay.as_fd()),
            ],
            session.began.and(next_due),
        )?;
        if signalled {
            if let Some(end) = session.signalled(signals.wait()?) {
                break end;
            }
        }
        if has_notice {
            match notice(keeper)? {
                Some(guest) => {
                    ready = Some(guest);
                    session.guest.send(&task);
                }
                None => session.guest.send(&ToGuest::Input(Vec::new())),
            }
        }
        if let Some(chunk) = has_input.then(streams::read).flatten() {
            session.wants_input = false;
            session.guest.send(&ToGuest::Input(chunk));
        }
        if relayed {
            session.relayed();
        }
        if has_message {
            match receive(&messages).map_err(|_| explanation(keeper))? {
                ToHost::Started => {
                    session.begin();
                    if job.holds {
                        let _ = send(keeper, &Progress::Holding);
                    }
                }
                ToHost::WantInput => session.wants_input = true,
                ToHost::StepStarting => session.start_relay(),
                ToHost::Finished(end) => break end,
                ToHost::Failed(why) => bail!("{why}"),
                ToHost::Pmi(bytes) => drop(pmi.as_ref().map(|mut pmi| pmi.write_all(&bytes))),
                ToHost::Output(..) => {}
            }
        }
        if session.began.is_some() {
            session.send_due();
        }
    };
    Ok(Ended { end, began: session.began, ready, lost_output: lost_output.get().copied() })
}

/// Returns where the guest's part of the line is to be written.
fn serve_pmi(line: &PmiLine, guest: &Arc<Link<ToGuest>>) -> io::Result<UnixStream> {
    let (guest, connect) = (Arc::clone(guest), Arc::clone(&line.connect));
    let carry = move |bytes| guest.send(&ToGuest::Pmi(bytes));
    Ok(Channels::nested(Side::Host, carry, move |_| connect())?.1)
}

/// That the guest is ready, `None` if the task is to let go of it, or its failure.
fn notice(keeper: &UnixStream) -> Result<Option<Ready>> {
    match receive(keeper) {
        Ok(Notice::Ready(ready)) => Ok(Some(ready)),
        Ok(Notice::Finish) => Ok(None),
        Ok(Notice::Failed(why)) => bail!(why),
        Ok(Notice::Left(_) | Notice::Said(_)) | Err(_) => bail!(
            "the guest stopped before the job ended; look for the cause in the output of the job's other tasks, or raise --mem"
        ),
    }
}

/// Why the guest no longer answers this task.
fn explanation(keeper: &UnixStream) -> anyhow::Error {
    let _ = keeper.set_read_timeout(Some(EXPLAINING));
    notice(keeper).err().unwrap_or_else(|| anyhow!("the guest started twice"))
}

impl Session<'_> {
    fn begin(&mut self) {
        self.began = Some(Instant::now());
        self.raw_terminal = self.on_terminal.then(RawTerminal::enter).and_then(Result::ok);
        for (due, _) in &mut self.later {
            *due = Instant::now() + SETTLING;
        }
    }

    /// Returns an end if the signal cancels the job before it has started.
    fn signalled(&mut self, event: Event) -> Option<End> {
        let (signal, audience) = match event {
            Event::Child => return None,
            Event::ForLeader(signal) | Event::ForAll(signal) if self.job.holds => {
                (signal, Audience::Steps)
            }
            Event::ForLeader(signal) => (signal, Audience::Leader),
            Event::ForAll(signal) => (signal, Audience::All),
        };
        if self.began.is_none() && ENDINGS.contains(&signal) {
            return Some(End { status: signal, ..End::default() });
        }
        let now = Instant::now();
        if audience == Audience::All {
            self.broadcasts.retain(|(when, _)| now - *when < SAME_SIGNAL);
            self.broadcasts.push((now, signal));
            self.later
                .retain(|(_, m)| !matches!(m, ToGuest::Signal(s, Audience::Steps) if *s == signal));
        }
        let resized = signal == libc::SIGWINCH && self.on_terminal;
        let message = if resized {
            ToGuest::Resize(streams::window())
        } else {
            ToGuest::Signal(signal, audience)
        };
        self.later.push((now, message));
        None
    }

    fn start_relay(&mut self) {
        self.relay = self.job.scheduler.step_signals.as_ref().and_then(|listen| listen());
        let wait = if self.relay.is_some() { RELAY_START } else { Duration::ZERO };
        self.later.push((Instant::now() + wait, ToGuest::StepMayStart));
    }

    fn relayed(&mut self) {
        let now = Instant::now();
        match self.relay.as_mut().and_then(|relay| relay.next()) {
            heard @ (None | Some(LISTENING)) => {
                self.relay.take_if(|_| heard.is_none());
                self.later.retain(|(_, message)| !matches!(message, ToGuest::StepMayStart));
                self.guest.send(&ToGuest::StepMayStart);
            }
            // These come before and after a suspension, which stops the whole guest.
            Some(libc::SIGTSTP | libc::SIGCONT) => {}
            Some(signal) => {
                if !self
                    .broadcasts
                    .iter()
                    .any(|(when, s)| *s == signal && now - *when < SAME_SIGNAL)
                {
                    self.later.push((now + SAME_SIGNAL, ToGuest::Signal(signal, Audience::Steps)));
                }
            }
        }
    }

    fn send_due(&mut self) {
        let now = Instant::now();
        let (due, later): (Vec<_>, _) = self.later.drain(..).partition(|(due, _)| *due <= now);
        self.later = later;
        for (_, message) in due {
            self.guest.send(&message);
        }
    }
}

/// Writes the job's output on a thread of its own, so that a slow reader delays no signal. The
/// guest's other messages come out of the returned socket, which closes when the guest's does.
fn copy_output(
    from_guest: UnixStream,
    to_guest: Arc<Link<ToGuest>>,
    lost: Arc<OnceLock<Errno>>,
) -> io::Result<UnixStream> {
    let (messages, messages_end) = UnixStream::pair()?;
    std::thread::spawn(move || {
        let mut from_guest = BufReader::new(from_guest);
        let mut closed = [false; 2];
        while let Ok(message) = receive(&mut from_guest) {
            let ToHost::Output(stream, bytes) = message else {
                let _ = send(&messages_end, &message);
                continue;
            };
            if closed[stream as usize] {
                continue;
            }
            if let Err(error) = streams::write(stream, &bytes) {
                closed[stream as usize] = true;
                to_guest.send(&ToGuest::Closed(stream));
                // A reader that has gone, as `head` does, wanted no more.
                if error != Errno::EPIPE {
                    let _ = lost.set(error);
                }
            }
        }
    });
    Ok(messages)
}
