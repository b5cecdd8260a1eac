//! The node's memory behind a guest, and the size of its pages.

use std::fmt::Write;
use std::os::fd::{OwnedFd, RawFd};

use anyhow::{Result, ensure};
use nix::sys::memfd::{MFdFlags, memfd_create};
use teesched_common::procfs;
use teesched_common::site::HugePages;

const POOL: &str = "/sys/kernel/mm/hugepages/hugepages-2048kB";
const TRANSPARENT: &str = "/sys/kernel/mm/transparent_hugepage/shmem_enabled";

/// It is shared memory: the file server maps it too, or KVM keeps the private pages beside it.
#[derive(Debug, Clone, Copy)]
pub struct Backing(pub HugePages);

impl Backing {
    /// A file to hold the memory, unless QEMU is to make its own. It maps its own off a huge page's
    /// boundary, where the kernel can map only small pages.
    pub fn file(self) -> nix::Result<Option<OwnedFd>> {
        let is_needed = self.0 == HugePages::Transparent;
        is_needed.then(|| memfd_create("guest-memory", MFdFlags::MFD_CLOEXEC)).transpose()
    }

    /// The value of QEMU's `-object`. QEMU itself asks for transparent huge pages.
    pub fn object(self, file: Option<RawFd>, mib: u64, nodes: &[u32]) -> String {
        let mut object = if let Some(fd) = file {
            let path = format!("mem-path=/proc/self/fd/{fd},align=2M");
            format!("memory-backend-file,id=ram,{path},size={mib}M,share=on")
        } else {
            format!("memory-backend-memfd,id=ram,size={mib}M,share=on")
        };
        if self.0 == HugePages::Pool {
            // Taken at once, so that a shortage stops the launch and not the job.
            object.push_str(",hugetlb=on,hugetlbsize=2M,prealloc=on");
        }
        if !nodes.is_empty() {
            object.push_str(",policy=interleave");
        }
        for node in nodes {
            let _ = write!(object, ",host-nodes={node}");
        }
        object
    }

    pub fn check_pool(self, mib: u64) -> Result<()> {
        let count = |name| procfs::read(format!("{POOL}/{name}"))?.trim().parse::<u64>().ok();
        let [free, promised] = ["free_hugepages", "resv_hugepages"].map(|n| count(n).unwrap_or(0));
        let free_mib = 2 * free.saturating_sub(promised);
        ensure!(
            self.0 != HugePages::Pool || free_mib >= mib,
            "the guest needs {mib} MiB of huge pages, and {free_mib} MiB are free; raise \
             vm.nr_hugepages, or remove `qemu.huge_pages`"
        );
        Ok(())
    }

    /// Why this node will not give the transparent huge pages that are asked for.
    pub fn withheld(self) -> Option<String> {
        let modes = procfs::read(TRANSPARENT).unwrap_or("[never]".into());
        let is_off = modes.contains("[never]") || modes.contains("[deny]");
        (self.0 == HugePages::Transparent && is_off)
            .then(|| format!("its guests get no huge pages here; write advise to {TRANSPARENT}"))
    }
}
