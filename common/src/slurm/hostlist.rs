//! Slurm's lists of nodes, such as `a,n[08-10,12]`, read without Slurm.

/// Slurm's own limit on one range.
const MAX_NAMES: usize = 1 << 16;

/// Each name, as often as the list has it. `None` if the list is malformed or too long.
pub fn expand(list: &str) -> Option<Vec<String>> {
    let mut is_inside = false;
    let items = list.split(|c| {
        is_inside = (is_inside || c == '[') && c != ']';
        !is_inside && (c == ',' || c == ' ')
    });
    let mut all = Vec::new();
    for item in items.filter(|item| !item.is_empty()) {
        all.extend(names(item)?);
        if all.len() > MAX_NAMES {
            return None;
        }
    }
    Some(all)
}

fn names(mut item: &str) -> Option<Vec<String>> {
    let mut names = vec![String::new()];
    while let Some((text, rest)) = item.split_once('[') {
        let (ranges, rest) = rest.split_once(']')?;
        let mut longer = Vec::new();
        for start in &names {
            for range in ranges.split(',') {
                let (first, last) = range.split_once('-').unwrap_or((range, range));
                let width = Some(first.len()).filter(|&digits| digits <= 20)?;
                for number in first.parse::<u64>().ok()?..=last.parse().ok()? {
                    longer.push(format!("{start}{text}{number:0width$}"));
                    if longer.len() > MAX_NAMES {
                        return None;
                    }
                }
            }
        }
        (names, item) = (longer, rest);
    }
    Some(names.into_iter().map(|name| name + item).collect())
}

#[cfg(test)]
mod tests {
    use super::expand;

    #[test]
    fn ranges_keep_their_width_and_multiply() {
        let names = expand("a,n[08-10,12],r[1-2]c[1,3]x").unwrap().join(" ");
        assert_eq!(names, "a n08 n09 n10 n12 r1c1x r1c3x r2c1x r2c3x");
        for list in ["n[1-+", "n[a]", "n[1-99999999999]"] {
            assert_eq!(expand(list), None);
        }
    }
}
