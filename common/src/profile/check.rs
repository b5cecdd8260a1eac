//! Reading a profile strictly: the controller does this with whatever a user sends.

use serde_json::Value;

use super::lack::{Lack, MAX_LACKS, MAX_NAME, is_plain};
use super::{FORMAT, MAX_BYTES, MAX_TEXT, Profile, Traffic, label};
use crate::{Error, Result, fail};

const REMEDY: &str = "correct it, or make a new profile with `teesched profile`";
const MAX_CURVE_POINTS: usize = 64;
const MAX_SOURCES: usize = 64;
/// Ten years, and that on 30,000 CPUs.
const MAX_ELAPSED_S: f64 = 3.2e8;
const MAX_CPU_S: f64 = 1e13;
/// 256 TiB. Address space is cheap, so its limit is far higher.
const MAX_RESIDENT_MIB: f64 = 268_435_456.0;
const MAX_VIRTUAL_MIB: f64 = 1e14;
/// Linux has at most 2^22 tasks.
const MAX_TASKS: f64 = 4_194_304.0;
/// Two of them add up without overflow.
const MAX_COUNT: f64 = 9e18;
const MAX_TURNOVER: f64 = 1e10;

pub fn parse(text: &str) -> Result<Profile> {
    if text.len() as u64 > MAX_BYTES {
        fail!("the profile is larger than the limit of {} KiB; {REMEDY}", MAX_BYTES / 1024);
    }
    let text = text.trim_start_matches('\u{feff}');
    // What teesched wrote needs no tidying, which takes the controller several times as long.
    if let (true, Ok(profile @ Profile { format: FORMAT, .. })) =
        (text.starts_with('{'), serde_json::from_str(text))
    {
        return Ok(profile);
    }
    let mut value: Value = serde_json::from_str(text).map_err(|e| syntax_error(text, &e))?;
    tidy(&mut value);
    let Some(format) = value.get("format") else {
        fail!(
            "not a profile: it has no `format`; add \"format\": {FORMAT}, or make one with `teesched profile`"
        );
    };
    if *format != FORMAT {
        let format = label(&format.to_string());
        fail!("profile format {format} is not {FORMAT}; make one with `teesched profile`");
    }
    serde_path_to_error::deserialize(&value).map_err(|error| type_error(&error))
}

fn syntax_error(text: &str, error: &serde_json::Error) -> Error {
    let lines_before = text.split_inclusive('\n').take(error.line().saturating_sub(1));
    let offset = lines_before.map(str::len).sum::<usize>() + error.column();
    let before = String::from_utf8_lossy(&text.as_bytes()[..offset.min(text.len())]);
    let key = before.rmatch_indices(':').find_map(|(colon, _)| {
        Some(before[..colon].trim_end().strip_suffix('"')?.rsplit_once('"')?.1)
    });
    Error(match key {
        Some(key) => format!("not a profile: {error}, after `{}`; {REMEDY}", label(key)),
        None => format!(
            "not a profile ({error}); make one with `teesched profile`, \
             whose --import reads the output of perf stat, GNU time, sacct and seff"
        ),
    })
}

/// Null is the same as absent, and people write counts as `2e9`.
fn tidy(value: &mut Value) {
    match value {
        Value::Object(map) => {
            map.retain(|_, inner| !inner.is_null());
            map.values_mut().for_each(tidy);
        }
        Value::Number(number) if number.is_f64() => {
            let is_count = |n: &f64| n.fract() == 0.0 && (0.0..=MAX_COUNT).contains(n);
            if let Some(count) = number.as_f64().filter(is_count) {
                *value = (count as u64).into();
            }
        }
        _ => {}
    }
}

fn type_error(error: &serde_path_to_error::Error<serde_json::Error>) -> Error {
    let path = error.path().to_string();
    let key = label(path.split('[').next().unwrap_or_default());
    let fault = error.inner().to_string();
    let (found, expected) = fault.rsplit_once(", expected ").unwrap_or((&fault, "another value"));
    let expected = match expected {
        "u32" | "u64" | "i32" => "a whole number that is in range and not negative",
        "f64" => "a number, without quotes or a unit",
        other if other.starts_with("struct") => "an object",
        other => other,
    };
    Error(format!("the profile's `{key}` needs {expected} ({}); {REMEDY}", label(found)))
}

fn within(key: &str, value: Option<f64>, low: f64, high: f64) -> Result<()> {
    match value {
        Some(value) if !(low..=high).contains(&value) => {
            fail!("the profile's `{key}` is {value:?}, outside {low} to {high}; {REMEDY}")
        }
        _ => Ok(()),
    }
}

fn printable(key: &str, text: Option<&String>) -> Result<()> {
    if text.is_some_and(|text| text.len() > MAX_TEXT || text.contains(char::is_control)) {
        fail!("the profile's `{key}` is longer than {MAX_TEXT} bytes or not printable; {REMEDY}");
    }
    Ok(())
}

impl Profile {
    /// Checks that every value could have been measured.
    pub fn check(&self) -> Result<()> {
        let count = |value: Option<u64>| value.map(|n| n as f64);
        let probe = self.probe.clone().unwrap_or_default();
        let (job, smaller) = (self.job.as_ref(), self.smaller.as_ref());
        let amounts = [
            ("elapsed_s", self.elapsed_s, MAX_ELAPSED_S),
            ("unloaded_s", self.unloaded_s, MAX_ELAPSED_S),
            ("smaller.cpu_s", smaller.map(|run| run.cpu_s), MAX_CPU_S),
            ("smaller.elapsed_s", smaller.and_then(|run| run.elapsed_s), MAX_ELAPSED_S),
            (
                "smaller.peak_resident_mib",
                smaller.and_then(|run| run.peak_resident_mib),
                MAX_RESIDENT_MIB,
            ),
            ("cpu_s", self.cpu_s, MAX_CPU_S),
            ("system_s", self.system_s, MAX_CPU_S),
            ("peak_resident_mib", self.peak_resident_mib, MAX_RESIDENT_MIB),
            ("peak_virtual_mib", self.peak_virtual_mib, MAX_VIRTUAL_MIB),
            ("peak_process_virtual_mib", self.peak_process_virtual_mib, MAX_VIRTUAL_MIB),
            ("peak_threads", count(self.peak_threads), MAX_TASKS),
            ("peak_processes", count(self.peak_processes), MAX_TASKS),
            ("probe.noise", probe.noise, 100.0),
            ("machine.l2_mib", self.machine.l2_mib, MAX_RESIDENT_MIB),
            ("machine.llc_mib", self.machine.llc_mib, MAX_RESIDENT_MIB),
            ("machine.cpus", self.machine.cpus.map(f64::from), MAX_TASKS),
            ("job.started", job.map(|job| job.started), 1e12),
        ];
        let totals = self.totals().into_iter().map(|(key, value)| (key, count(value), MAX_COUNT));
        for (key, value, limit) in amounts.into_iter().chain(totals) {
            within(key, value, 0.0, limit)?;
        }
        within("probe.ssbd_ratio", probe.ssbd_ratio, 0.01, 1000.0)?;
        printable("program", self.program.as_ref())?;
        printable("uncounted", self.uncounted.as_ref())?;
        printable("machine.cpu", self.machine.cpu.as_ref())?;
        printable("machine.kernel", self.machine.kernel.as_ref())?;
        printable("machine.affinity", self.machine.affinity.as_ref())?;
        printable("job.id", job.map(|job| &job.id))?;
        printable("job.host", job.map(|job| &job.host))?;
        printable("guest.platform", self.guest.as_ref().map(|guest| &guest.platform))?;
        check_lacks(self.lacks())?;
        within("nodes", self.nodes.map(f64::from), 1.0, MAX_TASKS)?;
        self.traffic.as_ref().map_or(Ok(()), check_traffic)?;
        if self.sources.len() > MAX_SOURCES {
            fail!("the profile's `sources` has more than {MAX_SOURCES} entries; {REMEDY}");
        }
        for (key, source) in &self.sources {
            printable("sources", Some(key))?;
            printable(&format!("sources.{key}.from"), Some(&source.from))?;
            within(&format!("sources.{key}.coverage"), source.coverage, 0.0, 1.0)?;
        }
        for (key, curve) in [("page_misses", &self.page_misses), ("line_misses", &self.line_misses)]
        {
            let points = curve.as_ref().map_or(&[][..], |curve| &curve.0);
            check_curve(key, points, MAX_COUNT)?;
            if let Some(pair) = points.windows(2).find(|pair| pair[0][1] < pair[1][1]) {
                let size = pair[1][0];
                fail!(
                    "the profile's `{key}` rises at {size} MiB, but more memory never misses more; {REMEDY}"
                );
            }
        }
        let turnover = self.footprint.as_ref().map_or(&[][..], |footprint| &footprint.turnover);
        check_curve("footprint.turnover", turnover, MAX_TURNOVER)
    }
}

fn check_lacks(lacks: &[Lack]) -> Result<()> {
    if lacks.len() > MAX_LACKS {
        fail!("the profile's `enclave_lacks` has more than {MAX_LACKS} entries; {REMEDY}");
    }
    let mut names = lacks.iter().flat_map(|lack| [&lack.detail, &lack.program]).flatten();
    if names.any(|name| name.len() > MAX_NAME || !name.chars().all(is_plain)) {
        fail!(
            "the profile's `enclave_lacks` has a name that is longer than {MAX_NAME} bytes, \
             or has more than letters, digits and ._-+/@? in it; {REMEDY}"
        );
    }
    Ok(())
}

fn check_traffic(traffic: &Traffic) -> Result<()> {
    within("traffic.ranks", traffic.ranks.map(f64::from), 2.0, MAX_TASKS)?;
    printable("traffic.uncounted", traffic.uncounted.as_ref())?;
    for crossing in &traffic.across {
        within("traffic.across.nodes", Some(crossing.nodes.into()), 2.0, MAX_TASKS)?;
    }
    let points = traffic.across.iter().map(|crossing| [crossing.nodes.into(), 0.0]);
    check_curve("traffic.across", &points.collect::<Vec<_>>(), 0.0)
}

fn check_curve(key: &str, points: &[[f64; 2]], most: f64) -> Result<()> {
    if points.len() > MAX_CURVE_POINTS {
        fail!(
            "the profile's `{key}` has {} points, over the limit of {MAX_CURVE_POINTS}; {REMEDY}",
            points.len()
        );
    }
    for [size, figure] in points {
        within(key, Some(*size), 0.001, MAX_VIRTUAL_MIB)?;
        within(key, Some(*figure), 0.0, most)?;
    }
    if let Some(pair) = points.windows(2).find(|pair| pair[0][0] >= pair[1][0]) {
        let (earlier, later) = (pair[0][0], pair[1][0]);
        fail!(
            "the profile's `{key}` has size {later} after {earlier}, but sizes must grow; {REMEDY}"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::{Map, json};

    use super::*;

    const SAMPLE: &str = include_str!("../../../tests/profiler/data/profile-v1.json");

    fn with(members: &str) -> Result<Profile> {
        Profile::from_json(&format!(r#"{{"format": 1, {members}}}"#))
    }

    #[test]
    fn the_stored_sample_loads_and_travels_in_a_few_kib() {
        let profile = Profile::from_json(SAMPLE).unwrap();
        let compact = serde_json::to_string(&profile).unwrap();
        assert!(profile.footprint.is_some() && compact.len() < 3072);
        assert_eq!(Profile::from_json(&compact).unwrap(), profile);
    }

    #[test]
    fn a_hand_written_profile_needs_few_keys() {
        let profile =
            with(r#""syscalls": 2e6, "cpu_s": 3, "machine": null, "note": [-1]"#).unwrap();
        assert_eq!(
            (profile.syscalls, profile.cpu_s, profile.loads),
            (Some(2_000_000), Some(3.0), None)
        );
    }

    fn lacking(count: usize, program: &str) -> String {
        let lacks = vec![json!({"what": "mpi", "program": program}); count];
        format!(r#""enclave_lacks": {}"#, json!(lacks))
    }

    #[test]
    fn only_a_whole_traced_run_shows_that_a_job_works_in_an_enclave() {
        let works = |members: &str| with(members).unwrap().works_in_an_enclave();
        assert!(works(r#""enclave_lacks": [], "exit_code": 0"#));
        assert!(!works(r#""enclave_lacks": [], "exit_code": 1"#));
        assert!(!works(r#""enclave_lacks": [], "partial": true"#));
        assert!(!works(r#""enclave_lacks": null"#) && !works(&lacking(16, "a")));
        assert!(!works(r#""enclave_lacks": [{"what": "of-a-later-release"}]"#));
        assert_eq!(Profile::from_json(SAMPLE).unwrap().enclave_lacks, None);
    }

    #[test]
    fn a_refusal_names_the_key() {
        let long_curve: Vec<_> = (1..100).map(|size| [size, 1]).collect();
        for (members, key) in [
            (r#""cpu_s": -1"#.into(), "`cpu_s`"),
            (r#""elapsed_s": 1e300"#.into(), "`elapsed_s`"),
            (r#""elapsed_s": 1e999"#.into(), "`elapsed_s`"),
            ("\n\"cpu_s\": 1,\n\"peak_resident_mib\" : NaN".into(), "`peak_resident_mib`"),
            (r#""peak_resident_mib": "4G""#.into(), "`peak_resident_mib`"),
            (r#""syscalls": -5"#.into(), "`syscalls`"),
            (r#""loads": 18446744073709551615"#.into(), "`loads`"),
            (r#""peak_threads": 1.5"#.into(), "`peak_threads`"),
            (r#""probe": {"ssbd_ratio": 0}"#.into(), "`probe.ssbd_ratio`"),
            (r#""machine": {"cpus": "two"}"#.into(), "`machine.cpus`"),
            (r#""sources": {"loads": {"coverage": 2}}"#.into(), "`sources.loads.coverage`"),
            (r#""footprint": {"turnover": [[2, 1], [2, 0]]}"#.into(), "`footprint.turnover`"),
            (r#""footprint": {"turnover": [[2]]}"#.into(), "`footprint.turnover`"),
            (format!(r#""footprint": {{"turnover": {long_curve:?}}}"#), "`footprint.turnover`"),
            (r#""page_misses": [[1, 5], [2, 6]]"#.into(), "`page_misses`"),
            (r#""line_misses": [[1, -5]]"#.into(), "`line_misses`"),
            (r#""smaller": {"cpu_s": -1}"#.into(), "`smaller.cpu_s`"),
            (r#""program": "a\nb""#.into(), "`program`"),
            (r#""enclave_lacks": true"#.into(), "`enclave_lacks`"),
            (r#""enclave_lacks": [{"program": "a"}]"#.into(), "`enclave_lacks`"),
            (lacking(1, "a b"), "`enclave_lacks`"),
            (lacking(1, "a\u{202e}"), "`enclave_lacks`"),
            (lacking(1, &"a".repeat(41)), "`enclave_lacks`"),
            (lacking(17, "a"), "`enclave_lacks`"),
            (format!(r#""program": "{}""#, "x".repeat(300)), "`program`"),
        ] {
            let message = with(&members).unwrap_err().0;
            assert!(message.contains(key), "{members}: {message}");
        }
    }

    #[test]
    fn other_documents_are_not_profiles() {
        for text in
            ["", "[1]", "{}", "1", r#"{"format": 2}"#, r#"{"format": "1"}"#, &"[".repeat(9999)]
        {
            assert!(Profile::from_json(text).unwrap_err().0.contains("teesched profile"), "{text}");
        }
    }

    fn any_value() -> impl Strategy<Value = Value> {
        let leaf = prop_oneof![
            any::<f64>().prop_map(|n| json!(n)),
            any::<i64>().prop_map(|n| json!(n)),
            (0..5000).prop_map(|n| json!(n)),
            "(?s).{0,400}".prop_map(|text| json!(text)),
        ];
        leaf.prop_recursive(2, 8, 3, |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
                ("turnover|noise|cpus|from|(?s:.{0,9})", inner).prop_map(|(k, v)| json!({ k: v })),
            ]
        })
    }

    fn usable_or_refused_in_one_line(text: &str) {
        match Profile::from_json(text) {
            Ok(profile) => {
                for size in [0.0, 1.5, 93.0, 1e9] {
                    let turnover = profile.footprint.as_ref().and_then(|f| f.turnover_at(size));
                    assert!(turnover.is_none_or(|rate| rate.is_finite() && rate >= 0.0));
                }
                assert!(profile.cpu_s.is_none_or(|s| s.is_finite() && s >= 0.0));
                let again = Profile::from_json(&serde_json::to_string(&profile).unwrap());
                assert_eq!(again, Ok(profile));
            }
            Err(Error(message)) => {
                assert!(message.len() < 1024 && !message.contains(char::is_control), "{message}");
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 1000,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn any_value_under_any_key_is_safe(key: prop::sample::Index, value in any_value()) {
            let mut map: Map<String, Value> = serde_json::from_str(SAMPLE).unwrap();
            let key = map.keys().nth(key.index(map.len())).unwrap().clone();
            map.insert(key, value);
            usable_or_refused_in_one_line(&Value::Object(map).to_string());
        }

        #[test]
        fn any_damage_to_the_text_is_safe(at in 0..SAMPLE.len(), cut in 0..9_usize, new in "[-e.0-9\":,é]{0,4}") {
            let rest = &SAMPLE[(at + cut).min(SAMPLE.len())..];
            usable_or_refused_in_one_line(&format!("{}{new}{rest}", &SAMPLE[..at]));
        }
    }
}
