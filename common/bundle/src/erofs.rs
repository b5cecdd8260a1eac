//! The file system of a data set: EROFS with no compression (fs/erofs/erofs_fs.h in Linux), as a
//! stream. mkfs.erofs and mksquashfs can only write a file, which would be plaintext.
//!
//! After the superblock come the inodes, and then the content of each, from a new block on.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::archive::Item;
use crate::disk::BLOCK_BYTES;
use crate::root::USER;

const MAGIC: u32 = 0xe0f5_e1e2;
const BLOCK: usize = BLOCK_BYTES as usize;
const SUPERBLOCK_AT: usize = 1024;
const INODES_AT: usize = SUPERBLOCK_AT + 128;
const INODE_BYTES: usize = 64;
const ENTRY_BYTES: usize = 12;

/// The number by which directories name the item of this index.
fn nid(index: usize) -> u64 {
    (INODES_AT + index * INODE_BYTES) as u64 / 32
}

/// The blocks of a directory. `entries` are names, and the indices of their items.
fn directory(mut entries: Vec<(&[u8], usize)>, items: &[Item]) -> Vec<u8> {
    entries.sort_unstable();
    let (mut blocks, mut rest) = (Vec::new(), &entries[..]);
    while !rest.is_empty() {
        let mut used = 0;
        let fits = |(name, _): &&(&[u8], usize)| {
            used += ENTRY_BYTES + name.len();
            used <= BLOCK
        };
        let (own, later) = rest.split_at(rest.iter().take_while(fits).count());
        let mut name_at = own.len() * ENTRY_BYTES;
        for (name, index) in own {
            let it = &items[*index].metadata;
            let kind = if it.is_dir() {
                2
            } else if it.is_symlink() {
                7
            } else {
                1
            };
            blocks.extend(nid(*index).to_le_bytes());
            blocks.extend((name_at as u16).to_le_bytes());
            blocks.extend([kind, 0]);
            name_at += name.len();
        }
        blocks.extend(own.iter().flat_map(|(name, _)| *name));
        blocks.resize(blocks.len().next_multiple_of(BLOCK), 0);
        rest = later;
    }
    blocks
}

/// The script's user owns it, and can read it.
fn inode(index: usize, item: &Item, bytes: u64, first_block: u32, links: u32) -> Vec<u8> {
    let it = &item.metadata;
    let mode = it.mode() & 0o170_777 | if it.is_dir() { 0o500 } else { 0o400 };
    let fields: [&[u8]; 12] = [
        // The long form, with plain blocks and no attributes.
        &[1, 0, 0, 0],
        &mode.to_le_bytes(),
        &bytes.to_le_bytes(),
        &first_block.to_le_bytes(),
        &(index as u32).to_le_bytes(),
        &USER.to_le_bytes(),
        &USER.to_le_bytes(),
        &it.mtime().to_le_bytes(),
        &(it.mtime_nsec() as u32).to_le_bytes(),
        &links.to_le_bytes(),
        &[0; 8],
        &[0; 8],
    ];
    fields.concat()
}

fn superblock(inodes: usize, blocks: u32) -> Vec<u8> {
    let fields: [&[u8]; 7] = [
        &MAGIC.to_le_bytes(),
        // No checksum and no features.
        &[0; 8],
        &[BLOCK_BYTES.ilog2() as u8, 0],
        &(nid(0) as u16).to_le_bytes(),
        &(inodes as u64).to_le_bytes(),
        // No time of building.
        &[0; 12],
        &blocks.to_le_bytes(),
    ];
    fields.concat()
}

type Stream<'a> = Box<dyn Read + Send + 'a>;

/// `items` has the top first, and any other directory before what is in it. Returns the file system,
/// and its number of blocks.
pub fn stream(items: &[Item]) -> Result<(impl Read + Send, u32)> {
    let mut folders: HashMap<&Path, Vec<(&[u8], usize)>> = HashMap::new();
    for (index, item) in items.iter().enumerate() {
        let mut parent = index;
        if index > 0 {
            let siblings = item.name.parent().and_then(|folder| folders.get_mut(folder));
            let siblings = siblings.context("a file is listed before its directory")?;
            let name = item.name.file_name().unwrap_or_default().as_bytes();
            ensure!(name.len() < 256, "{} has too long a name; shorten it", item.source.display());
            parent = siblings[0].1;
            siblings.push((name, index));
        }
        if item.metadata.is_dir() {
            folders.insert(&item.name, vec![(b".", index), (b"..", parent)]);
        }
    }
    let mut head = vec![0; INODES_AT];
    let mut blocks = (INODES_AT + items.len() * INODE_BYTES).div_ceil(BLOCK) as u64;
    let mut contents = Vec::new();
    for (index, item) in items.iter().enumerate() {
        let (content, links) = match folders.remove(&*item.name) {
            Some(entries) => {
                let links = entries.iter().filter(|(_, at)| items[*at].metadata.is_dir()).count();
                (Some(directory(entries, items)), links as u32)
            }
            None if item.metadata.is_symlink() => {
                (Some(fs::read_link(&item.source)?.into_os_string().into_vec()), 1)
            }
            None => (None, 1),
        };
        let bytes = content.as_ref().map_or(item.metadata.len(), |own| own.len() as u64);
        head.extend(inode(index, item, bytes, blocks as u32, links));
        blocks = blocks.saturating_add(bytes.div_ceil(BLOCK_BYTES));
        contents.push((item, content, bytes));
    }
    let blocks = blocks.try_into().ok().context("it is over the limit of 16 TiB; split it")?;
    let start = superblock(items.len(), blocks);
    head[SUPERBLOCK_AT..][..start.len()].copy_from_slice(&start);
    head.resize(head.len().next_multiple_of(BLOCK), 0);

    let rest = contents.into_iter().map(|(item, content, bytes)| {
        let padding = io::repeat(0).take(bytes.next_multiple_of(BLOCK_BYTES) - bytes);
        Ok(match content {
            Some(content) => Box::new(io::Cursor::new(content).chain(padding)) as Stream,
            None => Box::new(Steady::open(item)?.chain(padding)),
        })
    });
    Ok((Joined { current: Box::new(io::Cursor::new(head)), rest }, blocks))
}

/// A file that must stay as it was listed.
struct Steady<'a> {
    item: &'a Item,
    content: io::Take<File>,
}

fn named(item: &Item, error: &io::Error) -> io::Error {
    io::Error::other(format!("{}: {error}", item.source.display()))
}

impl<'a> Steady<'a> {
    fn open(item: &'a Item) -> io::Result<Self> {
        let file = File::open(&item.source).map_err(|error| named(item, &error))?;
        let mut steady = Self { item, content: file.take(item.metadata.len()) };
        // An empty one is never read.
        steady.read(&mut []).map(|_| steady)
    }
}

impl Read for Steady<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let mut read = || {
            let count = self.content.read(bytes)?;
            let left = self.content.limit();
            if left == 0 || (count == 0 && !bytes.is_empty()) {
                self.item.check_read(self.content.get_ref(), left)?;
            }
            Ok(count)
        };
        read().map_err(|error| named(self.item, &error))
    }
}

struct Joined<'a, I> {
    current: Stream<'a>,
    rest: I,
}

impl<'a, I: Iterator<Item = io::Result<Stream<'a>>>> Read for Joined<'a, I> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        loop {
            let count = self.current.read(bytes)?;
            if count > 0 || bytes.is_empty() {
                return Ok(count);
            }
            let Some(next) = self.rest.next() else { return Ok(0) };
            self.current = next?;
        }
    }
}
