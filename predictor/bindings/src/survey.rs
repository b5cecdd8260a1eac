//! `teesched survey`: sacct's output goes in, and the totals come out.

use std::path::PathBuf;

use pyo3::prelude::*;
use teesched_common::site::Site;
use teesched_predictor::model::Model;
use teesched_survey::Reader;

use crate::convert::{from_python, raise, to_python};

#[pyclass(module = "teesched._core")]
pub struct Survey(Option<(Reader, Model)>);

const SPENT: &str = "this survey has finished; make another";

#[pymethods]
impl Survey {
    #[new]
    fn new(selection: &Bound<PyAny>, config: Option<PathBuf>) -> PyResult<Self> {
        let mut site = Site::discover(config.as_deref()).map_err(raise)?;
        let model = Model::for_site(&site).map_err(raise)?;
        if Site::find(config.as_deref()).is_none() {
            site.platforms.clear();
        }
        Ok(Self(Some((Reader::new(site, from_python(selection)?), model))))
    }

    fn read(&mut self, piece: &[u8]) -> PyResult<()> {
        let (reader, _) = self.0.as_mut().ok_or_else(|| raise(SPENT))?;
        reader.read(piece).map_err(|error| raise(format!("{error:#}")))
    }

    fn finish<'py>(&mut self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let (reader, model) = self.0.take().ok_or_else(|| raise(SPENT))?;
        to_python(py, &reader.finish(&model).map_err(|error| raise(format!("{error:#}")))?)
    }
}
