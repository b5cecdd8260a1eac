//! An ordinary guest's machine: the node's image, the node's files, and perhaps a network and a link.

use std::os::fd::RawFd;

use teesched_common::site::Network;
use teesched_image::Image;
use teesched_image::manifest::file;

use super::machine::{BootFiles, Device, Machine};
use super::runtime::Runtime;
use super::vcpus::Vcpus;
use crate::job::Job;
use crate::node::cpus::Cpus;

/// It fits the CPUs that this process has now. `files` is a socket to the file server.
pub fn machine(
    job: &Job,
    runtime: &Runtime,
    image: &Image,
    files: RawFd,
    link: Option<Device>,
) -> Machine {
    let vcpus = Vcpus::plan(&job.platform, job.cpus.max(1), &Cpus::own());
    let firmware = runtime.firmware.clone();
    let boot = BootFiles {
        kernel: if firmware.is_some() { image.path(file::KERNEL) } else { image.emulated_kernel() },
        initramfs: image.path(file::INITRAMFS),
        kernel_options: image.manifest.kernel_options.ordinary(vcpus.idle_poll),
        firmware,
        own_firmware: None,
        launch_data: None,
    };
    let network = (job.platform.network == Network::User).then_some(Device::Network);
    let devices = [Device::Files(files)].into_iter().chain(network).chain(link).collect();
    Machine::new(job, runtime, vcpus, boot, devices)
}
