//! The C interface, from which build.rs generates teesched.h.
//!
//! Input strings may be NULL, meaning "not given", and are only read during the call. Output
//! strings are NULL or come from malloc, and the caller frees them. No panic crosses into C.

mod client;
mod controller;
mod node;

use std::borrow::Cow;
use std::ffi::{CStr, CString, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::ptr;

use teesched_common::site::Site;
use teesched_common::slurm;

use crate::daemon::{Daemon, Logger, Services, Settings, Sign};

const CRASHED: &str = "teesched hit a bug of its own; please report it";

#[repr(C)]
pub enum Action {
    Refuse,
    Leave,
    Launch,
    Record,
}

/// A borrowed C string that may be NULL. Only C makes them, and only for the length of a call.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Text(*const c_char);

impl Text {
    fn bytes(&self) -> Option<&[u8]> {
        // SAFETY: C passes NULL or a terminated string that outlives the call.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }.to_bytes())
    }

    fn given(&self) -> Option<Cow<'_, str>> {
        self.bytes().filter(|bytes| !bytes.is_empty()).map(String::from_utf8_lossy)
    }

    fn owned(self) -> Option<String> {
        self.bytes().map(|bytes| String::from_utf8_lossy(bytes).into())
    }

    fn path(self) -> Option<PathBuf> {
        self.bytes().map(|bytes| OsStr::from_bytes(bytes).into())
    }
}

/// # Safety
/// `list` is NULL or points to `length` strings.
unsafe fn texts<'a>(list: *const Text, length: usize) -> &'a [Text] {
    if list.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(list, length) } }
}

/// A copy for C to free.
fn give(text: impl AsRef<[u8]>) -> *mut c_char {
    let bytes = text.as_ref();
    // The compiler turns strndup of a constant into strdup, which reads past its end.
    // SAFETY: the block has room for the bytes and a NUL.
    unsafe {
        let copy = libc::malloc(bytes.len() + 1).cast::<u8>();
        if !copy.is_null() {
            copy.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            copy.add(bytes.len()).write(0);
        }
        copy.cast()
    }
}

/// Takes over a string that came from malloc.
fn take(text: *mut c_char) -> String {
    let copy = Text(text).owned().unwrap_or_default();
    // SAFETY: each caller has NULL or memory from malloc, which nothing else refers to.
    unsafe { libc::free(text.cast()) };
    copy
}

/// What the daemon knows and can do. `sign` and `verify` return NULL, or a static error text.
#[repr(C)]
pub struct CDaemon {
    slurm_conf: Text,
    /// In place of the site file beside `slurm_conf`.
    config: Text,
    state_dir: Text,
    cluster: Text,
    auth_info: Text,
    gres_prefix: Text,
    slurm_uid: u32,
    settings: Settings,
    log: extern "C" fn(*const c_char),
    /// Returns NULL, or text from malloc.
    hosts: extern "C" fn(*const c_char) -> *mut c_char,
    sign: extern "C" fn(*const c_char, *const c_char, &mut *mut c_char) -> Text,
    verify: extern "C" fn(*const c_char, *const c_char, &mut *mut c_char, &mut u32) -> Text,
}

impl CDaemon {
    fn slurm_conf(&self) -> PathBuf {
        self.slurm_conf.path().unwrap_or_else(slurm::conf_path)
    }

    fn daemon(&self) -> Daemon<'_> {
        let beside = || Site::beside(&self.slurm_conf());
        Daemon {
            config: self.config.path().unwrap_or_else(beside),
            state_dir: self.state_dir.path().unwrap_or_default(),
            cluster: self.cluster.owned().unwrap_or_default(),
            auth_info: self.auth_info.owned().unwrap_or_default(),
            gres_prefix: self.gres_prefix.owned().unwrap_or_default(),
            slurm_uid: self.slurm_uid,
            settings: self.settings,
            services: self,
        }
    }
}

fn terminated(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}

/// Calls sign or verify, and returns the string that it made or its error.
fn call_munge(
    socket: Option<&str>,
    input: &str,
    call: impl FnOnce(*const c_char, *const c_char, &mut *mut c_char) -> Text,
) -> Result<String, String> {
    let (socket, input) = (socket.map(terminated), terminated(input));
    let mut output = ptr::null_mut();
    let fault = call(
        socket.as_ref().map_or(ptr::null(), |path| path.as_ptr()),
        input.as_ptr(),
        &mut output,
    );
    let output = take(output);
    fault.owned().map_or(Ok(output), Err)
}

impl Services for CDaemon {
    fn logger(&self) -> Logger {
        let log = self.log;
        Box::new(move |message| log(terminated(message).as_ptr()))
    }

    fn signer(&self) -> Sign {
        let sign = self.sign;
        Box::new(move |socket, payload| {
            call_munge(socket, payload, |socket, input, output| sign(socket, input, output))
        })
    }

    fn hosts(&self, list: &str) -> String {
        take((self.hosts)(terminated(list).as_ptr()))
    }

    fn verify(&self, socket: Option<&str>, credential: &str) -> Result<(String, u32), String> {
        let mut signer = u32::MAX;
        let payload = call_munge(socket, credential, |socket, input, output| {
            (self.verify)(socket, input, output, &mut signer)
        })?;
        Ok((payload, signer))
    }
}
