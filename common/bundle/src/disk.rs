//! A read-only disk: a file system, perhaps encrypted for dm-crypt, and then dm-verity's tree over
//! what is stored (Documentation/admin-guide/device-mapper in Linux).
//!
//! It is made in one pass, so that no plaintext is ever stored, and so that a guest can make one.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{iter, thread};

use ctr::cipher::{KeyIvInit, StreamCipher};
use serde::{Deserialize, Serialize};

use crate::bytes::Bytes;

pub const BLOCK_BYTES: u64 = 4096;
const BLOCK: usize = BLOCK_BYTES as usize;
/// The hashes in one block of the tree.
const FAN: u64 = 128;
const MAX_THREADS: usize = 4;
/// dm-crypt's name for what [`encrypt`] does. A key must never encrypt a second disk.
pub const CIPHER: &str = "capi:ctr(aes)-plain64";

pub type Key = Bytes<32>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Disk {
    /// Of the file system. There are at least two, since one would have no tree.
    pub blocks: u32,
    /// The tree's SHA-256 root.
    pub hash: Bytes<32>,
}

/// The number of blocks in each level of the tree, from the leaves to the top.
fn levels(blocks: u32) -> Vec<u64> {
    let above = |count: &u64| (*count > 1).then(|| count.div_ceil(FAN));
    iter::successors(Some(blocks.into()), above).skip(1).collect()
}

fn sha256(block: &[u8]) -> [u8; 32] {
    let hash = ring::digest::digest(&ring::digest::SHA256, block);
    std::array::from_fn(|index| hash.as_ref()[index])
}

impl Disk {
    /// With its tree.
    pub fn bytes(&self) -> u64 {
        (u64::from(self.blocks) + levels(self.blocks).iter().sum::<u64>()) * BLOCK_BYTES
    }

    /// Whether `file` seems to have it from byte `at` on. Only the top of the tree is read.
    pub fn is_in(&self, file: &File, at: u64) -> bool {
        let mut top = [0; BLOCK];
        file.read_exact_at(&mut top, at + u64::from(self.blocks) * BLOCK_BYTES).is_ok()
            && sha256(&top) == self.hash.0
    }

    /// Whether `file` starts with its file system, all of which is read.
    pub fn is_whole_in(&self, file: &File) -> bool {
        write(file, self.blocks, None, |_, _| Ok(())).is_ok_and(|found| found == *self)
    }
}

fn encrypt(key: &Key, first: u64, blocks: &mut [u8]) {
    for (number, block) in (first..).zip(blocks.chunks_mut(BLOCK)) {
        let start = u128::from(number).to_le_bytes();
        ctr::Ctr32BE::<aes::Aes256>::new(&key.0.into(), &start.into()).apply_keystream(block);
    }
}

/// The levels above the leaves. Only blocks that still lack a hash are held.
struct Tree {
    blocks: u32,
    levels: Vec<u64>,
    /// By level and index, each with the number of hashes that it has.
    open: HashMap<(usize, u64), (Vec<u8>, u64)>,
    root: [u8; 32],
}

impl Tree {
    /// Takes a finished block of the tree. The top level is stored first.
    fn add(
        &mut self,
        (level, index): (usize, u64),
        block: &[u8],
        store: &impl Fn(u64, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let before = u64::from(self.blocks) + self.levels[level + 1..].iter().sum::<u64>();
        store((before + index) * BLOCK_BYTES, block)?;
        if level + 1 == self.levels.len() {
            self.root = sha256(block);
            return Ok(());
        }
        let place = (level + 1, index / FAN);
        let (mut parent, count) = self.open.remove(&place).unwrap_or((vec![0; BLOCK], 0));
        parent[(index % FAN) as usize * 32..][..32].copy_from_slice(&sha256(block));
        if count + 1 == FAN.min(self.levels[level] - place.1 * FAN) {
            return self.add(place, &parent, store);
        }
        self.open.insert(place, (parent, count + 1));
        Ok(())
    }
}

fn hold<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Reads so many blocks of a file system. `store` gets each piece of the disk and the byte at which
/// it belongs, in no order and from several threads.
pub fn write(
    source: impl Read + Send,
    blocks: u32,
    key: Option<&Key>,
    store: impl Fn(u64, &[u8]) -> io::Result<()> + Sync,
) -> io::Result<Disk> {
    let levels = levels(blocks);
    let leaves = *levels.first().ok_or(io::ErrorKind::InvalidInput)?;
    let source = Mutex::new((source, 0..leaves));
    let tree = Mutex::new(Tree { blocks, levels, open: HashMap::new(), root: [0; 32] });
    let work = || -> io::Result<()> {
        let mut buffer = vec![0; FAN as usize * BLOCK];
        loop {
            let mut source = hold(&source);
            let Some(leaf) = source.1.next() else { return Ok(()) };
            let first = leaf * FAN;
            let piece = &mut buffer[..FAN.min(u64::from(blocks) - first) as usize * BLOCK];
            source.0.read_exact(piece).inspect_err(|_| source.1 = 0..0)?;
            drop(source);
            if let Some(key) = key {
                encrypt(key, first, piece);
            }
            let mut hashes: Vec<u8> = piece.chunks(BLOCK).flat_map(sha256).collect();
            hashes.resize(BLOCK, 0);
            store(first * BLOCK_BYTES, piece)?;
            hold(&tree).add((0, leaf), &hashes, &store)?;
        }
    };
    let count = thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    thread::scope(|scope| {
        let start = |_| scope.spawn(|| work().inspect_err(|_| hold(&source).1 = 0..0));
        let threads: Vec<_> = (0..count).map(start).collect();
        threads.into_iter().try_for_each(|one| one.join().or(Err(io::ErrorKind::Other))?)
    })?;
    let hash = Bytes(hold(&tree).root);
    Ok(Disk { blocks, hash })
}
