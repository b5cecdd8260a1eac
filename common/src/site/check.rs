//! Parsing the site file strictly, with errors that say what to type instead.

use super::spelling::suggestion;
use super::{FORMAT, HugePages, Launcher, Platform, Property, Site, Tee, level};
use crate::{Error, Result, fail};

const MAX_PLATFORMS: usize = 64;

pub(super) fn parse(text: &str) -> Result<Site> {
    let mut site: Site = toml::from_str(text).map_err(|e| syntax_error(text, &e))?;
    if site.format != FORMAT {
        fail!(
            "format {} is not known to this release, which reads {FORMAT}; upgrade teesched",
            site.format
        );
    }
    if !(1..=MAX_PLATFORMS).contains(&site.platforms.len()) {
        fail!(
            "it defines {} platforms; give 1 to {MAX_PLATFORMS} [platform.NAME] tables",
            site.platforms.len()
        );
    }
    for name in &site.default_partitions {
        check_name("default partition", name)?;
    }
    level::add_defaults(&mut site.levels);
    for (name, platform) in &mut site.platforms {
        platform.name.clone_from(name);
        check_platform(platform).map_err(|e| Error(format!("[platform.{name}]: {e}")))?;
    }
    check_levels(&site)?;
    Ok(site)
}

fn syntax_error(text: &str, error: &toml::de::Error) -> Error {
    let offset = error.span().map_or(0, |span| span.start);
    let line = 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
    let message = error.message().trim_end();
    // serde writes: unknown field `a`, expected one of `b`, `c`
    let mut quoted = message.split('`').skip(1).step_by(2);
    let Some(word) = quoted.next().filter(|_| message.starts_with("unknown ")) else {
        let written: String =
            text.lines().nth(line - 1).unwrap_or("").trim().chars().take(80).collect();
        let written = written.replace('\r', "\\r");
        return Error(format!("line {line}: {message}; correct `{written}`"));
    };
    let known: Vec<&str> = quoted.collect();
    let kind = if message.starts_with("unknown field") { "key" } else { "value" };
    let mut hint = suggestion(word, &known);
    if hint.is_empty() {
        hint = format!("; use one of: {}", known.join(", "));
    }
    Error(format!("line {line}: unknown {kind} `{word}`{hint}"))
}

/// Names travel in Slurm's lists and comments, where other characters mean something.
fn check_name(what: &str, name: &str) -> Result<()> {
    let plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    if name.is_empty() || name.len() > 64 || !name.chars().all(plain) {
        fail!("{what} {name:?} is not a usable name; use 1 to 64 letters, digits, `-`, `_` or `.`");
    }
    Ok(())
}

fn check_platform(platform: &Platform) -> Result<()> {
    check_name("platform", &platform.name)?;
    for (key, name) in [
        ("partition", &platform.partition),
        ("constraint", &platform.constraint),
        ("key_slot_gres", &platform.key_slot_gres),
        ("epc_gres", &platform.epc_gres),
    ] {
        name.as_deref().map_or(Ok(()), |name| check_name(key, name))?;
    }
    let tee = platform.tee.name();
    match platform.launcher() {
        Launcher::Command if platform.command.is_empty() => {
            fail!(
                "it has no command; set `command = [\"program\", ...]`, or a `tee` such as \"sev-snp\""
            )
        }
        Launcher::Qemu | Launcher::Gramine if !platform.command.is_empty() => {
            fail!("`command` would be ignored; set `launcher = \"command\"` or remove it")
        }
        Launcher::Qemu if !platform.tee.is_vm() => {
            fail!("qemu cannot run tee \"{tee}\"; choose another launcher")
        }
        Launcher::Gramine if !platform.tee.is_enclave() => {
            fail!("gramine cannot run tee \"{tee}\"; choose another launcher")
        }
        _ => {}
    }
    if platform.provides.contains(&Property::SealedJobs) {
        fail!("`sealed-jobs` comes with SEV-SNP and TDX guests only; remove it from `provides`");
    }
    // A site may attest any TEE with tools of its own.
    for claim in platform.provides.iter().filter(|claim| **claim != Property::Attestation) {
        if platform.tee != Tee::Custom
            && Property::BUILT_IN.contains(claim)
            && !platform.tee.properties().contains(claim)
        {
            fail!("{tee} does not give {claim}; remove it from `provides`");
        }
    }
    for (key, value) in [
        ("epc_mib", platform.epc_mib.map(|v| v as f64)),
        ("numa_nodes", platform.numa_nodes.map(f64::from)),
        ("cores_per_socket", platform.cores_per_socket.map(f64::from)),
        ("llc_mib", platform.llc_mib),
        ("qemu.teardown_s_per_gib", platform.qemu.teardown_s_per_gib.filter(|&v| v != 0.0)),
        ("max_time_min", platform.max_time_min.map(f64::from)),
        ("max_mem_mib", platform.max_mem_mib.map(|v| v as f64)),
        ("max_cpus", platform.max_cpus.map(f64::from)),
        ("max_mem_per_cpu_mib", platform.max_mem_per_cpu_mib.map(|v| v as f64)),
        ("default_mem_per_cpu_mib", platform.default_mem_per_cpu_mib.map(|v| v as f64)),
        ("default_time_min", platform.default_time_min.map(f64::from)),
        ("default_mem_mib", platform.default_mem_mib.map(|v| v as f64)),
        ("mem_overhead_mib", platform.mem_overhead_mib.filter(|&v| v > 0).map(|v| v as f64)),
    ] {
        if let Some(value) = value.filter(|v| !(*v > 0.0 && *v <= 1e9)) {
            fail!(
                "{key} = {value} is out of range; give a number above 0 and up to 1000000000, or leave it out"
            );
        }
    }
    for (key, range) in [
        ("ports", platform.qemu.ports.map(|ports| (ports.first, ports.last))),
        ("link_ports", platform.qemu.link_ports.map(|ports| (ports.first, ports.last))),
    ] {
        if let Some((first, last)) = range.filter(|(first, last)| *first < 1024 || first > last) {
            fail!(
                "qemu.{key} runs from {first} to {last}; give a rising range that starts at 1024 or above"
            );
        }
    }
    if platform.huge_pages() != HugePages::Off && !platform.allows_huge_pages() {
        fail!("Linux gives a {tee} guest no huge pages; remove `qemu.huge_pages`");
    }
    if let Some(path) = platform.shared_paths.iter().find(|path| !path.is_absolute()) {
        fail!("shared path {} is relative; start it with /", path.display());
    }
    Ok(())
}

fn check_levels(site: &Site) -> Result<()> {
    let listed = site.platforms.values().flat_map(|p| &p.provides);
    let properties: Vec<&Property> = Property::BUILT_IN.iter().chain(listed).collect();
    for (name, level) in &site.levels {
        check_name("level", name)?;
        if name.bytes().any(|byte| byte.is_ascii_uppercase()) {
            fail!("[level.{name}] has capitals; write it in lower case (users may type either)");
        }
        if level.needs.is_empty() != (name == "none") {
            fail!(
                "[level.{name}]: every level but `none` must list its `needs`, and `none` must not"
            );
        }
        if let Some(need) = level.needs.iter().find(|need| !properties.contains(need)) {
            fail!(
                "[level.{name}]: nothing provides `{need}`{}; add it to a platform's `provides`",
                suggestion(need.as_ref(), &properties)
            );
        }
        if let Some(ceiling) = level.max_slowdown.filter(|c| !(c.is_finite() && *c >= 1.0)) {
            fail!("[level.{name}]: max_slowdown = {ceiling} is not a slowdown; give 1 or more");
        }
    }
    for rule in &site.minimums {
        site.requirement(&[&rule.level]).map_err(|e| Error(format!("[[minimum]]: {e}")))?;
        if rule.accounts.is_empty() && rule.partitions.is_empty() && rule.groups.is_empty() {
            fail!(
                "[[minimum]] for level {} matches no job; list accounts, partitions or groups",
                rule.level
            );
        }
    }
    Ok(())
}

/// Refuses a name in a rule or an access list that no job can have, and a way to share files that
/// no guest has.
pub(super) fn check_entries(site: &Site) -> Result<()> {
    for (name, platform) in &site.platforms {
        if let Some(way) = platform.qemu.file_sharing.as_ref().filter(|way| *way != "virtiofs") {
            let why = if way == "9p" { ", since it loses locks and writes" } else { "" };
            fail!("platform {name}: qemu.file_sharing = {way:?} is refused{why}; remove that key");
        }
    }
    let rules = site.minimums.iter().flat_map(|rule| {
        [
            ("accounts", &rule.accounts),
            ("partitions", &rule.partitions),
            ("groups", &rule.groups),
            ("except_users", &rule.except_users),
        ]
    });
    let access = site.platforms.values().flat_map(|platform| {
        [
            ("allow_accounts", &platform.allow_accounts),
            ("allow_groups", &platform.allow_groups),
            ("allow_users", &platform.allow_users),
        ]
    });
    for (key, entries) in rules.chain(access) {
        // Directory services have names such as `DOMAIN\domain users`.
        let may_have_spaces = key.ends_with("groups") || key.ends_with("users");
        let fits = |c: char| {
            (c.is_alphanumeric() || c.is_ascii_punctuation() || (c == ' ' && may_have_spaces))
                && !",;|*?=[]\"".contains(c)
        };
        let unusable = |entry: &&String| {
            entry.is_empty()
                || entry.trim() != *entry
                || entry.starts_with(['@', '%', '\''])
                || !entry.chars().all(fits)
        };
        if let Some(entry) = entries.iter().find(unusable) {
            fail!(
                "`{key}` has \"{}\", which can never match; give each exact name in quotes of its \
                 own, without stray spaces, commas or wildcards",
                entry.chars().take(64).flat_map(char::escape_default).collect::<String>()
            );
        }
    }
    Ok(())
}
