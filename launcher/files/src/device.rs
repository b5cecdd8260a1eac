//! The vhost-user device: what it offers QEMU, and which thread answers each request.

use std::io;
use std::sync::{Arc, OnceLock};

use threadpool::ThreadPool;
use vhost::vhost_user::{Backend, VhostUserProtocolFeatures, VhostUserVirtioFeatures};
use vhost_user_backend::bitmap::BitmapMmapRegion;
use vhost_user_backend::{VhostUserBackend, VringMutex};
use virtio_bindings::virtio_config::{VIRTIO_F_ACCESS_PLATFORM, VIRTIO_F_VERSION_1};
use virtio_bindings::virtio_ring::VIRTIO_RING_F_INDIRECT_DESC;
use virtiofsd::server::Server;
use vmm_sys_util::epoll::EventSet;

use crate::request::{Memory, Request};
use crate::tree::Tree;
use crate::waiting::Waiting;
use crate::{Export, extras};

const WORKERS: usize = 16;

struct Handlers {
    server: Server<Tree>,
    tree: Tree,
    waiting: Arc<Waiting>,
}

impl Handlers {
    fn handle(&self, request: Request) {
        if let Some(request) = extras::handle(request, &self.tree, &self.waiting) {
            request.answer_with(&self.server);
        }
    }
}

pub struct Device {
    memory: Memory,
    handlers: Arc<Handlers>,
    workers: ThreadPool,
    queue_size: u16,
    /// Never used. If it were closed, QEMU would print an error that hides the real ones.
    channel_to_qemu: OnceLock<Backend>,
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
            channel_to_qemu: OnceLock::new(),
        })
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

    fn set_backend_req_fd(&self, channel: Backend) {
        let _ = self.channel_to_qemu.set(channel);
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
        let mut requests = Request::take_all(&queues[1], &self.memory);
        // The first queue says which files the guest has forgotten. NFS keeps a deleted file under
        // another name while it is open here, so these go before an `rmdir` that followed them.
        for forgotten in Request::take_all(&queues[0], &self.memory) {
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
