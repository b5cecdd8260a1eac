//! Running the script to its end.

use std::fs::{File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use teesched_bundle::job::{Job, Status};
use teesched_bundle::manifest::Manifest;
use teesched_bundle::tasks::Task;
use teesched_common::process::shell_code;
use teesched_guest::system;
use teesched_protocol::sealed::Notice;

use crate::host::Host;
use crate::room::Room;
use crate::scratch::free_bytes;
use crate::thrashing::Thrashing;
use crate::{SCRATCH, container, stand_in};

const TICK_MS: u8 = 50;
/// Room that is kept past each stream's end, so that it can be written when all else is full.
const STREAM_ROOM: i64 = 2 << 20;
/// A signal that came while the guest started waits so long, for the script to set its trap.
const TRAP_TIME: Duration = Duration::from_secs(2);
const EVERY_PROCESS: Pid = Pid::from_raw(-1);

struct Stream {
    file: File,
    /// Its size when it was last given room.
    size: Option<u64>,
}

impl Stream {
    fn create(name: &str) -> Result<Self> {
        let path = Path::new(SCRATCH).join(name);
        let file = File::options().append(true).create_new(true).open(path)?;
        // The script may open it again, as /dev/stdout.
        file.set_permissions(Permissions::from_mode(0o666))?;
        let mut stream = Self { file, size: None };
        stream.keep_room().map(|()| stream)
    }

    fn keep_room(&mut self) -> Result<()> {
        let size = self.file.metadata()?.len();
        // A request that fails would be taken for the job's.
        if self.size != Some(size) && free_bytes()? > 4 * STREAM_ROOM as u64 {
            let past_the_end = FallocateFlags::FALLOC_FL_KEEP_SIZE;
            let _ = fallocate(&self.file, past_the_end, size as i64, STREAM_ROOM);
            self.size = Some(size);
        }
        Ok(())
    }
}

/// Returns once the script and all that it started have ended.
pub fn script(host: &Host, job: &Job, manifest: &Manifest, task: Task) -> Result<Status> {
    let calls = stand_in::Calls::listen()?;
    let mut streams = [Stream::create("stdout")?, Stream::create("stderr")?];
    let [stdout, mut stderr] = streams.each_ref().map(|stream| &stream.file);
    let mut command = container::command(job, task);
    command.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
    let mut status = Status { name: job.name.clone(), ..Status::default() };
    let mut room = Room::new(manifest.scratch_mib.is_some())?;
    let mut thrashing = Thrashing::default();
    match command.spawn() {
        Ok(child) => supervise(host, child.id() as i32, manifest.signal, &mut status, || {
            room.look()?;
            thrashing.look()?;
            streams.iter_mut().try_for_each(Stream::keep_room)
        })?,
        Err(error) => {
            let remedy = "check that the root has its interpreter, and that one's libraries";
            writeln!(stderr, "teesched: cannot start {}: {error}; {remedy}", job.name)?;
            status.exit_code = 127;
        }
    }
    let _ = kill(EVERY_PROCESS, Signal::SIGKILL);
    while system::reap(0) != Err(Errno::ECHILD) {}

    status.losses.extend(calls.first());
    if let kills @ 1.. = system::oom_kills() {
        let loss = format!("out of memory: the guest killed {kills} processes; raise --mem");
        status.losses.push(loss);
    }
    if room.has_lost_data()? {
        let loss = "the job's files filled the guest, so a write failed";
        status.losses.push(format!("{loss}; raise --mem, or seal the job with a larger --scratch"));
    }
    Ok(status)
}

/// Waits for the script, and puts in `status` its exit code and all that the host did to it.
fn supervise(
    host: &Host,
    script: i32,
    signal: Option<i32>,
    status: &mut Status,
    mut each_tick: impl FnMut() -> Result<()>,
) -> Result<()> {
    let started = Instant::now();
    let (mut is_signal_due, mut kill_at, mut has_ended) = (false, None, false);
    loop {
        each_tick()?;
        let is_alone = loop {
            match system::reap(libc::WNOHANG) {
                Ok((0, _)) => break false,
                Ok((pid, raw)) if pid == script && !has_ended => {
                    status.exit_code = shell_code(ExitStatus::from_raw(raw)) as u8;
                    has_ended = true;
                }
                Ok(_) => {}
                Err(_) => break true,
            }
        };
        // After a stop, the programs that the script started may still be saving their work.
        if is_alone || (has_ended && kill_at.is_none()) {
            return Ok(());
        }
        if kill_at.is_some_and(|time| Instant::now() > time) {
            let _ = kill(EVERY_PROCESS, Signal::SIGKILL);
        }
        let may_signal = kill_at.is_none() && status.signal.is_none();
        if let Some(number) =
            signal.filter(|_| is_signal_due && may_signal && started.elapsed() > TRAP_TIME)
        {
            // SAFETY: the script has not been reaped, so the id is still its own.
            unsafe { libc::kill(script, number) };
            status.signal = signal;
        }
        match host.notice(TICK_MS)? {
            Some(Notice::Signal) => is_signal_due = true,
            Some(Notice::Stop { grace_s }) if kill_at.is_none() => {
                status.cut_short = true;
                kill_at = Some(Instant::now() + Duration::from_secs(grace_s.get().into()));
                let _ = kill(EVERY_PROCESS, Signal::SIGTERM);
            }
            _ => {}
        }
    }
}
