//! The site file: what it accepts, and what it says about the rest.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use teesched_common::files::{check_trusted, read_text};
use teesched_common::site::{Property, Site};

const SEV: &str = "[platform.a]\ntee = \"sev\"\n";

fn parse(text: &str) -> Result<Site, String> {
    Site::from_toml(text, Path::new("/etc/slurm/teesched.toml")).map_err(|e| e.0)
}

#[test]
fn faults_name_the_value_and_the_remedy() {
    for (addition, says) in [
        ("partiton = \"x\"", "line 3: unknown key `partiton` (did you mean `partition`?)"),
        ("network = \"bridge\"", "unknown value `bridge`; use one of: none, user"),
        ("max_cpus = 1,5", "correct `max_cpus = 1,5`"),
        ("max_cpus = 0", "max_cpus = 0 is out of range"),
        ("partition = \"a,b\"", "\"a,b\" is not a usable name"),
        ("provides = [\"small-tcb\"]", "sev does not give small-tcb"),
        ("qemu.ports = { first = 80, last = 90 }", "starts at 1024 or above"),
        ("qemu.ports = { first = 9000, last = 8000 }", "give a rising range"),
        ("command = [\"env\"]", "`command` would be ignored"),
        ("launcher = \"gramine\"", "gramine cannot run tee \"sev\""),
        ("[level.x]\nneeds = [\"small-tbc\"]", "did you mean `small-tcb`"),
        ("[level.x]", "must list its `needs`"),
        ("[level.none]\nneeds = [\"small-tcb\"]", "`none` must not"),
        ("[[minimum]]\nlevel = \"secret\"\ngroups = [\"g\"]", "unknown level \"secret\""),
        ("[[minimum]]\nlevel = \"enclave\"", "matches no job"),
        ("[[minimum]]\nlevel = \"enclave\"\naccounts = [\"a \"]", "\"a \", which can never"),
        ("[[minimum]]\nlevel = \"enclave\"\naccounts = [\"a,b\"]", "can never match"),
        ("[[minimum]]\nlevel = \"enclave\"\naccounts = [\"a\u{200b}\"]", "a\\u{200b}"),
        ("[[minimum]]\nlevel = \"enclave\"\npartitions = [\"\"]", "can never match"),
        ("[[minimum]]\nlevel = \"enclave\"\ngroups = [\"lab-*\"]", "can never match"),
        ("[[minimum]]\nlevel = \"enclave\"\naccounts = [\"a b\"]", "can never match"),
        ("[[minimum]]\nlevel = \"enclave\"\naccounts = [\"account=a\"]", "can never match"),
        ("allow_users = [\" me\"]", "`allow_users` has"),
    ] {
        let message = parse(&format!("{SEV}{addition}")).unwrap_err();
        assert!(message.contains(says), "{message}");
    }
    assert!(parse("").unwrap_err().contains("defines 0 platforms"));
    assert!(parse(&format!("format = 2\n{SEV}")).unwrap_err().contains("upgrade teesched"));
}

#[test]
fn levels_combine_into_all_their_needs_and_the_lowest_ceiling() {
    let levels = "provides = [\"audited\"]\n[level.legal]\nneeds = [\"audited\"]\nmax_slowdown = 3\n\
                  [level.confidential]\nmax_slowdown = 2";
    let site = parse(&format!("{SEV}{levels}")).unwrap();
    let all = site.requirement(&["none", "Confidential", "legal", "restricted"]).unwrap();
    assert_eq!((all.level.as_str(), all.max_slowdown), ("restricted+legal", Some(2.0)));
    let needs: Vec<_> = all.needs.iter().map(Property::to_string).collect();
    assert_eq!(needs, ["audited", "encrypted-memory", "memory-integrity"]);
}

#[test]
fn format_1_opens_however_an_editor_saved_it() {
    let text = include_str!("data/site-1.toml");
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let wide: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("teesched.toml");
    let clean = Site::from_toml(text, &path).unwrap();
    assert_eq!((clean.platforms.len(), &clean.state_dir), (3, &folder.path().join("state")));
    let latin_1 = [b"# Lo\xefc\n", text.trim_end().as_bytes(), b" # caf\xe9"].concat();
    for saved in [windows.into_bytes(), wide, latin_1] {
        fs::write(&path, saved).unwrap();
        assert_eq!(Site::load(&path).unwrap(), clean);
    }
    assert!(read_text(&path, 10).unwrap_err().0.contains("larger than the limit"));
}

#[test]
fn a_file_is_unsafe_if_others_can_replace_it_or_a_link_to_it() {
    let me = nix::unistd::geteuid().as_raw();
    let folder = tempfile::tempdir().unwrap();
    let (file, open) = (folder.path().join("file"), folder.path().join("open"));
    let chmod = |path, mode| fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
    fs::write(&file, "").unwrap();
    fs::create_dir(&open).unwrap();
    symlink(&file, open.join("link")).unwrap();
    chmod(folder.path(), 0o755);
    chmod(&file, 0o644);
    chmod(&open, 0o777);
    assert_eq!(check_trusted(&file, me), Ok(()));
    assert!(check_trusted(&open.join("link"), me).unwrap_err().0.contains("chmod go-w"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_damaged_file_is_refused_or_keeps_the_default_levels(at in any::<prop::sample::Index>(), cut in 0..40usize, junk in "\\PC{0,8}") {
        let text = include_str!("data/site-1.toml");
        let at = at.index(text.len());
        match parse(&format!("{}{junk}{}", &text[..at], text.get(at + cut..).unwrap_or(""))) {
            Ok(site) => prop_assert!(!site.requirement(&["enclave"]).unwrap().is_none()),
            Err(message) => prop_assert!(message.starts_with("/etc/slurm/teesched.toml: ")),
        }
    }
}

#[test]
fn a_name_or_path_that_is_not_utf_8_is_refused_by_its_line() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let load = |setting: &[u8]| {
        fs::write(&file, [b"# caf\xe9\n", setting, b"\n", SEV.as_bytes()].concat()).unwrap();
        Site::load(file.path()).map_err(|e| e.0)
    };
    assert_eq!(load("state_dir = '/café'".as_bytes()).unwrap().state_dir, Path::new("/café"));
    for setting in [
        &b"state_dir = \"/caf\xe9\""[..],
        b"state_dir = '/#caf\xe9'",
        b"minimum = [{ level = 'enclave', accounts = ['caf\xe9'] }]",
    ] {
        let message = load(setting).unwrap_err();
        assert!(message.contains("line 2: ") && message.ends_with("as UTF-8"), "{message}");
    }
}
