//! A reproducible initramfs (Documentation/driver-api/early-userspace in Linux).

use std::collections::BTreeMap;

const FOLDER: usize = 0o040_755;
const PROGRAM: usize = 0o100_755;

/// A newc archive in which everything is root's, executable, and dated 1970. Parents come first.
pub fn archive(folders: &[String], files: &BTreeMap<String, Vec<u8>>) -> Vec<u8> {
    let folders = folders.iter().map(|name| (name.as_str(), FOLDER, &[][..]));
    let files = files.iter().map(|(name, content)| (name.as_str(), PROGRAM, &content[..]));
    let entries = folders.chain(files).chain([("TRAILER!!!", 0, &[][..])]);
    let mut out = Vec::new();
    for (inode, (name, mode, content)) in entries.enumerate() {
        let fields = [inode, mode, 0, 0, 1, 0, content.len(), 0, 0, 0, 0, name.len() + 1, 0];
        let header = format!("070701{}{name}\0", fields.map(|n| format!("{n:08x}")).concat());
        for part in [header.as_bytes(), content] {
            out.extend(part);
            out.resize(out.len().next_multiple_of(4), 0);
        }
    }
    out
}
