//! What QEMU, the file server and the guest's kernel have said.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use teesched_common::files::{self, Durability};

const LINE_BYTES: u64 = 400;
/// A guest can write without end, so only this many of its first lines and of its last are kept.
const KEPT_LINES: usize = 2000;
const GAP: &str = "[lines left out]";
/// OVMF says this when it has refused the kernel, and then waits for a key.
const GIVES_UP: &str = "No bootable option";
/// Our own firmware halts after a line that starts with one of these.
const HALTS: [&str; 2] = ["teesched-firmware: ", "ASSERT ["];
/// Words of the lines that name a cause, the most telling first.
const CAUSES: [&str; 8] = [
    GIVES_UP,
    HALTS[0],
    HALTS[1],
    teesched_files::MARK,
    "teesched-init: ",
    "Kernel panic",
    "KVM",
    "qemu",
];

pub struct Console {
    lines: Arc<Mutex<VecDeque<String>>>,
    reader: JoinHandle<()>,
}

impl Console {
    /// `stuck` is called, from another thread, if the firmware will never start the kernel.
    pub fn watch(stream: impl Read + Send + 'static, stuck: impl Fn() + Send + 'static) -> Self {
        let lines = Arc::<Mutex<VecDeque<String>>>::default();
        let kept = Arc::clone(&lines);
        let reader = thread::spawn(move || {
            let (mut stream, mut bytes) = (BufReader::new(stream), Vec::new());
            while let Ok(1..) = stream.by_ref().take(LINE_BYTES).read_until(b'\n', &mut bytes) {
                let line = plain(&String::from_utf8_lossy(&std::mem::take(&mut bytes)));
                let gives_up = line.starts_with("BdsDxe: ") && line.contains(GIVES_UP)
                    || HALTS.iter().any(|mark| line.starts_with(mark));
                let mut kept = kept.lock().unwrap_or_else(PoisonError::into_inner);
                if kept.len() > 2 * KEPT_LINES {
                    kept.remove(KEPT_LINES);
                    kept[KEPT_LINES] = GAP.into();
                }
                kept.extend(Some(line).filter(|line| !line.is_empty()));
                if gives_up {
                    stuck();
                }
            }
        });
        Self { lines, reader }
    }

    /// Waits for the last lines, but not for all of a large guest's memory to be freed.
    pub fn drain(&self) {
        let began = Instant::now();
        while !self.reader.is_finished() && began.elapsed() < Duration::from_secs(2) {
            thread::sleep(Duration::from_millis(5));
        }
    }

    fn lines(&self) -> Vec<String> {
        self.lines.lock().unwrap_or_else(PoisonError::into_inner).iter().cloned().collect()
    }

    /// The line that best says why the guest has stopped.
    pub fn cause(&self) -> Option<String> {
        let mut lines = self.lines();
        lines.retain(|line| !line.contains("warning: "));
        let telling = CAUSES.iter().find_map(|mark| lines.iter().find(|line| line.contains(mark)));
        let line = telling.or(lines.last())?;
        Some(if line.contains(GIVES_UP) {
            "the firmware refused the kernel; set `qemu.firmware` to one without Secure Boot".into()
        } else {
            line.clone()
        })
    }

    /// QEMU's own last messages, which start with its name.
    pub fn last_from_qemu(&self) -> String {
        let mut lines = self.lines();
        lines.retain(|line| line.starts_with("qemu"));
        lines[lines.len().saturating_sub(3)..].join("; ")
    }

    /// Keeps it for the user, unless it is no more than its [`Self::cause`]. Says where it is.
    pub fn keep(&self) -> Option<String> {
        let lines = Some(self.lines()).filter(|lines| lines.len() > 1)?;
        let text = lines.join("\n");
        Some(match save(&text) {
            Ok(path) => format!("the whole console is in {}", path.display()),
            Err(_) => format!("the whole console follows\n{text}"),
        })
    }
}

fn save(text: &str) -> Result<PathBuf> {
    let folder = files::user_data_dir()?.join("consoles");
    files::make_private_dir(&folder, "set XDG_DATA_HOME to a writable directory")?;
    let now = SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs();
    let node = nix::unistd::gethostname()?;
    let path = folder.join(format!("{}-{now}-{}.log", node.to_string_lossy(), std::process::id()));
    files::write_atomic(&path, format!("{text}\n").as_bytes(), 0o600, Durability::Cached)?;
    Ok(path)
}

/// Without control characters, or the sequences with which firmware draws its screen.
fn plain(line: &str) -> String {
    let mut parts = line.split("\x1b[");
    let start = parts.next().unwrap_or_default();
    let after_command = |part| {
        str::split_once(part, |c: char| c.is_ascii_alphabetic()).map_or("", |(_, rest)| rest)
    };
    let text: String = [start].into_iter().chain(parts.map(after_command)).collect();
    text.replace(char::is_control, "").trim().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn heard(text: String) -> Console {
        let console = Console::watch(std::io::Cursor::new(text), || {});
        console.drain();
        console
    }

    #[test]
    fn the_first_error_is_the_cause_however_much_follows() {
        let start = "qemu: warning: old\n\x1b[2J\x1b[01;01H\r\n\x1b[=3hqemu: CPUID is wrong\r\n";
        let console = heard(format!("{start}{}end\n", "qemu: more\n".repeat(9000)));
        assert_eq!(console.cause().unwrap(), "qemu: CPUID is wrong");
        let lines = console.lines();
        assert_eq!((lines.len(), lines[KEPT_LINES].as_str()), (2 * KEPT_LINES + 1, GAP));
        assert_eq!(lines.last().unwrap(), "end");
    }
}
