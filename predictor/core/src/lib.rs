//! Predicting a job's slowdown on each platform, and choosing one.

pub mod model;
pub mod policy;
