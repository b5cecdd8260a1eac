//! A step's streams: input copied to every task, and output gathered line by line.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::process::{ChildStdin, Command, Stdio};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};
use teesched_protocol::CHUNK_BYTES;

use super::{Step, variable};

/// Connects one task's streams. Returns the threads that gather its output.
pub fn connect(
    step: &Step,
    task: u32,
    command: &mut Command,
) -> Result<Vec<JoinHandle<io::Result<()>>>> {
    let options = &step.options;
    let only_reader = options.input.as_ref().and_then(|name| name.to_str()?.parse::<u32>().ok());
    command.stdin(match options.input.as_deref() {
        _ if only_reader == Some(task) => Stdio::inherit(),
        Some(name) if name == "none" || only_reader.is_some() => Stdio::null(),
        Some(name) if name != "all" => open(step, task, name, File::options().read(true))?.into(),
        _ if step.tasks == 1 => Stdio::inherit(),
        _ => Stdio::piped(),
    });

    let named = |name| open(step, task, name, File::options().create(true).append(true));
    let stdout = match options.output.as_deref() {
        Some(name) if name != "all" => named(name)?,
        _ => io::stdout().as_fd().try_clone_to_owned()?.into(),
    };
    let stderr = match options.error.as_deref().or(options.output.as_deref()) {
        Some(name) if name != "all" => named(name)?,
        _ => io::stderr().as_fd().try_clone_to_owned()?.into(),
    };
    if step.tasks == 1 && !options.label {
        command.stdout(stdout).stderr(stderr);
        return Ok(Vec::new());
    }
    let width = (step.tasks - 1).to_string().len();
    let label = if options.label { format!("{task:width$}: ") } else { String::new() };
    let ((from_stdout, to_stdout), (from_stderr, to_stderr)) = (os_pipe::pipe()?, os_pipe::pipe()?);
    command.stdout(to_stdout).stderr(to_stderr);
    Ok(vec![gather(from_stdout, stdout, label.clone()), gather(from_stderr, stderr, label)])
}

/// Empties the step's output files before any task starts, since tasks may share one.
pub fn truncate_outputs(step: &Step) -> Result<()> {
    let options = &step.options;
    let mode = options.open_mode.clone().or_else(|| variable("SLURM_OPEN_MODE"));
    if mode.is_some_and(|mode| mode.starts_with('a')) {
        return Ok(());
    }
    for name in options.output.iter().chain(&options.error).filter(|name| *name != "all") {
        for task in 0..step.tasks {
            open(step, task, name, File::options().create(true).write(true).truncate(true))?;
        }
    }
    Ok(())
}

/// Copies stdin to each task that still reads it.
pub fn broadcast(mut tasks: Vec<ChildStdin>) {
    thread::spawn(move || {
        let mut chunk = vec![0; CHUNK_BYTES];
        while !tasks.is_empty() {
            let Ok(count @ 1..) = io::stdin().read(&mut chunk) else { break };
            tasks.retain_mut(|task| task.write_all(&chunk[..count]).is_ok());
        }
    });
}

fn gather(from: os_pipe::PipeReader, mut to: File, label: String) -> JoinHandle<io::Result<()>> {
    thread::spawn(move || {
        let mut from = BufReader::new(from);
        loop {
            let mut line = label.clone().into_bytes();
            if from.by_ref().take(CHUNK_BYTES as u64).read_until(b'\n', &mut line)? == 0 {
                return Ok(());
            }
            match to.write_all(&line) {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(()),
                written => written?,
            }
        }
    })
}

fn open(step: &Step, task: u32, pattern: &OsStr, how: &std::fs::OpenOptions) -> Result<File> {
    let name = if pattern == "none" { "/dev/null".into() } else { expand(pattern, step.id, task) };
    how.open(&name).with_context(|| format!("cannot open {}", name.to_string_lossy()))
}

/// Fills in a file name pattern, as srun(1) defines it.
fn expand(pattern: &OsStr, step: u32, task: u32) -> OsString {
    let mut name = Vec::new();
    let mut rest = pattern.as_encoded_bytes();
    while let Some((&byte, after)) = rest.split_first() {
        let digits = after.iter().take_while(|b| b.is_ascii_digit()).count();
        let field = after.get(digits).filter(|_| byte == b'%').and_then(|c| field(*c, step, task));
        if let Some(value) = field {
            let width = String::from_utf8_lossy(&after[..digits]).parse().unwrap_or(0).min(10);
            let width = if value.parse::<u64>().is_ok() { width } else { 0 };
            name.extend(format!("{value:0>width$}").bytes());
            rest = &after[digits + 1..];
        } else {
            name.push(byte);
            rest = after;
        }
    }
    OsString::from_vec(name)
}

fn field(letter: u8, step: u32, task: u32) -> Option<String> {
    let job = || variable::<String>("SLURM_JOB_ID");
    match letter {
        b'%' => Some("%".into()),
        b'A' => variable("SLURM_ARRAY_JOB_ID").or_else(job),
        b'a' => variable("SLURM_ARRAY_TASK_ID"),
        b'J' => job().map(|job| format!("{job}.{step}")),
        b'j' => job(),
        b'N' => variable("SLURMD_NODENAME"),
        b'n' => Some("0".into()),
        b's' => Some(step.to_string()),
        b't' => Some(task.to_string()),
        b'u' => variable("SLURM_JOB_USER"),
        b'x' => variable("SLURM_JOB_NAME"),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_are_filled_in_and_padded() {
        assert_eq!(expand(OsStr::new("out-%s-%3t%%.%q%"), 4, 12), "out-4-012%.%q%");
    }
}
