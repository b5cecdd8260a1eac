//! Several files as one read-only disk for QEMU, since a guest has room for only a few devices.
//! It speaks NBD with the old handshake (doc/proto.md of the Network Block Device project).

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::thread;

const GREETING: &[u8] = b"NBDMAGIC\0\0\x42\x02\x81\x86\x12\x53";
/// It has flags, and is read-only.
const FLAGS: u32 = 0b11;
/// A request's magic number, no flags, and the command.
const READ: [u8; 8] = [0x25, 0x60, 0x95, 0x13, 0, 0, 0, 0];
const REPLY: [u8; 4] = [0x67, 0x44, 0x66, 0x98];
const MAX_READ_BYTES: u32 = 32 << 20;
/// A network file system is fast only with several reads at once.
const THREADS: usize = 4;

struct Server {
    /// Each with the byte at which it starts.
    files: Vec<(u64, File)>,
    requests: Mutex<UnixStream>,
    replies: Mutex<UnixStream>,
}

/// Returns QEMU's end. The server ends when that is closed.
pub fn serve(files: Vec<File>) -> io::Result<UnixStream> {
    let (mut placed, mut size) = (Vec::new(), 0);
    for file in files {
        let start = size;
        size += file.metadata()?.len();
        placed.push((start, file));
    }
    let (mut own, theirs) = UnixStream::pair()?;
    own.write_all(&[GREETING, &size.to_be_bytes(), &FLAGS.to_be_bytes(), &[0; 124]].concat())?;
    let (requests, replies) = (own.try_clone()?.into(), own.try_clone()?.into());
    let server = Arc::new(Server { files: placed, requests, replies });
    for _ in 0..THREADS {
        let (server, own) = (Arc::clone(&server), own.try_clone()?);
        thread::spawn(move || {
            while server.answer().is_some() {}
            own.shutdown(Shutdown::Both)
        });
    }
    Ok(theirs)
}

impl Server {
    fn answer(&self) -> Option<()> {
        let mut request = [0; 28];
        self.requests.lock().ok()?.read_exact(&mut request).ok()?;
        let (cookie, rest) = request.strip_prefix(&READ)?.split_at(8);
        let at = u64::from_be_bytes(*rest.first_chunk()?);
        let length =
            Some(u32::from_be_bytes(*rest.last_chunk()?)).filter(|n| *n <= MAX_READ_BYTES)?;
        let mut content = vec![0; length as usize];
        let (error, content) = match self.read(at, &mut content) {
            Some(()) => (0, &content[..]),
            None => (libc::EIO, &[][..]),
        };
        let mut replies = self.replies.lock().ok()?;
        replies.write_all(&[&REPLY, &error.to_be_bytes(), cookie].concat()).ok()?;
        replies.write_all(content).ok()
    }

    fn read(&self, mut at: u64, mut content: &mut [u8]) -> Option<()> {
        while !content.is_empty() {
            let place = self.files.partition_point(|(start, _)| *start <= at).checked_sub(1)?;
            let (start, file) = &self.files[place];
            let count = file.read_at(content, at - start).ok().filter(|count| *count > 0)?;
            (at, content) = (at + count as u64, &mut content[count..]);
        }
        Some(())
    }
}
