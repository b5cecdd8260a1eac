//! `[platform.NAME.gramine]`: settings of the `gramine` launcher.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The keys are documented in docs/enclaves.md.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct GramineSettings {
    /// The directory of `gramine-sgx`, `gramine-direct` and their tools.
    pub bin_dir: Option<PathBuf>,
    /// Whether enclaves fetch a DCAP quote for the receipt.
    pub attestation: bool,
    /// Has no effect. Site files of version 1 may set it.
    #[serde(skip_serializing)]
    patched_libc: bool,
    /// Files and directories whose content is hashed into the enclave's measurement.
    pub trusted_paths: Vec<PathBuf>,
}

impl Default for GramineSettings {
    fn default() -> Self {
        Self { bin_dir: None, attestation: true, patched_libc: true, trusted_paths: Vec::new() }
    }
}

impl GramineSettings {
    /// An enclave starts at address 0, and Gramine keeps a debugger's data at 1 TiB (sgx_gdb.h).
    pub const MAX_ENCLAVE_MIB: u64 = 1 << 20;
    /// That data has room for this many threads.
    pub const MAX_THREADS: u32 = 4096;
}
