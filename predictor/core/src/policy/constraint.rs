//! Joining a user's `--constraint` with a platform's.
//!
//! Appending `&feature` is only safe to a plain conjunction: `[plain*1&sev*1]&sev` still gets a
//! plain node, and `--prefer` replaces the constraint altogether.

use super::{Reason, Request};
use teesched_common::site::{Platform, Site};

/// The features of `a&b` or `a,b`; `None` for any richer expression.
fn conjunction(expression: &str) -> Option<Vec<&str>> {
    (!expression.contains(['|', '[', ']', '(', ')', '*']))
        .then(|| expression.split(['&', ',']).filter(|term| !term.is_empty()).collect())
}

/// Features that every node which satisfies `expression` has.
pub fn needed_features(expression: &str) -> Vec<&str> {
    conjunction(expression).unwrap_or_default()
}

pub(super) fn combine(
    site: &Site,
    platform: &Platform,
    request: &Request,
) -> Result<Option<String>, Reason> {
    let Some(own) = platform.constraint.as_deref() else {
        return Ok(request.constraint.map(String::from));
    };
    if request.prefer.is_some() {
        return Err(Reason::Prefer);
    }
    let Some(asked) = request.constraint else { return Ok(Some(own.into())) };
    let marks_a_platform =
        |term: &&str| site.platforms.values().any(|p| p.constraint.as_deref() == Some(term));
    match conjunction(asked) {
        Some(terms) if terms.contains(&own) => Ok(Some(asked.into())),
        Some(terms) if !terms.iter().any(marks_a_platform) => Ok(Some(format!("{asked}&{own}"))),
        None if !asked.contains(['&', ',', '[', '(', '*'])
            && asked.split('|').any(|term| term == own) =>
        {
            Ok(Some(own.into()))
        }
        _ => Err(Reason::Constraint { own: own.into() }),
    }
}
