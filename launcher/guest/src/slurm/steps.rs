//! Init's part in the steps that `srun` starts: it numbers them, and finds them for signals.

use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, chown};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use teesched_protocol::{Spec, ToHost};

use super::srun;
use crate::port::Port;

pub fn running_sruns() -> Vec<i32> {
    let is_srun =
        |process: &Path| process.join("exe").read_link().is_ok_and(|p| p.ends_with("srun"));
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    processes
        .filter(|entry| is_srun(&entry.path()))
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect()
}

/// Numbers the job's steps, and holds the first until the launcher is ready to relay their signals.
pub fn listen(spec: &Spec, port: &'static Port) -> io::Result<Sender<()>> {
    DirBuilder::new().mode(0o700).create(srun::STATE)?;
    let listener = UnixListener::bind(srun::SOCKET)?;
    for path in [srun::STATE, srun::SOCKET] {
        chown(path, Some(spec.uid), Some(spec.gid))?;
    }
    let (sender, go_ahead): (_, Receiver<()>) = mpsc::channel();
    thread::spawn(move || {
        for (step, mut caller) in listener.incoming().flatten().enumerate() {
            if step == 0 {
                port.send(&ToHost::StepStarting);
                let _ = go_ahead.recv();
            }
            let _ = write!(caller, "{step}");
        }
    });
    Ok(sender)
}
