//! A FUSE request in one of the guest's queues, and its reply.

use std::io::{self, Write};
use std::sync::atomic::Ordering::Acquire;

use vhost_user_backend::bitmap::BitmapMmapRegion;
use vhost_user_backend::{VringMutex, VringT};
use virtio_queue::{DescriptorChain, QueueT};
use virtiofsd::descriptor_utils::{Reader, Writer};
use virtiofsd::filesystem::FileSystem;
use virtiofsd::fuse::{InHeader, IoctlOut, Opcode, OutHeader, WriteIn};
use virtiofsd::server::Server;
use vm_memory::{
    ByteValued, GuestAddressSpace, GuestMemoryAtomic, GuestMemoryLoadGuard, GuestMemoryMmap,
};

pub type Memory = GuestMemoryAtomic<GuestMemoryMmap<BitmapMmapRegion>>;
pub type Queue = VringMutex<Memory>;
type Chain = DescriptorChain<GuestMemoryLoadGuard<GuestMemoryMmap<BitmapMmapRegion>>>;

/// Kernels differ in how many descriptors they set aside for a request's headers.
const SPARE_DESCRIPTORS: usize = 2;
/// However long the queue is, a request has at most 256 pages, and four descriptors of headers.
const MOST_DESCRIPTORS: u16 = 256 + 4;

pub struct Request {
    pub header: InHeader,
    chain: Chain,
    queue: Queue,
}

impl Request {
    /// The next request, and whether another follows it.
    pub fn take(queue: &Queue, memory: &Memory) -> Option<(Self, bool)> {
        let (mut state, memory) = (queue.get_mut(), memory.memory());
        let ring = Some(state.get_queue_mut()).filter(|ring| ring.ready())?;
        let chain = ring.pop_descriptor_chain(memory.clone())?;
        let more = or_die(ring.avail_idx(&*memory, Acquire)).0 != ring.next_avail();
        drop(state);
        let header = or_die(reader(&chain).read_obj());
        Some((Self { header, chain, queue: queue.clone() }, more))
    }

    pub fn opcode(&self) -> Option<Opcode> {
        Opcode::try_from(self.header.opcode).ok()
    }

    /// What follows the header.
    pub fn body<T: ByteValued>(&self) -> io::Result<T> {
        let mut reader = reader(&self.chain);
        reader.read_obj::<InHeader>()?;
        reader.read_obj()
    }

    /// The bytes that a write carries.
    pub fn data(&self) -> Reader<'_> {
        or_die(reader(&self.chain).split_at(size_of::<InHeader>() + size_of::<WriteIn>()))
    }

    /// Whether the guest may have had to leave a part of its write for the next request. A request
    /// has a descriptor for each page, and the queue's length bounds their number.
    pub fn is_full(&self) -> bool {
        let limit = self.queue.get_ref().get_queue().size().min(MOST_DESCRIPTORS);
        self.chain.clone().count() + SPARE_DESCRIPTORS >= limit.into()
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
        let mut writer = self.writer();
        or_die(writer.write_all(header.as_slice()).and_then(|()| writer.write_all(&body)));
        self.finish(length);
    }

    fn writer(&self) -> Writer<'_> {
        or_die(Writer::new(self.chain.memory(), self.chain.clone()))
    }

    fn finish(self, length: usize) {
        or_die(self.queue.add_used(self.chain.head_index(), length as u32));
        or_die(self.queue.signal_used_queue());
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
