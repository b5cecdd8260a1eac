//! Models, and rows of measurements. Arrays cross as the bytes of native doubles.

use std::path::PathBuf;

use pyo3::exceptions::{PyIndexError, PyMemoryError};
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use strum::VariantArray;
use teesched_common::decision::Tier;
use teesched_common::profile::Profile;
use teesched_common::site::{Platform, Tee};
use teesched_common::workload::Workload;
use teesched_predictor::model::{
    self, Cause, Doubt, Features, Input, PlatformColumns, Row, Signals,
};
use teesched_predictor::policy::rank::{self, Bid};

use crate::convert::{from_python, raise, to_python};

fn doubles(py: Python<'_>, values: impl Iterator<Item = f64>) -> Bound<'_, PyBytes> {
    PyBytes::new(py, &values.flat_map(f64::to_ne_bytes).collect::<Vec<_>>())
}

fn tier(index: usize) -> PyResult<Tier> {
    Tier::ALL.get(index).copied().ok_or_else(|| PyIndexError::new_err("no such tier"))
}

#[pyclass(module = "teesched._core")]
pub struct Rows(Vec<Row>);

#[pymethods]
impl Rows {
    #[new]
    fn new() -> Self {
        Self(Vec::new())
    }

    fn extend(&mut self, rows: &Bound<PyAny>) -> PyResult<()> {
        let rows: Vec<Row> = from_python(rows)?;
        self.0.try_reserve(rows.len()).map_err(|_| PyMemoryError::new_err(()))?;
        self.0.extend(rows);
        Ok(())
    }

    fn take(&self, indices: Vec<usize>) -> PyResult<Self> {
        let rows: Option<_> = indices.into_iter().map(|i| self.0.get(i).cloned()).collect();
        rows.map(Self).ok_or_else(|| PyIndexError::new_err("no such row"))
    }

    /// Whether each row has this tier's own evidence. A row may have a probe and no profile.
    fn have(&self, tier: usize) -> PyResult<Vec<bool>> {
        let tier = self::tier(tier)?;
        Ok(self.0.iter().map(|row| row.signals.limited_to(tier).tier() == tier).collect())
    }

    fn features<'py>(&self, py: Python<'py>, tier: usize) -> PyResult<Bound<'py, PyBytes>> {
        let tier = self::tier(tier)?;
        let values = self.0.iter().flat_map(|row| {
            let features = Features::new(&row.target(), &row.signals.limited_to(tier));
            features.strengths.0.into_iter().chain([features.threads, features.memory])
        });
        Ok(doubles(py, values))
    }

    fn hidden<'py>(&self, py: Python<'py>, tier: usize) -> PyResult<Bound<'py, PyBytes>> {
        let tier = self::tier(tier)?;
        let values = self.0.iter().flat_map(|row| {
            let features = Features::new(&row.target(), &row.signals.limited_to(tier));
            Doubt::VARIANTS.iter().map(move |doubt| doubt.hidden_in(&features))
        });
        Ok(doubles(py, values))
    }

    fn counted(&self) -> Vec<bool> {
        self.0.iter().map(|row| row.signals != row.signals.uncounted()).collect()
    }

    fn paper_features<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        let values = self.0.iter().flat_map(|row| row.signals.paper_features());
        doubles(py, values.map(|value| value.unwrap_or(f64::NAN)))
    }
}

#[pyclass(frozen, module = "teesched._core")]
pub struct Model(pub model::Model);

#[pymethods]
impl Model {
    #[new]
    fn new(text: &str) -> PyResult<Self> {
        model::Model::from_json(text).map(Self).map_err(raise)
    }

    #[staticmethod]
    #[pyo3(signature = (config=None))]
    fn live(config: Option<PathBuf>) -> PyResult<Self> {
        let site = teesched_common::site::Site::discover(config.as_deref()).map_err(raise)?;
        model::Model::for_site(&site).map(Self).map_err(raise)
    }

    #[getter]
    fn version(&self) -> &str {
        self.0.version()
    }

    #[pyo3(signature = (rows, tier=2))]
    fn predict_rows<'py>(
        &self,
        py: Python<'py>,
        rows: &Rows,
        tier: usize,
    ) -> PyResult<Bound<'py, PyBytes>> {
        let tier = self::tier(tier)?;
        let each = |row| self.0.predict_row(row, tier).unwrap_or([f64::NAN; 3]);
        Ok(doubles(py, rows.0.iter().flat_map(each)))
    }
}

#[pyfunction]
pub fn causes() -> Vec<&'static str> {
    Cause::ALL.map(Cause::name).into()
}

#[pyfunction]
pub fn doubts() -> Vec<(&'static str, Vec<&'static str>)> {
    let causes = |doubt| Cause::ALL.into_iter().filter(move |cause| Doubt::of(*cause) == doubt);
    Doubt::VARIANTS.iter().map(|d| (d.into(), causes(*d).map(Cause::name).collect())).collect()
}

#[pyfunction]
pub fn choose(predictions: &Bound<PyAny>) -> PyResult<Option<&'static str>> {
    let predictions: Vec<(Tee, [f64; 3])> = from_python(predictions)?;
    let bid = |(tee, factors)| (tee, Bid::new(&Platform::reference(tee), factors, 1.0, 0.0, 0.0));
    Ok(rank::best(&predictions.into_iter().map(bid).collect::<Vec<_>>()).map(Tee::name))
}

#[pyfunction]
pub fn signal_names(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
    to_python(py, &Signals::default())?.call_method0("keys")
}

#[pyfunction]
pub fn load_profile(py: Python<'_>, path: PathBuf) -> PyResult<Bound<'_, PyAny>> {
    to_python(py, &Profile::load(&path).map_err(raise)?)
}

#[pyfunction]
pub fn platform_columns<'py>(platform: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    to_python(platform.py(), &PlatformColumns::from(&from_python::<Platform>(platform)?))
}

#[pyfunction]
#[pyo3(signature = (profile, platform, mem_mib=None, cpus=None, time_s=None))]
pub fn signals<'py>(
    profile: &Bound<'py, PyAny>,
    platform: &Bound<'py, PyAny>,
    mem_mib: Option<f64>,
    cpus: Option<u32>,
    time_s: Option<f64>,
) -> PyResult<Bound<'py, PyAny>> {
    let measured = from_python(profile)?;
    let workload = Workload { mem_mib, cpus, nodes: 1, time_s, profile: Some(&measured) };
    let Input { signals, scale, .. } = Input::new(&from_python(platform)?, &workload);
    to_python(profile.py(), &(signals, scale))
}
