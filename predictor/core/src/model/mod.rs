//! Predicting a job's slowdown on a platform. docs/model-card.md describes the method.

mod causes;
mod explain;
mod fit;
mod growth;
mod input;
mod link;
mod pace;
mod paper;
mod prediction;
mod recorded;
mod regression;
mod row;
mod signals;
mod spread;
mod target;
#[cfg(test)]
mod tests;
mod warning;

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::Deserialize;
use serde::de::IgnoredAny;

pub use causes::{Cause, Features};
pub use explain::{Advice, Explanation, Share};
pub use input::{Input, Scale};
pub use prediction::{AtSampleSize, Prediction};
pub use row::Row;
pub use signals::Signals;
pub use spread::Doubt;
pub use target::PlatformColumns;
pub use warning::Warning;

use fit::Fit;
use link::{Cost, Link};
use prediction::Fits;
use teesched_common::decision::Tier;
use teesched_common::site::{Platform, Site, Tee};
use teesched_common::workload::Workload;
use teesched_common::{Error, Result, fail, files};

/// Format 1 lacks the counted causes, and formats 1 and 2 lack widths by cause. Both are read as
/// they are.
pub const FORMAT: u32 = 3;
pub const MAX_BYTES: u64 = 4 << 20;
const REMEDY: &str = "make one with `teesched train`, or run `teesched model rollback`";

/// A checked model file: every prediction from it is finite.
#[derive(Debug, Clone)]
pub struct Model(Contents);

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct Contents {
    #[serde(rename = "format")]
    _format: u32,
    version: String,
    #[serde(default, rename = "provenance")]
    _provenance: IgnoredAny,
    #[serde(default, rename = "scores")]
    _scores: IgnoredAny,
    /// Fitted to published measurements, by the name of the TEE.
    tees: BTreeMap<String, Fit>,
    #[serde(default)]
    platforms: Vec<SiteFit>,
    #[serde(default)]
    links: Vec<SiteLink>,
}

/// Like a fit, it applies only to a platform that is still what it was when it was measured.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct SiteLink {
    platform: String,
    tee: Tee,
    emulated: bool,
    link: Link,
}

/// Fitted to a site's own measurements.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct SiteFit {
    /// Without a name, it applies to each platform of its kind that has no fit of its own.
    platform: Option<String>,
    tee: Tee,
    emulated: bool,
    /// Its say against the published fit, from 0 to 1.
    weight: f64,
    fit: Fit,
}

impl Model {
    /// The model trained on the published measurements.
    ///
    /// # Panics
    /// If models/model.json was not a model at build time, which the tests rule out.
    pub fn shipped() -> &'static Self {
        static SHIPPED: LazyLock<Model> = LazyLock::new(|| {
            Model::from_json(include_str!("../../../../models/model.json")).expect("a valid model")
        });
        &SHIPPED
    }

    pub fn from_json(text: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Header {
            format: u32,
        }
        if text.len() as u64 > MAX_BYTES {
            fail!("a model may take at most {} MiB; {REMEDY}", MAX_BYTES >> 20);
        }
        let damaged = |why: &dyn std::fmt::Display| Error(format!("not a model ({why}); {REMEDY}"));
        let Header { format } = serde_json::from_str(text).map_err(|e| damaged(&e))?;
        if !(1..=FORMAT).contains(&format) {
            fail!("model format {format} is not 1 to {FORMAT}; {REMEDY}");
        }
        let contents: Contents = serde_json::from_str(text).map_err(|e| damaged(&e))?;
        contents.check().map_err(|e| damaged(&e))?;
        Ok(Self(contents))
    }

    /// The site's live model, else the shipped one.
    pub fn for_site(site: &Site) -> Result<Self> {
        let path = site.model_path();
        if matches!(path.try_exists(), Ok(false)) {
            return Ok(Self::shipped().clone());
        }
        Self::from_json(&files::read_text(&path, MAX_BYTES)?)
            .map_err(|e| Error(format!("{}: {e}", path.display())))
    }

    pub fn version(&self) -> &str {
        &self.0.version
    }

    /// `None` for a custom platform that has no model of its own.
    pub fn predict(&self, platform: &Platform, workload: &Workload) -> Option<Prediction> {
        let mut prediction = self.fits_of(platform)?.predict(platform, workload);
        if let Some(cost) = self.link_cost(platform, workload) {
            cost.add_to(&mut prediction);
        }
        Some(prediction)
    }

    /// The causes and the advice behind [`Model::predict`], which is much quicker without them.
    pub fn explain(&self, platform: &Platform, workload: &Workload) -> Option<Explanation> {
        Some(self.fits_of(platform)?.explain(
            platform,
            workload,
            self.link_cost(platform, workload),
        ))
    }

    /// The slowdown of a measurements row and the ends of its interval, from at most `tier`. The
    /// interval is for a timed run, which can come out faster than native, so it may start below 1.
    pub fn predict_row(&self, row: &Row, tier: Tier) -> Option<[f64; 3]> {
        let fits = self.fits(row.platform.as_deref(), &row.columns.tee, row.columns.emulated)?;
        let signals = row.signals.limited_to(tier);
        let scale = if tier == Tier::Request { Scale::default() } else { row.scale };
        Some(fits.factors(fits.estimate(&row.target(), &signals, scale).0))
    }

    fn link_cost(&self, platform: &Platform, workload: &Workload) -> Option<Cost> {
        if workload.nodes < 2 || !platform.links_nodes() {
            return None;
        }
        let own = self.0.links.iter().find(|own| {
            (&own.platform, own.tee, own.emulated)
                == (&platform.name, platform.tee, platform.emulated)
        });
        Some(Cost::of(own.map(|own| &own.link), workload))
    }

    fn fits_of(&self, platform: &Platform) -> Option<Fits<'_>> {
        self.fits(Some(&platform.name), platform.tee.name(), platform.emulated)
    }

    /// A site's fit applies only to a platform that is still what it was when it was measured.
    fn fits(&self, name: Option<&str>, tee: &str, emulated: bool) -> Option<Fits<'_>> {
        let named = |name: Option<&str>| {
            self.0.platforms.iter().find(|own| {
                own.platform.as_deref() == name && own.tee.name() == tee && own.emulated == emulated
            })
        };
        let published = self.0.tees.get(tee);
        Some(match named(name).or_else(|| named(None)) {
            Some(own) => Fits {
                main: &own.fit,
                published: published
                    .filter(|_| own.weight < 1.0)
                    .map(|fit| (fit, 1.0 - own.weight)),
            },
            None => Fits { main: published?, published: None },
        })
    }
}

impl Contents {
    fn check(&self) -> Result<()> {
        let plain = |c: char| c.is_ascii_alphanumeric() || "._-+:".contains(c);
        if !(1..=64).contains(&self.version.len()) || !self.version.chars().all(plain) {
            fail!("its version must be 1 to 64 letters, digits or any of ._-+:");
        }
        if let Some(tee) = Tee::HARDWARE.iter().find(|tee| !self.tees.contains_key(tee.name())) {
            fail!("it has no fit for {}", tee.name());
        }
        for (name, fit) in &self.tees {
            if name != "vm" && Tee::named(name).is_none() {
                fail!("`tees` names {name:?}, which is not a TEE");
            }
            fit.check().map_err(|e| Error(format!("{name}: {e}")))?;
        }
        for own in &self.platforms {
            if own.platform.is_none() && own.tee == Tee::Custom {
                fail!("the fit of a custom platform has no `platform`");
            }
            regression::within("weight", &[own.weight], 0.0, 1.0)?;
            own.fit.check()?;
        }
        self.links.iter().try_for_each(|own| own.link.check())
    }
}
