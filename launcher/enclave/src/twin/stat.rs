//! A process's `stat` and `statm` in `/proc`, where Gramine has zeros, its own ids, and all mapped
//! memory as resident.

use std::os::fd::{IntoRawFd, RawFd};

use nix::errno::Errno;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::uio::pwrite;
use teesched_common::procfs::{STATE, stat_field};

use super::Twin;
use crate::descriptors::Kind;
use crate::wire::TICK_NS;

/// Linux cuts a program's name to this.
const NAME_BYTES: usize = 15;

impl Twin {
    /// Opens a corrected copy of Gramine's text. `thread` is 0 for the whole process.
    pub(super) fn open_stat(
        &mut self,
        thread: i64,
        text: &[u8],
        number: RawFd,
    ) -> nix::Result<i64> {
        let text = self.corrected(thread, &String::from_utf8_lossy(text)).ok_or(Errno::ENOENT)?;
        self.files.make_next(number)?;
        let file = memfd_create(c"stat", MFdFlags::empty())?;
        pwrite(&file, text.as_bytes(), 0)?;
        self.files.insert(file.into_raw_fd(), Kind::Stored);
        Ok(number.into())
    }

    /// Fields are numbered as in proc_pid_stat(5).
    fn corrected(&mut self, thread: i64, text: &str) -> Option<String> {
        let on_node = self.meter.stat()?;
        let resident = if self.meter.sees_memory { stat_field(&on_node, 24)? } else { 0 };
        let Some((_, rest)) = text.rsplit_once(") ") else {
            // statm
            let (size, rest) = text.split_once(' ')?;
            return Some(format!("{size} {resident} {}", rest.split_once(' ')?.1));
        };
        let [own, children] = self.meter.read(thread).ok()?;
        let shown = |id: i64| if id > 0 { id + self.id_offset } else { id };
        let mut fields: Vec<_> = rest.split(' ').map(String::from).collect();
        for (number, figure) in [
            (4, shown(stat_field(text, 4)?)),
            (5, shown(stat_field(text, 5)?)),
            (6, shown(stat_field(text, 6)?)),
            (10, own.minor_faults),
            (11, children.minor_faults),
            (12, own.major_faults),
            (13, children.major_faults),
            (14, own.user_ns / TICK_NS),
            (15, own.system_ns / TICK_NS),
            (16, children.user_ns / TICK_NS),
            (17, children.system_ns / TICK_NS),
            (22, stat_field(&on_node, 22)?),
            (24, resident),
        ] {
            *fields.get_mut(number - STATE)? = figure.to_string();
        }
        let id = shown(if thread == 0 { self.pid } else { thread });
        let name = self.program.file_name()?.to_string_lossy();
        Some(format!("{id} ({name:.NAME_BYTES$}) {}", fields.join(" ")))
    }
}
