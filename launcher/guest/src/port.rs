//! The guest's end of the line to the launcher.

use std::fs::{self, File};
use std::io;
use std::sync::Mutex;
use std::time::Duration;

use teesched_protocol::{ToGuest, ToHost};

pub struct Port {
    file: File,
    sending: Mutex<()>,
}

impl Port {
    /// Waits for the port, which the kernel adds in the background. The launcher bounds the wait.
    pub fn open() -> io::Result<&'static Self> {
        loop {
            for entry in fs::read_dir("/sys/class/virtio-ports")? {
                let device = format!("/dev/{}", entry?.file_name().to_string_lossy());
                if let Ok(file) = File::options().read(true).write(true).open(device) {
                    return Ok(Box::leak(Box::new(Self { file, sending: Mutex::new(()) })));
                }
            }
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    /// A failure means that the launcher has gone, and QEMU goes with it.
    pub fn send(&self, message: &ToHost) {
        let _whole_message = self.sending.lock();
        let _ = teesched_protocol::send(&self.file, message);
    }

    /// One thread at a time may receive.
    pub fn receive(&self) -> io::Result<ToGuest> {
        teesched_protocol::receive(&self.file)
    }
}
