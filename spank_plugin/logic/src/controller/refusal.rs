//! A submission that is turned down: the message for its user, and the codes for the audit log.

use std::collections::BTreeSet;

use teesched_common::refusal::Code;
use teesched_predictor::policy::{Candidate, Choice, Reason};

#[derive(Debug)]
pub struct Refusal {
    pub codes: Vec<Code>,
    pub message: String,
}

impl Refusal {
    pub fn new(code: Code, reason: &str) -> Self {
        Self { codes: vec![code], message: format!("refused: {reason}") }
    }

    pub fn site_fault(code: Code, fault: &str) -> Self {
        Self::new(
            code,
            &format!("TEE jobs cannot run until your administrator fixes this: {fault}"),
        )
    }

    pub fn of_choice(choice: &Choice) -> Self {
        let reasons = choice.candidates.iter().flat_map(Candidate::decisive_reasons);
        let mut codes: BTreeSet<Code> = reasons.map(Reason::code).collect();
        // Platforms that were never in question say little about why the job was refused.
        codes.retain(|code| ![Code::Level, Code::OtherPlatform].contains(code));
        let codes = if codes.is_empty() { vec![Code::Level] } else { Vec::from_iter(codes) };
        Self { codes, message: choice.message() }
    }
}
