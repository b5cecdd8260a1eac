//! The platforms that a survey asks: the site's own, and a typical one of each other kind.

use teesched_common::site::{Platform, Site, Tee};

/// The site's own, open to all: who may use a platform is no property of its hardware.
pub fn own(site: &Site) -> Site {
    let mut site = site.clone();
    for platform in site.platforms.values_mut() {
        platform.allow_users.clear();
        platform.allow_groups.clear();
        platform.allow_accounts.clear();
    }
    site
}

/// One for each kind of TEE whose hardware the site lacks, under the site's levels.
pub fn typical(site: &Site) -> Site {
    let is_lacking = |tee: &Tee| !site.platforms.values().any(|p| p.tee == *tee && !p.emulated);
    // It has a site file's defaults. Every server that is sold with SGX2 has EDMM.
    let sold = |tee: Tee| Platform {
        name: tee.name().into(),
        tee,
        edmm: tee == Tee::Sgx2,
        ..Platform::default()
    };
    let platforms = Tee::HARDWARE.into_iter().filter(is_lacking).map(sold);
    Site { platforms: platforms.map(|p| (p.name.clone(), p)).collect(), ..site.clone() }
}

/// What a typical platform is taken to be.
pub fn hardware(platform: &Platform) -> String {
    let growth = if platform.edmm { "that grow on demand" } else { "of a fixed size" };
    match platform.epc_mib() {
        Some(mib) if mib < 1024 => format!("Gramine, enclaves {growth}, {mib} MiB of EPC"),
        Some(mib) => format!("Gramine, enclaves {growth}, {} GiB of EPC", mib >> 10),
        None => "QEMU, guests whose idle CPUs poll, memory spread over the sockets".into(),
    }
}
