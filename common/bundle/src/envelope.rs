//! An archive in an age file. age does not say who wrote a file, so each has a fingerprint that
//! travels under a signature.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;
use std::thread;

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::archive::{self, BUFFER_BYTES, Fault, Item};
use crate::bytes::{Bytes, Digest, digest};
use crate::keys::{Identity, Recipient};
use crate::pipe;

/// More than age's header for a few recipients. That fixes the key of every later chunk.
const HEAD_BYTES: usize = 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fingerprint {
    pub bytes: u64,
    /// Of the file's start. It is checked first, so that nothing is parsed which the host forged.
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

struct Counted<W>(W, u64);

impl<W: Write> Write for Counted<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|&count| self.1 += count as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

pub fn seal(
    out: impl Write + Send,
    to: &Recipient,
    note: &impl Serialize,
    items: impl Iterator<Item = Result<Item>>,
) -> Result<Fingerprint> {
    seal_padded(out, std::slice::from_ref(to), note, items, 1)
}

/// The archive is filled up to a multiple of `unit` bytes, so that its size tells less.
pub fn seal_padded(
    out: impl Write + Send,
    to: &[Recipient],
    note: &impl Serialize,
    items: impl Iterator<Item = Result<Item>>,
    unit: u64,
) -> Result<Fingerprint> {
    let mut tap = Tap::new(out);
    let encryptor = age::Encryptor::with_recipients(to.iter().map(|to| to as &dyn age::Recipient))?;
    let (writer, reader) = pipe::new();
    let mut stored = Ok(());
    let packed = thread::scope(|scope| {
        scope.spawn(|| stored = pipe::copy(reader, &mut tap));
        let mut counted = Counted(encryptor.wrap_output(writer)?, 0);
        archive::pack(&mut counted, note, items)?;
        let Counted(mut stream, bytes) = counted;
        io::copy(&mut io::repeat(0).take(bytes.next_multiple_of(unit) - bytes), &mut stream)?;
        anyhow::Ok(stream.finish().map(drop)?)
    });
    // If storing failed, packing knows only of a broken pipe.
    stored?;
    packed?;
    Ok(tap.fingerprint())
}

fn with_head_checked<R: Read>(
    input: R,
    expected: &Fingerprint,
) -> Result<impl Read + use<R>, Fault> {
    let mut input = input.take(expected.bytes);
    let mut head = Vec::new();
    input.by_ref().take(HEAD_BYTES as u64).read_to_end(&mut head)?;
    if digest(&head) != expected.head {
        return Err(Fault::Altered);
    }
    Ok(io::Cursor::new(head).chain(input))
}

fn decrypted(input: impl BufRead, key: &Identity) -> Result<impl Read, Fault> {
    age::Decryptor::new_buffered(input)
        .and_then(|file| file.decrypt(std::iter::once(key as &dyn age::Identity)))
        .map_err(|_| Fault::Altered)
}

/// Reads all of it, and decrypts nothing.
pub fn is_whole(input: impl Read, expected: &Fingerprint) -> bool {
    let mut tap = Tap::new(input);
    io::copy(&mut tap, &mut io::sink()).is_ok() && tap.fingerprint() == *expected
}

/// Reads no more than the note, and so says nothing of the rest.
pub fn note<T: DeserializeOwned>(
    input: impl Read,
    expected: &Fingerprint,
    key: &Identity,
) -> Result<T, Fault> {
    archive::note(decrypted(BufReader::new(with_head_checked(input, expected)?), key)?)
}

/// Reads `expected.bytes` of `input`. After a fault, `folder` may hold a partial copy, which
/// another recipient could have forged.
pub fn open<T: DeserializeOwned>(
    input: impl Read + Send,
    expected: &Fingerprint,
    key: &Identity,
    folder: &Path,
) -> Result<T, Fault> {
    let mut tap = Tap::new(with_head_checked(input, expected)?);
    let (writer, reader) = pipe::new();
    let note = thread::scope(|scope| {
        // A failed read cuts the stream short, which age and the fingerprint both notice.
        scope.spawn(|| drop(pipe::copy(BufReader::with_capacity(BUFFER_BYTES, &mut tap), writer)));
        let mut stream = decrypted(reader, key)?;
        let note = archive::unpack(&mut stream, folder)?;
        io::copy(&mut stream, &mut io::sink())?;
        Ok::<_, Fault>(note)
    })?;
    if tap.fingerprint() == *expected { Ok(note) } else { Err(Fault::Altered) }
}
