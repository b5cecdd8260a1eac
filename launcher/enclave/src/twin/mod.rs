//! A twin: the process on the node that holds the files of one process in an enclave.

mod files;
mod forward;
mod memory;
mod names;
mod processes;
mod refusals;
mod stat;
mod waiting;

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sys::eventfd::EventFd;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::Pid;

use crate::descriptors::{Descriptors, Kind, Own};
use crate::groups::{Groups, Tally};
use crate::link::{self, Listener, Message, Response};
use crate::mappings::Mappings;
use crate::paths::{self, View};
use crate::program::{self, Program};
use crate::turns::Turns;
use crate::usage::Meter;
use crate::wire::{FIRST_RESERVED, Lack, Op, RESERVED_COUNT};
use crate::{LEAST_DESCRIPTORS, report};

struct Twin {
    view: View,
    files: Descriptors,
    mappings: Mappings,
    response: Response,
    /// The process's id in the enclave, its program, and the one that it is about to run.
    pid: i64,
    program: PathBuf,
    next_program: Option<Program>,
    /// What that program was last refused, with the remedy.
    refusal: Option<String>,
    groups: Groups,
    turns: Turns,
    meter: Meter,
    encrypts_pipes: bool,
    signals_at_fork: Tally,
    is_first: bool,
    id_offset: i64,
    /// The twins of its children, by those children's ids in the enclave.
    children: HashMap<i64, Pid>,
    newest_child: Option<Pid>,
}

/// Becomes the twin of a job's first process, which runs `program` with this process's streams.
/// Reports go to `log`, and `shim` leads to the standard input of Gramine.
pub fn serve(view: View, program: &Path, is_sgx: bool, log: OwnedFd, shim: OwnedFd) -> Result<()> {
    reserve().with_context(|| {
        format!("an enclave needs {LEAST_DESCRIPTORS} descriptors; raise `ulimit -n`")
    })?;
    Own::Log.set(&log)?;
    drop(log);
    // From here on, the error stream is whatever the job makes it.
    std::panic::set_hook(Box::new(|panic| report::stop(format!("a twin failed: {panic}"))));
    waiting::take_signals()?;
    let mut files = Descriptors::default();
    for stream in 0..=libc::STDERR_FILENO {
        files.insert(stream, Kind::of(stream)?);
    }
    files.share_all();
    let (first, _) = program::prepare(program, program)?;
    let meter = Meter::new(&view.stage, !is_sgx)?;
    let listener = Listener::new().context("cannot listen on 127.0.0.1; bring `lo` up")?;
    File::from(shim).write_all(bytemuck::bytes_of(&listener.invitation))?;
    listener.accept()?;

    let mut twin = Twin {
        groups: Groups::new(&view.stage),
        signals_at_fork: Tally::default(),
        turns: Turns::new()?,
        meter,
        encrypts_pipes: is_sgx,
        refusal: None,
        view,
        files,
        mappings: Mappings::default(),
        response: Response::default(),
        pid: 0,
        program: program.into(),
        next_program: Some(first),
        is_first: true,
        id_offset: processes::id_offset()?,
        children: HashMap::new(),
        newest_child: None,
    };
    let mut buffer = Vec::new();
    while let Some(message) = link::receive(&mut buffer, || twin.meanwhile()) {
        if let Some(result) = twin.handle(&message).transpose() {
            twin.response.send(result);
        }
    }
    twin.meter.end();
    twin.groups.remove(twin.pid);
    twin.tell_refusal();
    Ok(())
}

fn reserve() -> nix::Result<()> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    let filler = EventFd::new()?;
    for number in FIRST_RESERVED..FIRST_RESERVED + RESERVED_COUNT {
        // SAFETY: this process was started with no descriptor that high.
        Errno::result(unsafe { libc::dup2(filler.as_raw_fd(), number) })?;
    }
    let (others, alive) = nix::unistd::pipe()?;
    Own::Others.set(&others)?;
    Own::Alive.set(&alive)
}

impl Twin {
    fn meanwhile(&mut self) {
        self.meter.record_if_due();
        self.groups.watch_signal();
    }

    /// `None` in a twin that the request has just made, which has nobody to answer yet.
    fn handle(&mut self, message: &Message) -> nix::Result<Option<i64>> {
        let Message { request, inputs } = message;
        let Ok(op) = bytemuck::checked::try_cast::<i64, Op>(request.call) else {
            return self.forward(message).map(Some);
        };
        let [first, second, third, fourth, fifth, _] = request.args;
        let (file, path) = (first as RawFd, paths::received(inputs[1]));
        let patience_ms = request.patience_ms;
        let span = |start: i64, length: i64| start as u64..(start + length) as u64;
        let done = |()| 0;
        let result = match op {
            Op::Fork => return self.fork(first != 0),
            Op::Start => self.start(first, second).map(done),
            Op::Exec => self.exec(file, path, third as i32, inputs[3]).map(done),
            Op::Forking => Ok(self.await_signals()),
            Op::Forked => self.adopt(first, second),
            Op::Waited => Ok(self.bury(first, second != 0)),
            Op::Thread => {
                self.meter.add_thread(first, second);
                Ok(0)
            }
            Op::Usage => self.tell_usage(first).map(done),
            Op::Stat => self.open_stat(first, inputs[1], third as RawFd),
            Op::Join => self.join(first, second).map(done),
            Op::Members => Ok(self.members(first)),
            Op::Signalled => {
                self.groups.end_signal(first as u32);
                Ok(0)
            }
            Op::Refused => Err(self.refuse_call(first)),
            Op::Exit => self.exit(first).map(i64::from),
            Op::Linger => Ok(processes::linger().into()),
            Op::Open => {
                self.open((file, path), third as i32, fourth as u32, fifth as RawFd, patience_ms)
            }
            Op::Duplicate => self.files.duplicate(file, second as RawFd).map(done),
            Op::Close => self.files.close(file).map(done),
            Op::Pipe => Ok(self.turns.add_pipe() as i64),
            Op::Turn => Ok(self.take_turn(first as usize, second as u16)),
            Op::Read => self.read(file, second as usize, third, patience_ms),
            Op::Write => self.write(file, inputs[1], third, patience_ms),
            Op::Poll => self.poll(inputs[0]),
            Op::Watch => Err(self.watch(file)),
            Op::Connect => self.connect(file, path, third != 0).map(done),
            Op::Expose => self.expose(file, second != 0),
            Op::Lease => self.lease(file),
            Op::Patches => self.patches(file, &span(second, third), fourth, fifth),
            Op::Mapped => self
                .mappings
                .add(span(fourth, third), (first >= 0).then_some((file, second as u64)))
                .map(done),
            Op::Unmapped => Ok(self.mappings.remove(&span(first, second)) as i64),
            Op::Sync => self.mappings.flush(&span(first, second)).map(done),
            Op::Stop => self.stop(bytemuck::checked::cast::<i64, Lack>(first)),
        };
        result.map(Some)
    }
}
