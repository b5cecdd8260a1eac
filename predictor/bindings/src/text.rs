//! The text of files that Python parses.

use std::path::PathBuf;

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use pyo3::prelude::*;
use teesched_common::files;

use crate::convert::raise;

#[pyfunction]
pub fn toml_text(bytes: &[u8], path: PathBuf) -> PyResult<String> {
    let not_text = || raise(format!("{} is not text; save it as TOML, in UTF-8", path.display()));
    let text = files::decode(bytes).ok_or_else(not_text)?;
    files::check_letters(&text, &path).map(|()| text.into()).map_err(raise)
}

/// Spreadsheets save CSV in the system's own encoding, and do not say which.
#[pyfunction]
pub fn table_text<'py>(
    py: Python<'py>,
    bytes: &[u8],
    path: PathBuf,
) -> PyResult<Bound<'py, PyAny>> {
    // The guess is slow, so it is made on the start of what is not ASCII. A word or two could be in
    // many encodings; "fr" tips that towards Western European, which most such files are.
    let end = bytes.len().min(encoding_rs::Encoding::ascii_valid_up_to(bytes) + (64 << 10));
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(&bytes[..end], end == bytes.len());
    let (text, _, malformed) = detector.guess(Some(b"fr"), Utf8Detection::Allow).decode(bytes);
    if malformed || text.contains('\0') {
        return Err(raise(format!("{} is not text; save it as CSV, in UTF-8", path.display())));
    }
    // PyO3's own conversion panics where Python would raise MemoryError.
    // SAFETY: the pointer and length are those of live UTF-8, and the result is a new object.
    unsafe {
        let made = pyo3::ffi::PyUnicode_FromStringAndSize(text.as_ptr().cast(), text.len() as _);
        Bound::from_owned_ptr_or_err(py, made)
    }
}
