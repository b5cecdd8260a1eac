//! The vhost-user device: takes requests from the guest's queues, and puts the replies back.

use std::io::{self, Write};
use std::sync::Arc;

use threadpool::ThreadPool;
use vhost::vhost_user::{VhostUserProtocolFeatures, VhostUserVirtioFeatures};
use vhost_user_backend::bitmap::BitmapMmapRegion;
use vhost_user_backend::{VhostUserBackend, VringMutex, VringT};
use virtio_bindings::virtio_config::{VIRTIO_F_ACCESS_PLATFORM, VIRTIO_F_VERSION_1};
use virtio_bindings::virtio_ring::VIRTIO_RING_F_INDIRECT_DESC;
use virtio_queue::{DescriptorChain, QueueT};
use virtiofsd::descriptor_utils::{Reader, Writer};
use virtiofsd::fuse::{InHeader, Opcode, OutHeader};
use virtiofsd::server::Server;
use vm_memory::{
    ByteValued, GuestAddressSpace, GuestMemoryAtomic, GuestMemoryLoadGuard, GuestMemoryMmap,
};
use vmm_sys_util::epoll::EventSet;

use crate::tree::Tree;
use crate::waiting::Waiting;
use crate::{Export, extras};

const WORKERS: usize = 16;

type Memory = GuestMemoryAtomic<GuestMemoryMmap<BitmapMmapRegion>>;
type Chain = DescriptorChain<GuestMemoryLoadGuard<GuestMemoryMmap<BitmapMmapRegion>>>;

pub struct Request {
    pub header: InHeader,
    chain: Chain,
    queue: VringMutex<Memory>,
}

impl Request {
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
    fn is_slow(&self) -> bool {
        use Opcode::{CopyFileRange, Fallocate, Fsync, Fsyncdir, Syncfs};
        let opcode = Opcode::try_from(self.header.opcode);
        matches!(opcode, Ok(CopyFileRange | Fallocate | Fsync | Fsyncdir | Syncfs))
    }
}

struct Handlers {
    server: Server<Tree>,
    tree: Tree,
    waiting: Arc<Waiting>,
}

impl Handlers {
    fn handle(&self, request: Request) {
        if let Some(request) = extras::handle(request, &self.tree, &self.waiting) {
            let (reader, writer) = (reader(&request.chain), request.writer());
            let length = or_die(self.server.handle_message::<()>(reader, writer, None));
            request.finish(length);
        }
    }
}

pub struct Device {
    memory: Memory,
    handlers: Arc<Handlers>,
    workers: ThreadPool,
    queue_size: u16,
}

impl Device {
    /// `memory` is filled in by the daemon.
    pub fn new(export: &Export, memory: Memory) -> io::Result<Self> {
        let tree = Tree::new(export)?;
        let waiting = Waiting::start(Arc::clone(&tree.locks), export.queue_size);
        let handlers = Arc::new(Handlers { server: Server::new(tree.clone()), tree, waiting });
        Ok(Self {
            memory,
            handlers,
            workers: ThreadPool::new(WORKERS),
            queue_size: export.queue_size,
        })
    }

    fn take_all(&self, queue: &VringMutex<Memory>) -> Vec<Request> {
        let next = || {
            let chain =
                queue.get_mut().get_queue_mut().pop_descriptor_chain(self.memory.memory())?;
            let header = or_die(reader(&chain).read_obj());
            Some(Request { header, chain, queue: queue.clone() })
        };
        let is_ready = queue.get_ref().get_queue().ready();
        if is_ready { std::iter::from_fn(next).collect() } else { Vec::new() }
    }
}

impl VhostUserBackend for Device {
    type Bitmap = BitmapMmapRegion;
    type Vring = VringMutex<Memory>;

    fn num_queues(&self) -> usize {
        2
    }

    fn max_queue_size(&self) -> usize {
        self.queue_size.into()
    }

    /// QEMU gives a confidential guest only a device that offers `ACCESS_PLATFORM`. It has no IOMMU
    /// here, so no address needs translating.
    fn features(&self) -> u64 {
        (1 << VIRTIO_F_VERSION_1)
            | (1 << VIRTIO_F_ACCESS_PLATFORM)
            | (1 << VIRTIO_RING_F_INDIRECT_DESC)
            | VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits()
    }

    fn protocol_features(&self) -> VhostUserProtocolFeatures {
        // QEMU wants the last two from any device that offers `ACCESS_PLATFORM`.
        VhostUserProtocolFeatures::MQ
            | VhostUserProtocolFeatures::CONFIGURE_MEM_SLOTS
            | VhostUserProtocolFeatures::BACKEND_REQ
            | VhostUserProtocolFeatures::REPLY_ACK
    }

    fn set_event_idx(&self, _: bool) {}

    fn update_memory(&self, _: Memory) -> io::Result<()> {
        Ok(())
    }

    fn handle_event(
        &self,
        _: u16,
        _: EventSet,
        queues: &[Self::Vring],
        _: usize,
    ) -> io::Result<()> {
        let mut requests = self.take_all(&queues[1]);
        // The first queue says which files the guest has forgotten. NFS keeps a deleted file under
        // another name while it is open here, so these go before an `rmdir` that followed them.
        for forgotten in self.take_all(&queues[0]) {
            self.handlers.handle(forgotten);
        }
        // Waking a worker takes longer than most requests do.
        let quick = requests.iter().rposition(|r| !r.is_slow()).map(|at| requests.remove(at));
        for request in requests {
            let handlers = Arc::clone(&self.handlers);
            self.workers.execute(move || handlers.handle(request));
        }
        if let Some(request) = quick {
            self.handlers.handle(request);
        }
        Ok(())
    }
}

fn reader(chain: &Chain) -> Reader<'_> {
    or_die(Reader::new(chain.memory(), chain.clone()))
}

/// A request that cannot be answered would hang its process for good. Failing the job is better.
fn or_die<T>(result: Result<T, impl std::fmt::Debug>) -> T {
    result.unwrap_or_else(|error| panic!("a broken request from the guest: {error:?}"))
}
