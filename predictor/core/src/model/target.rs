//! The platform as the model sees it. Training and serving both get there from [`PlatformColumns`].

use serde::{Deserialize, Serialize};
use teesched_common::site::{NumaPolicy, Platform, Tee};

use super::signals::extent;

/// Assumed where neither the platform nor the row gives its last-level cache.
const USUAL_LLC_MIB: f64 = 32.0;

/// Where a job's memory lies, relative to its threads.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Placement {
    Default,
    Remote,
    HalfLocal,
    /// Interleaved, or all local.
    #[default]
    #[serde(other, rename = "interleave")]
    Balanced,
}

/// The columns of a measurements row that describe its platform. `S` is a kind of string.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PlatformColumns<S: Default> {
    /// A TEE's name, `custom`, or `vm` for an ordinary VM.
    pub tee: S,
    pub emulated: bool,
    pub runtime: S,
    pub edmm: bool,
    /// A guest's idle CPUs spin, and so need no waking by the host.
    pub idle_poll: bool,
    pub numa_policy: Placement,
    pub epc_mib: Option<f64>,
    pub numa_nodes: Option<f64>,
    pub llc_mib: Option<f64>,
    pub cores_per_socket: Option<f64>,
    pub baseline: Option<S>,
}

impl<'a> From<&'a Platform> for PlatformColumns<&'a str> {
    fn from(platform: &'a Platform) -> Self {
        Self {
            tee: platform.tee.name(),
            emulated: platform.emulated,
            runtime: platform.runtime(),
            edmm: platform.edmm,
            idle_poll: platform.idle_poll(),
            numa_policy: match platform.numa_policy {
                NumaPolicy::Default => Placement::Default,
                NumaPolicy::Interleave => Placement::Balanced,
            },
            epc_mib: platform.epc_mib().map(|mib| mib as f64),
            numa_nodes: platform.numa_nodes.map(f64::from),
            llc_mib: platform.llc_mib,
            cores_per_socket: platform.cores_per_socket.map(f64::from),
            baseline: None,
        }
    }
}

/// The traits of a platform that the causes depend on.
#[derive(Debug, Clone, Copy, PartialEq)]
#[expect(clippy::struct_excessive_bools, reason = "independent traits of a platform")]
pub struct Target {
    pub epc_mib: Option<f64>,
    pub llc_mib: f64,
    pub numa_nodes: f64,
    pub placement: Placement,
    pub in_enclave: bool,
    pub edmm: bool,
    pub idle_poll: bool,
    /// The program is unmodified, and was not written with an enclave SDK.
    pub unmodified: bool,
    /// The slowdown is against bare metal, not against an ordinary VM.
    pub against_metal: bool,
}

impl Target {
    pub fn new<S: AsRef<str> + Default>(columns: &PlatformColumns<S>, threads: f64) -> Self {
        let (tee, runtime) = (Tee::named(columns.tee.as_ref()), columns.runtime.as_ref());
        let in_enclave = tee.is_some_and(Tee::is_enclave);
        let spills_to_another_socket = in_enclave
            && columns.numa_policy != Placement::Remote
            && extent(columns.cores_per_socket).is_some_and(|cores| threads > cores);
        Self {
            epc_mib: extent(columns.epc_mib).or_else(|| Some(tee?.usual_epc_mib()? as f64)),
            llc_mib: extent(columns.llc_mib).unwrap_or(USUAL_LLC_MIB),
            numa_nodes: extent(columns.numa_nodes).unwrap_or(1.0).max(1.0),
            placement: if spills_to_another_socket {
                Placement::HalfLocal
            } else {
                columns.numa_policy
            },
            in_enclave,
            edmm: columns.edmm,
            idle_poll: columns.idle_poll && !in_enclave,
            unmodified: !runtime.ends_with("sdk")
                && !matches!(runtime, "fortanix-edp" | "openenclave" | "open-enclave"),
            against_metal: columns.baseline.as_ref().is_none_or(|name| name.as_ref() != "vm"),
        }
    }
}
