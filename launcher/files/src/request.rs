//! A FUSE request in one of the guest's queues, and its reply.

use std::io::{self, Write};

use vhost_user_backend::bitmap::BitmapMmapRegion;
use vhost_user_backend::{VringMutex, VringT};
use virtio_queue::{DescriptorChain, QueueT};
use virtiofsd::descriptor_utils::{Reader, Writer};
use virtiofsd::filesystem::FileSystem;
use virtiofsd::fuse::{InHeader, IoctlOut, Opcode, OutHeader};
use virtiofsd::server::Server;
use vm_memory::{
    ByteValued, GuestAddressSpace, GuestMemoryAtomic, GuestMemoryLoadGuard, GuestMemoryMmap,
};

pub type Memory = GuestMemoryAtomic<GuestMemoryMmap<BitmapMmapRegion>>;
type Chain = DescriptorChain<GuestMemoryLoadGuard<GuestMemoryMmap<BitmapMmapRegion>>>;

pub struct Request {
    pub header: InHeader,
    chain: Chain,
    queue: VringMutex<Memory>,
}

impl Request {
    pub fn take_all(queue: &VringMutex<Memory>, memory: &Memory) -> Vec<Self> {
        let next = || {
            let chain = queue.get_mut().get_queue_mut().pop_descriptor_chain(memory.memory())?;
            let header = or_die(reader(&chain).read_obj());
            Some(Self { header, chain, queue: queue.clone() })
        };
        let is_ready = queue.get_ref().get_queue().ready();
        if is_ready { std::iter::from_fn(next).collect() } else { Vec::new() }
    }

    /// What follows the header.
    pub fn body<T: ByteValued>(&self) -> io::Result<T> {
        let mut reader = reader(&self.chain);
        reader.read_obj::<InHeader>()?;
        reader.read_obj()
    }

    pub fn answer(self, work: impl FnOnce(&Self) -> io::Result<Vec<u8>>) {
        let result = work(&self);
        self.reply(result);
    }

    pub fn answer_with(self, server: &Server<impl FileSystem + Sync>) {
        let length = or_die(server.handle_message::<()>(reader(&self.chain), self.writer(), None));
        self.finish(length);
    }

    pub fn reply(self, result: io::Result<Vec<u8>>) {
        let error = result.as_ref().map_or_else(|e| -e.raw_os_error().unwrap_or(libc::EIO), |_| 0);
        let body = result.unwrap_or_default();
        let length = size_of::<OutHeader>() + body.len();
        let header = OutHeader { len: length as u32, error, unique: self.header.unique };
        or_die(self.writer().write_all(&[header.as_slice(), &body].concat()));
        self.finish(length);
    }

    fn writer(&self) -> Writer<'_> {
        or_die(Writer::new(self.chain.memory(), self.chain.clone()))
    }

    fn finish(self, length: usize) {
        or_die(self.queue.add_used(self.chain.head_index(), length as u32));
        or_die(self.queue.signal_used_queue());
    }

    /// Whether it may take the node long, however fast its file systems answer.
    pub fn is_slow(&self) -> bool {
        use Opcode::{CopyFileRange, Fallocate, Fsync, Fsyncdir, Syncfs};
        let opcode = Opcode::try_from(self.header.opcode);
        matches!(opcode, Ok(CopyFileRange | Fallocate | Fsync | Fsyncdir | Syncfs))
    }
}

pub fn ioctl_reply(result: i32, data: &[u8]) -> Vec<u8> {
    [IoctlOut { result, ..IoctlOut::default() }.as_slice(), data].concat()
}

fn reader(chain: &Chain) -> Reader<'_> {
    or_die(Reader::new(chain.memory(), chain.clone()))
}

/// A request that cannot be answered would hang its process for good. Failing the job is better.
fn or_die<T>(result: Result<T, impl std::fmt::Debug>) -> T {
    result.unwrap_or_else(|error| panic!("a broken request from the guest: {error:?}"))
}
