//! One profile for a job on several nodes: each figure is the largest that any node had.
//!
//! So the nodes need nothing but the profile to meet in, and may report in any order and often.

use teesched_common::profile::Profile;

use crate::array;

/// Joins one node's report to what the others, and its own earlier ones, have saved. The caller
/// says how the job ended.
pub fn joined(saved: &Profile, own: &Profile) -> Profile {
    let mut whole = array::largest(&[saved, own]);
    // Counts only grow, and some are read only at the end, so the larger brings its source.
    for ((key, theirs), (_, ours)) in saved.totals().into_iter().zip(own.totals()) {
        let (count, from) = if theirs > ours { (theirs, saved) } else { (ours, own) };
        whole.sources.extend(from.sources.get(key).map(|source| (key.into(), source.clone())));
        if let Some(total) = whole.total_mut(key) {
            *total = count;
        }
    }
    whole
}
