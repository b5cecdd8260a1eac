//! The vhost-user device: what it offers QEMU.

use std::io;
use std::sync::{Arc, OnceLock};

use vhost::vhost_user::{Backend, VhostUserProtocolFeatures, VhostUserVirtioFeatures};
use vhost_user_backend::bitmap::BitmapMmapRegion;
use vhost_user_backend::{VhostUserBackend, VringMutex};
use virtio_bindings::virtio_config::{VIRTIO_F_ACCESS_PLATFORM, VIRTIO_F_VERSION_1};
use virtio_bindings::virtio_ring::VIRTIO_RING_F_INDIRECT_DESC;
use vmm_sys_util::epoll::EventSet;

use crate::Export;
use crate::request::Memory;
use crate::tree::Tree;
use crate::workers::Workers;

pub struct Device {
    pub workers: Arc<Workers>,
    /// Never used. If it were closed, QEMU would print an error that hides the real ones.
    channel_to_qemu: OnceLock<Backend>,
}

impl Device {
    /// `memory` is filled in by the daemon.
    pub fn new(export: &Export, memory: Memory) -> io::Result<Self> {
        Ok(Self {
            workers: Workers::new(Tree::new(export)?, memory)?,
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

    /// QEMU's own limit. Its release 10.0.13 asks for that, whatever `queue-size` says.
    fn max_queue_size(&self) -> usize {
        1024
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

    /// The daemon's thread becomes the first worker.
    fn handle_event(
        &self,
        _: u16,
        _: EventSet,
        queues: &[Self::Vring],
        _: usize,
    ) -> io::Result<()> {
        self.workers.work(&[queues[0].clone(), queues[1].clone()])
    }
}
