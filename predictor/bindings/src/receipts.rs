//! A user's receipts.

use std::path::PathBuf;

use pyo3::prelude::*;
use teesched_common::receipt::{Folder, Receipt};

use crate::convert::{raise, to_python};

#[pyclass(frozen, module = "teesched._core")]
pub struct Receipts(Folder);

#[pymethods]
impl Receipts {
    #[new]
    #[pyo3(signature = (folder=None))]
    fn new(folder: Option<PathBuf>) -> PyResult<Self> {
        folder.map_or_else(Folder::open, |path| Ok(Folder::at(path))).map(Self).map_err(raise)
    }

    #[pyo3(signature = (job, cluster=None))]
    fn of_job(&self, job: &str, cluster: Option<&str>) -> PyResult<Vec<PathBuf>> {
        self.0.of_job(job, cluster).map_err(raise)
    }
}

#[pyfunction]
pub fn read_receipt(py: Python<'_>, path: PathBuf) -> PyResult<Bound<'_, PyAny>> {
    to_python(py, &Receipt::read(&path).map_err(raise)?)
}
