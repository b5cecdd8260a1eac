//! The items in a job's or a node's list of GRES: `gres:gpu:a100:2`, `gres/gpu=2`, `epc:64K`, `gpu`.

pub fn without_prefix(item: &str) -> &str {
    item.strip_prefix("gres:").or_else(|| item.strip_prefix("gres/")).unwrap_or(item)
}

pub fn name(item: &str) -> &str {
    without_prefix(item).split([':', '=']).next().unwrap_or_default()
}

/// 1 if the item has none. A node's item may end in its sockets, as in `gpu:2(S:0)`.
pub fn count(item: &str) -> u64 {
    let given = || {
        let (_, last) = item.split('(').next()?.rsplit_once([':', '='])?;
        let power = "KMGTP".find(last.chars().last()?.to_ascii_uppercase());
        let number: u64 = last[..last.len() - usize::from(power.is_some())].parse().ok()?;
        Some(number.saturating_mul(power.map_or(1, |at| 1024 << (10 * at))))
    };
    given().unwrap_or(1)
}

/// The name of the first item that asks for a GPU, or for a share of one.
pub fn gpu<'a>(items: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let mut names = items.filter(|item| count(item) > 0).map(name);
    names.find(|name| ["gpu", "mps", "shard"].contains(name))
}

/// How much a list has of one GRES, in all of its types.
pub fn total(list: &str, wanted: &str) -> u64 {
    list.split(',').filter(|item| name(item) == wanted).map(count).fold(0, u64::saturating_add)
}
