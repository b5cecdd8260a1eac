//! Values and errors on their way between Rust and Python.

use pyo3::create_exception;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

create_exception!(
    teesched,
    TeeschedError,
    PyValueError,
    "A fault whose message names the value and the remedy."
);

pub fn raise(error: impl std::fmt::Display) -> PyErr {
    TeeschedError::new_err(error.to_string())
}

pub fn to_python<'py>(
    py: Python<'py>,
    value: &impl serde::Serialize,
) -> PyResult<Bound<'py, PyAny>> {
    pythonize::pythonize(py, value).map_err(raise)
}

pub fn from_python<T: serde::de::DeserializeOwned>(value: &Bound<PyAny>) -> PyResult<T> {
    pythonize::depythonize(value).map_err(raise)
}
