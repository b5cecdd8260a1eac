//! `teesched._core`: the Rust core for Python. Structured values cross as JSON text.

mod decide;
mod model;

use std::borrow::Cow;
use std::path::PathBuf;

use pyo3::create_exception;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use teesched_core::site::{Platform, Site};

create_exception!(
    teesched,
    TeeschedError,
    PyValueError,
    "A fault whose message names the value and the remedy."
);

fn raise(error: impl std::fmt::Display) -> PyErr {
    TeeschedError::new_err(error.to_string())
}

/// The site that commands use, with its `path` and each platform's defaults filled in.
#[pyfunction]
#[pyo3(signature = (config=None))]
#[allow(clippy::needless_pass_by_value)]
fn load_site(config: Option<PathBuf>) -> PyResult<String> {
    let mut site = Site::discover(config.as_deref()).map_err(raise)?;
    for platform in site.platforms.values_mut() {
        *platform = Platform {
            launcher: Some(platform.launcher()),
            partition: Some(platform.partition().into()),
            runtime: Some(platform.runtime().into()),
            epc_mib: platform.epc_mib(),
            ..platform.clone()
        };
    }
    let mut value = serde_json::to_value(&site).map_err(raise)?;
    value["path"] = serde_json::to_value(Site::find(config.as_deref())).map_err(raise)?;
    value["model_path"] = serde_json::to_value(site.model_path()).map_err(raise)?;
    Ok(value.to_string())
}

/// Raises unless only root and `admin` can change `path`.
#[pyfunction]
#[allow(clippy::needless_pass_by_value)]
fn check_trusted(path: PathBuf, admin: u32) -> PyResult<()> {
    teesched_core::files::check_trusted(&path, admin).map_err(raise)
}

#[pyfunction]
fn user_data_dir() -> PyResult<PathBuf> {
    teesched_core::files::user_data_dir().map_err(raise)
}

/// The text of a file's bytes, or None if they are not text.
#[pyfunction]
fn decode<'py>(py: Python<'py>, data: &[u8]) -> PyResult<Option<Bound<'py, PyAny>>> {
    // PyO3's own conversion panics where Python would raise MemoryError.
    let convert = |text: Cow<str>| {
        // SAFETY: the pointer and length are those of live UTF-8, and the result is a new object.
        unsafe {
            let made =
                pyo3::ffi::PyUnicode_FromStringAndSize(text.as_ptr().cast(), text.len() as _);
            Bound::from_owned_ptr_or_err(py, made)
        }
    };
    teesched_core::files::decode(data).map(convert).transpose()
}

/// The receipts of `JOBID[.STEP[.TASK]]` in the user's directory, the batch script's first.
#[pyfunction]
#[pyo3(signature = (job, cluster=None))]
fn receipts(job: &str, cluster: Option<&str>) -> PyResult<Vec<PathBuf>> {
    teesched_core::receipt::Folder::open().and_then(|all| all.of_job(job, cluster)).map_err(raise)
}

#[pymodule]
fn _core(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("TeeschedError", module.py().get_type::<TeeschedError>())?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<model::Model>()?;
    module.add_class::<model::Rows>()?;
    module.add_function(wrap_pyfunction!(decide::decide, module)?)?;
    module.add_function(wrap_pyfunction!(model::causes, module)?)?;
    module.add_function(wrap_pyfunction!(model::load_profile, module)?)?;
    module.add_function(wrap_pyfunction!(model::signals, module)?)?;
    module.add_function(wrap_pyfunction!(decode, module)?)?;
    module.add_function(wrap_pyfunction!(receipts, module)?)?;
    module.add_function(wrap_pyfunction!(load_site, module)?)?;
    module.add_function(wrap_pyfunction!(check_trusted, module)?)?;
    module.add_function(wrap_pyfunction!(user_data_dir, module)?)
}
