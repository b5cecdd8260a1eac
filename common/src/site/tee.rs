//! The kinds of TEE, and the security properties that each gives.

use serde::{Deserialize, Serialize};

/// Something that a platform provides and a level needs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, strum::AsRefStr, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Property {
    EncryptedMemory,
    MemoryIntegrity,
    /// There is no guest operating system to trust.
    SmallTcb,
    /// A job's receipt holds a report that the hardware signed.
    Attestation,
    /// The guest takes no orders from its host, and gets its job only from a key broker.
    SealedJobs,
    /// One that the site made up, and that teesched takes on trust.
    #[serde(untagged)]
    #[strum(transparent)]
    Site(String),
}

impl Property {
    pub const BUILT_IN: &[Self] = &[
        Self::EncryptedMemory,
        Self::MemoryIntegrity,
        Self::SmallTcb,
        Self::Attestation,
        Self::SealedJobs,
    ];
}

#[derive(
    Debug,
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::IntoStaticStr,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Tee {
    Sev,
    SevEs,
    SevSnp,
    Tdx,
    Sgx1,
    Sgx2,
    #[default]
    Custom,
}

impl Tee {
    pub const HARDWARE: [Self; 6] =
        [Self::Sev, Self::SevEs, Self::SevSnp, Self::Tdx, Self::Sgx1, Self::Sgx2];

    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::HARDWARE.into_iter().find(|tee| tee.name() == name)
    }

    pub fn is_vm(self) -> bool {
        matches!(self, Self::Sev | Self::SevEs | Self::SevSnp | Self::Tdx)
    }

    pub fn is_enclave(self) -> bool {
        matches!(self, Self::Sgx1 | Self::Sgx2)
    }

    /// The properties that the hardware gives.
    pub fn properties(self) -> &'static [Property] {
        use Property::{Attestation, EncryptedMemory, MemoryIntegrity, SmallTcb};
        match self {
            Self::Custom => &[],
            Self::Sev | Self::SevEs => &[EncryptedMemory],
            Self::SevSnp | Self::Tdx => &[EncryptedMemory, MemoryIntegrity, Attestation],
            Self::Sgx1 | Self::Sgx2 => &[EncryptedMemory, MemoryIntegrity, SmallTcb, Attestation],
        }
    }

    /// The usable EPC of the published studies' machines.
    pub fn usual_epc_mib(self) -> Option<u64> {
        match self {
            Self::Sgx1 => Some(93),
            Self::Sgx2 => Some(65_536),
            _ => None,
        }
    }

    /// The kernel's name for the pool that a guest's key slot comes from. It names the GRES too.
    pub fn key_slot_pool(self) -> Option<&'static str> {
        match self {
            Self::Sev => Some("sev"),
            Self::SevEs | Self::SevSnp => Some("sev_es"),
            Self::Tdx => Some("tdx"),
            _ => None,
        }
    }
}
