//! The outcome of each check, and how it is shown.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Status {
    Passed,
    Warning,
    Failed,
}

/// What a check is about. docs/receipts.md says when each passes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Topic {
    Binding,
    Boot,
    Chain,
    Debug,
    Evidence,
    Measurement,
    Nodes,
    Owner,
    Peers,
    Platform,
    Policy,
    Release,
    ReportData,
    Script,
    Signature,
    Tasks,
    Tcb,
}

#[derive(Debug, Clone, Serialize)]
pub struct Check {
    pub name: Topic,
    pub status: Status,
    pub detail: String,
}

#[derive(Debug, Default, Serialize)]
pub struct Verification {
    pub file: String,
    pub subject: String,
    pub verified: bool,
    pub checks: Vec<Check>,
    /// What the evidence says, with bytes in hexadecimal. It is true only if `verified`.
    pub claims: BTreeMap<&'static str, String>,
    pub proved: Vec<String>,
    pub not_proved: Vec<String>,
}

impl Verification {
    pub fn note(&mut self, name: Topic, status: Status, detail: impl Into<String>) {
        self.checks.push(Check { name, status, detail: detail.into() });
    }

    pub fn check(&mut self, name: Topic, outcome: Result<String, String>) {
        match outcome {
            Ok(detail) => self.note(name, Status::Passed, detail),
            Err(detail) => self.note(name, Status::Failed, detail),
        }
    }

    /// Settles the verdict. Nothing is proved without a good signature, or after any failure.
    pub fn close(&mut self, strict: bool) {
        let acceptable =
            |c: &Check| c.status == Status::Passed || (c.status == Status::Warning && !strict);
        self.verified = self.checks.iter().any(|c| c.name == Topic::Signature)
            && self.checks.iter().all(acceptable);
        if !self.verified {
            self.proved.clear();
            self.not_proved.clear();
        }
    }
}

impl fmt::Display for Verification {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let outcome = if self.verified { "verified" } else { "NOT VERIFIED" };
        let mut lines = vec![format!("{outcome}: {} in {}", self.subject, self.file)];
        for Check { name, status, detail } in &self.checks {
            let status = match status {
                Status::Passed => "ok",
                Status::Warning => "warning",
                Status::Failed => "FAILED",
            };
            lines.push(format!("  {status:<8}{name:<12}{detail}"));
        }
        if self.verified {
            let claims = self.claims.iter().map(|(name, value)| format!("{name} {value}"));
            for (title, items) in [
                ("Claims", &claims.collect()),
                ("Proved", &self.proved),
                ("Not proved", &self.not_proved),
            ] {
                lines.push(format!("{title}:"));
                lines.extend(items.iter().map(|item| format!("  {item}")));
            }
        } else {
            lines.push("Nothing is proved.".into());
        }
        // A receipt's text must not be able to forge a line or drive the terminal.
        lines.iter().try_for_each(|line| writeln!(f, "{}", line.replace(char::is_control, "?")))
    }
}
