//! An archive in an age file. age does not say who wrote a file, so each has a fingerprint that
//! travels under a signature.

use std::io::{self, BufReader, Read, Write};
use std::path::Path;
use std::thread;

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::archive::{self, BUFFER_BYTES, Fault, Item};
use crate::bytes::{Bytes, Digest, digest};
use crate::keys::{Identity, Recipient};
use crate::pipe;

/// More than age's header, which fixes the key of every later chunk.
const HEAD_BYTES: usize = 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fingerprint {
    pub bytes: u64,
    /// Of the file's start. It is checked first, so nothing forged is ever parsed or unpacked.
    pub head: Digest,
    pub whole: Digest,
}

/// Takes the fingerprint of what passes through it.
struct Tap<T> {
    stream: T,
    head: Vec<u8>,
    hasher: blake3::Hasher,
}

impl<T> Tap<T> {
    fn new(stream: T) -> Self {
        Self { stream, head: Vec::new(), hasher: blake3::Hasher::new() }
    }

    fn see(&mut self, bytes: &[u8]) {
        self.head.extend(bytes.iter().take(HEAD_BYTES - self.head.len()));
        self.hasher.update(bytes);
    }

    fn fingerprint(&self) -> Fingerprint {
        let whole = Bytes(self.hasher.finalize().into());
        Fingerprint { bytes: self.hasher.count(), head: digest(&self.head), whole }
    }
}

impl<W: Write> Write for Tap<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.write(bytes).inspect(|&count| self.see(&bytes[..count]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.stream.flush()
    }
}

impl<R: Read> Read for Tap<R> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.stream.read(bytes).inspect(|&count| self.see(&bytes[..count]))
    }
}

pub fn seal(
    out: impl Write + Send,
    to: &Recipient,
    note: &impl Serialize,
    items: impl Iterator<Item = Result<Item>>,
) -> Result<Fingerprint> {
    let mut tap = Tap::new(out);
    let encryptor = age::Encryptor::with_recipients(std::iter::once(to as &dyn age::Recipient))?;
    let (writer, reader) = pipe::new();
    let mut stored = Ok(());
    let packed = thread::scope(|scope| {
        scope.spawn(|| stored = pipe::copy(reader, &mut tap));
        let mut stream = encryptor.wrap_output(writer)?;
        archive::pack(&mut stream, note, items)?;
        anyhow::Ok(stream.finish().map(drop)?)
    });
    // If storing failed, packing knows only of a broken pipe.
    stored?;
    packed?;
    Ok(tap.fingerprint())
}

/// Reads `expected.bytes` of `input`. After a fault, `folder` may hold a genuine but partial copy.
pub fn open<T: DeserializeOwned>(
    input: impl Read + Send,
    expected: &Fingerprint,
    key: &Identity,
    folder: &Path,
) -> Result<T, Fault> {
    let mut input = input.take(expected.bytes);
    let mut head = Vec::new();
    input.by_ref().take(HEAD_BYTES as u64).read_to_end(&mut head)?;
    if digest(&head) != expected.head {
        return Err(Fault::Altered);
    }
    let mut tap = Tap::new(head.chain(input));
    let (writer, reader) = pipe::new();
    let note = thread::scope(|scope| {
        // A failed read cuts the stream short, which age and the fingerprint both notice.
        scope.spawn(|| drop(pipe::copy(BufReader::with_capacity(BUFFER_BYTES, &mut tap), writer)));
        let mut stream = age::Decryptor::new_buffered(reader)
            .and_then(|file| file.decrypt(std::iter::once(key as &dyn age::Identity)))
            .map_err(|_| Fault::Altered)?;
        let note = archive::unpack(&mut stream, folder)?;
        io::copy(&mut stream, &mut io::sink())?;
        Ok::<_, Fault>(note)
    })?;
    if tap.fingerprint() == *expected { Ok(note) } else { Err(Fault::Altered) }
}
