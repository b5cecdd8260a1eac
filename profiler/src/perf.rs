//! Hardware counters, from a `perf stat` that runs beside the command and not around it, so that
//! the command keeps its own locale, streams and signals.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::Pid;
use perf_event_open_sys::bindings::{PERF_COUNT_HW_INSTRUCTIONS, PERF_TYPE_HARDWARE};
use teesched_common::profile::Profile;

use crate::tracepoints::open_counter;
use crate::{import, procfs};

/// Some versions of perf refuse a whole list for one cache event that the CPU lacks.
const EVENT_LISTS: [&str; 3] = [
    "instructions,cycles,L1-dcache-loads,L1-dcache-stores,LLC-load-misses,cache-misses,dTLB-load-misses",
    "instructions,cycles,L1-dcache-loads,cache-misses,dTLB-load-misses",
    "instructions,cycles,cache-misses",
];
/// Linux gives AMD's Zen no last-level or store events, and its cache-misses are the second level's.
/// These count loads, stores, and demand fills from near or far DRAM. Their names change from one
/// generation to the next and their codes do not (tools/perf/pmu-events/arch/x86/amdzen*).
const ZEN_EVENT_LISTS: [&str; 2] = [
    "instructions,cycles,dTLB-load-misses,\
     cpu/event=0x29,umask=0x01,name='ls_dispatch.ld_dispatch'/,\
     cpu/event=0x29,umask=0x02,name='ls_dispatch.store_dispatch'/,\
     cpu/event=0x43,umask=0x48,name='ls_dmnd_fills_from_sys.dram_io_all'/",
    "instructions,cycles",
];
const FIRST_ZEN_FAMILY: u32 = 0x17;
const PATIENCE_MS: u16 = 10_000;

pub struct Perf(Child);

fn is_readable_soon(pipe: &impl AsFd) -> bool {
    poll(&mut [PollFd::new(pipe.as_fd(), PollFlags::POLLIN)], PATIENCE_MS) != Ok(0)
}

fn event_lists(cpuinfo: &str) -> &'static [&'static str] {
    let family = procfs::field(cpuinfo, "cpu family").and_then(|number| number.parse().ok());
    let is_amd = procfs::field(cpuinfo, "vendor_id") == Some("AuthenticAMD");
    if is_amd && family >= Some(FIRST_ZEN_FAMILY) { &ZEN_EVENT_LISTS } else { &EVENT_LISTS }
}

impl Perf {
    /// Returns once `pid` is being counted.
    pub fn attach(pid: Pid) -> io::Result<Self> {
        let mut result = Err(ErrorKind::Unsupported.into());
        for events in event_lists(&procfs::read("/proc/cpuinfo").unwrap_or_default()) {
            result = Self::start(pid, events);
            if !result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unsupported) {
                break;
            }
        }
        result
    }

    /// perf counts for as long as its own command runs. That command is `cat`: its echo shows that
    /// counting has begun, and closing its input ends it.
    fn start(pid: Pid, events: &str) -> io::Result<Self> {
        let mut command = Command::new("perf");
        command.args(["stat", "-x", ",", "-e", events, "-p", &pid.to_string(), "--", "/bin/cat"]);
        command.env("LC_ALL", "C").env("PERF_CONFIG", "/dev/null").process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // It must outlive a signal to the whole job, to report on the partial run.
        let mut deaf = SigSet::all();
        deaf.remove(Signal::SIGCHLD);
        // SAFETY: setting the mask is one system call.
        unsafe { command.pre_exec(move || Ok(deaf.thread_set_mask()?)) };
        let mut child = command.spawn()?;
        let (Some(input), Some(echo)) = (&mut child.stdin, &mut child.stdout) else {
            return Err(ErrorKind::BrokenPipe.into());
        };
        let _ = input.write_all(b"\n");
        let answered = is_readable_soon(echo);
        if answered && echo.read_exact(&mut [0]).is_ok() {
            return Ok(Self(child));
        }
        let _ = child.kill();
        let _ = child.wait();
        Err(if answered { ErrorKind::Unsupported } else { ErrorKind::TimedOut }.into())
    }

    /// Stops counting, and adds what was counted to `profile`.
    pub fn finish(mut self, profile: &mut Profile) {
        drop(self.0.stdin.take());
        let Some(report) = self.0.stderr.take().filter(is_readable_soon) else {
            let _ = self.0.kill();
            return;
        };
        let text = io::read_to_string(report.take(1 << 20)).unwrap_or_default();
        let _ = self.0.wait();
        let Ok(counted) = import::counters(&text) else { return };
        for (key, value) in counted.totals() {
            if let (Some(place @ None), Some(source)) =
                (profile.total_mut(key), counted.sources.get(key))
            {
                *place = value;
                profile.credit(&[key], source);
            }
        }
    }
}

/// Why nothing was counted. Opening a counter tells; lists of events and settings can mislead.
pub fn obstacle(perf_error: Option<ErrorKind>) -> String {
    let opened =
        open_counter(PERF_TYPE_HARDWARE, PERF_COUNT_HW_INSTRUCTIONS.into(), true, Pid::this());
    let paranoia = procfs::read("/proc/sys/kernel/perf_event_paranoid")
        .and_then(|text| text.trim().parse().ok());
    explain(opened.err().map(|error| error.kind()), perf_error, paranoia)
}

fn explain(
    counter_error: Option<ErrorKind>,
    perf_error: Option<ErrorKind>,
    paranoia: Option<i32>,
) -> String {
    let absent = perf_error == Some(ErrorKind::NotFound);
    match (counter_error, paranoia) {
        (Some(ErrorKind::PermissionDenied), Some(level @ 3..)) => {
            format!("perf_event_paranoid is {level}; 2 would allow them")
        }
        (Some(ErrorKind::PermissionDenied), _) => {
            "a security policy forbids perf_event_open".into()
        }
        (Some(_), _) if absent => "this machine exposes none, and perf is not on PATH".into(),
        (Some(_), _) => "this machine exposes none".into(),
        (None, _) if absent => "perf is not on PATH".into(),
        (None, _) => "perf counted nothing; try `perf stat true`".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zen_is_asked_for_dram_fills_under_names_that_are_read_back() {
        let lists = |vendor| event_lists(&format!("vendor_id\t: {vendor}\ncpu family\t: 25\n"));
        assert!(lists("GenuineIntel")[0].contains("LLC-load-misses"));
        assert!(lists("AuthenticAMD").iter().all(|list| !list.contains("cache-misses")));
        let names = lists("AuthenticAMD")[0].split('\'').skip(1).step_by(2);
        let rows: Vec<_> = names.map(|name| format!("7,,{name},1,100.00,,")).collect();
        let counted = import::counters(&rows.join("\n")).unwrap();
        assert_eq!([counted.loads, counted.stores, counted.llc_misses], [Some(7); 3]);
    }

    #[test]
    fn permissions_are_blamed_only_when_they_are_at_fault() {
        let (denied, missing) = (Some(ErrorKind::PermissionDenied), Some(ErrorKind::NotFound));
        assert!(explain(denied, None, Some(4)).contains("perf_event_paranoid is 4"));
        assert!(explain(denied, None, Some(2)).contains("security policy"));
        assert_eq!(explain(missing, None, Some(4)), "this machine exposes none");
        assert_eq!(explain(None, missing, Some(2)), "perf is not on PATH");
    }
}
