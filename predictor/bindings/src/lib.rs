//! `teesched._core`: prediction, and the rules that Rust owns, for Python. `_core.pyi` describes it.

// PyO3 hands arguments over by value.
#![allow(clippy::needless_pass_by_value)]

mod convert;
mod decide;
mod model;
mod question;
mod receipts;
mod survey;
mod text;

#[pyo3::pymodule]
mod _core {
    use std::path::PathBuf;

    use pyo3::prelude::*;
    use teesched_common::load::{self, Load};
    use teesched_common::site::{self, Platform, QemuSettings, Site, Tee};
    use teesched_common::{asked, comment, files, slurm, units};

    #[pymodule_export]
    use crate::convert::TeeschedError;
    use crate::convert::{from_python, raise, to_python};
    #[pymodule_export]
    use crate::decide::decide;
    #[pymodule_export]
    use crate::model::{
        Model, Rows, causes, choose, doubts, load_profile, platform_columns, signal_names, signals,
    };
    #[pymodule_export]
    use crate::receipts::{Receipts, read_receipt};
    #[pymodule_export]
    use crate::survey::Survey;
    #[pymodule_export]
    use crate::text::{table_text, toml_text};

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        module.add("LEVEL_VARIABLES", asked::VARIABLES)?;
        module.add("SURVEY_COLUMNS", teesched_survey::COLUMNS)?;
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }

    #[pyfunction]
    fn load_site(py: Python<'_>, config: Option<PathBuf>) -> PyResult<Bound<'_, PyAny>> {
        let mut site = Site::discover(config.as_deref()).map_err(raise)?;
        for platform in site.platforms.values_mut() {
            *platform = Platform {
                launcher: Some(platform.launcher()),
                partition: Some(platform.partition().into()),
                runtime: Some(platform.runtime().into()),
                can_fork: Some(platform.can_fork()),
                epc_mib: platform.epc_mib(),
                idle_poll: Some(platform.idle_poll()),
                qemu: QemuSettings {
                    pin_vcpus: Some(platform.pin_vcpus()),
                    huge_pages: Some(platform.huge_pages()),
                    ..platform.qemu.clone()
                },
                ..platform.clone()
            };
        }
        let (path, by_account) = (Site::find(config.as_deref()), site.has_rules_by_account());
        to_python(py, &(path, site.model_path(), site.load_path(), by_account, site))
    }

    #[pyfunction]
    fn links_nodes(platform: &Bound<PyAny>) -> PyResult<bool> {
        Ok(from_python::<Platform>(platform)?.links_nodes())
    }

    /// A level with which an unsealed job can go to the platform, if possible one with no ceiling.
    #[pyfunction]
    fn plain_level(platform: &str, config: Option<PathBuf>) -> PyResult<Option<String>> {
        let site = Site::discover(config.as_deref()).map_err(raise)?;
        let met = site.levels_met(site.platform(platform).map_err(raise)?);
        let asked =
            met.into_iter().filter_map(|name| Some((site.requirement(&[&name]).ok()?, name)));
        let plain = asked.filter(|(needs, _)| !needs.is_none() && !needs.is_sealed());
        Ok(plain.min_by_key(|(needs, _)| needs.max_slowdown.is_some()).map(|(_, name)| name))
    }

    #[pyfunction]
    fn tees() -> Vec<(&'static str, Option<&'static str>)> {
        Tee::HARDWARE.map(|tee| (tee.name(), tee.key_slot_pool())).into()
    }

    #[pyfunction]
    fn check_load(path: PathBuf) -> PyResult<bool> {
        Load::read(&path).map(|snapshot| snapshot.is_fresh(load::now())).map_err(raise)
    }

    #[pyfunction]
    fn stamp_load(json: &str) -> PyResult<String> {
        Load::stamp(json).map_err(raise)
    }

    #[pyfunction]
    fn group_exists(name: &str) -> bool {
        site::group_exists(name)
    }

    #[pyfunction]
    fn label(name: &str, emulated: bool) -> String {
        site::label(name, emulated)
    }

    #[pyfunction]
    fn read_comment<'py>(py: Python<'py>, text: &str) -> PyResult<Bound<'py, PyAny>> {
        to_python(py, &comment::read(text))
    }

    #[pyfunction]
    fn has_refusal(text: &str, job_id: u32, submitted: i64) -> bool {
        comment::has_refusal(text, job_id, submitted)
    }

    #[pyfunction]
    fn mib(text: &str) -> PyResult<u64> {
        units::mib(text).map_err(raise)
    }

    #[pyfunction]
    fn minutes(text: &str) -> PyResult<u64> {
        units::minutes(text).map_err(raise)
    }

    #[pyfunction]
    fn slurm_conf() -> PathBuf {
        slurm::conf_path()
    }

    #[pyfunction]
    fn array_indices(text: &str) -> Option<Vec<usize>> {
        Some(slurm::array::ranges(text)?.into_iter().flatten().collect())
    }

    #[pyfunction]
    fn gres_total(listed: &str, name: &str) -> u64 {
        slurm::gres::total(listed, name)
    }

    #[pyfunction]
    fn hostnames(list: &str) -> Option<Vec<String>> {
        slurm::hostlist::expand(list)
    }

    #[pyfunction]
    fn needed_features(constraint: &str) -> Vec<&str> {
        teesched_predictor::policy::needed_features(constraint)
    }

    #[pyfunction]
    fn munge_socket(auth_info: &str) -> Option<&str> {
        slurm::munge_socket(auth_info)
    }

    #[pyfunction]
    fn check_trusted(path: PathBuf, admin: u32) -> PyResult<()> {
        files::check_trusted(&path, admin).map_err(raise)
    }
}
