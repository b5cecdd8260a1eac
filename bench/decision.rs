//! Prints the median microseconds of one decision over the six reference platforms.

use std::hint::black_box;
use std::path::Path;
use std::time::Instant;

use teesched_common::profile::Profile;
use teesched_common::site::Site;
use teesched_predictor::model::Model;
use teesched_predictor::policy::{Request, decide};

const ROUNDS: usize = 101;
const DECISIONS: u32 = 500;

fn main() -> teesched_common::Result<()> {
    let profile = Profile::load(Path::new(&std::env::args().nth(1).unwrap_or_default()))?;
    let site = Site::reference();
    let request = Request {
        levels: vec!["confidential".into()],
        mem_mib: Some(8192),
        cpus: Some(8),
        time_s: Some(3600.0),
        profile: Some(&profile),
        ..Request::default()
    };
    let mut rounds = [0.0; ROUNDS];
    for round in &mut rounds {
        let start = Instant::now();
        for _ in 0..DECISIONS {
            black_box(decide(&site, Model::shipped(), black_box(&request))?);
        }
        *round = start.elapsed().as_secs_f64() * 1e6 / f64::from(DECISIONS);
    }
    rounds.sort_by(f64::total_cmp);
    println!("{}", rounds[ROUNDS / 2]);
    Ok(())
}
