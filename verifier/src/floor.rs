//! The oldest firmware that is trusted on each chip. docs/receipts.md says where each figure is
//! from, and must change with it.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};
use strum::{IntoEnumIterator, VariantNames};

use crate::verification::Status;

/// [`AMD`] follows the bulletins up to this day, and for Genoa's generation two later ones.
pub const DATE: &str = "2026-10-22";
pub const INTEL: &str = "intel";

/// One kind of AMD chip, and what AMD's bulletins ask of it.
pub struct AmdChip {
    pub name: &'static str,
    /// The family, model and stepping that its reports carry.
    pub cpu: [u8; 3],
    /// The root that certifies it.
    pub product: &'static str,
    pub snp: u8,
    pub microcode: u8,
    /// A mask of the report's mitigation vector.
    pub mitigations: u64,
    pub alias_check: bool,
}

const fn zen_3(name: &'static str, cpu: [u8; 3], microcode: u8) -> AmdChip {
    AmdChip { name, cpu, product: "Milan", snp: 27, microcode, mitigations: 2, alias_check: true }
}

const fn zen_4(name: &'static str, cpu: [u8; 3], microcode: u8) -> AmdChip {
    AmdChip { name, cpu, product: "Genoa", snp: 30, microcode, mitigations: 2, alias_check: true }
}

const fn zen_5(name: &'static str, cpu: [u8; 3], microcode: u8) -> AmdChip {
    AmdChip { name, cpu, product: "Turin", snp: 4, microcode, mitigations: 1, alias_check: false }
}

/// Each product's first row has its highest figures, and serves for a report that names no chip.
pub const AMD: [AmdChip; 7] = [
    zen_3("milan", [25, 1, 1], 222),
    zen_3("milan-x", [25, 1, 2], 71),
    zen_4("genoa", [25, 17, 1], 91),
    zen_4("genoa-x", [25, 17, 2], 91),
    zen_4("bergamo", [25, 160, 2], 31),
    zen_5("turin", [26, 2, 1], 81),
    zen_5("turin-dense", [26, 17, 0], 78),
];
/// The first version of an SEV-SNP report that has a mitigation vector.
pub const REPORT_VERSION: u64 = 5;

/// Intel's TCB evaluation numbers, with the Unix time of the recovery that began each.
const RECOVERIES: [(u64, u64); 6] = [
    (17, 1_710_201_600), // 2024-03-12
    (18, 1_731_369_600), // 2024-11-12
    (19, 1_747_094_400), // 2025-05-13
    (20, 1_754_956_800), // 2025-08-12
    (21, 1_770_681_600), // 2026-02-10
    (22, 1_786_406_400), // 2026-08-11
];

/// Intel's service makes a number its standard a year after the recovery, and what it gave out
/// until then lasts another month. It still signs collateral of older numbers on request.
pub fn least_evaluation(now: u64) -> u64 {
    let is_due = |(_, began): &&(u64, u64)| began + (365 + 31) * 86400 <= now;
    RECOVERIES.iter().rfind(is_due).map_or(0, |(number, _)| *number)
}

/// Something that evidence says of its firmware, as a number.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumIter, strum::VariantNames,
)]
#[strum(serialize_all = "kebab-case")]
pub enum Level {
    Bootloader,
    Tee,
    Snp,
    Microcode,
    Fmc,
    Report,
    AliasCheck,
    Mitigations,
    Vmpl,
    Evaluation,
    Configured,
}

impl Level {
    fn shortfall(self, has: u64, needs: u64) -> Option<String> {
        match self {
            Self::Mitigations => (has & needs != needs)
                .then(|| format!("the mitigation vector {has:#x} lacks {:#x}", needs & !has)),
            Self::Vmpl => (has > needs).then(|| format!("other code runs above VMPL {has}")),
            _ if has >= needs => None,
            Self::Report => Some(format!("report version {has} is below {needs}")),
            Self::AliasCheck => Some("memory was not checked for aliases".into()),
            Self::Evaluation => Some(format!("the collateral's evaluation {has} is below {needs}")),
            Self::Configured => Some("the platform needs another configuration".into()),
            _ => Some(format!("{self} {has} is below {needs}")),
        }
    }
}

/// What the evidence has of one level, and what the built-in floor needs.
pub struct Reading {
    pub level: Level,
    pub has: u64,
    pub needs: u64,
}

/// `CHIP LEVEL=NUMBER...`: figures that take the place of the built-in ones for one kind of chip.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Floor {
    chip: &'static str,
    levels: Vec<(Level, u64)>,
}

impl FromStr for Floor {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parts: Vec<_> = text.split('=').map(str::trim).collect();
        let text = parts.join("=").to_lowercase().replace([',', ':'], " ");
        let mut words = text.split_whitespace();
        let (name, chips) = (words.next(), AMD.iter().map(|chip| chip.name).chain([INTEL]));
        let chip = chips.clone().find(|chip| Some(*chip) == name).with_context(|| {
            format!("it names no chip; start with one of {}", chips.collect::<Vec<_>>().join(", "))
        })?;
        let (amds, intels) = Level::VARIANTS.split_at(Level::Evaluation as usize);
        let known = if chip == INTEL { intels } else { amds };
        let level = |word: &str| {
            let (name, number) = word.split_once('=').filter(|(name, _)| known.contains(name))?;
            let number = match number.strip_prefix("0x") {
                Some(digits) => u64::from_str_radix(digits, 16),
                None => number.parse(),
            };
            Level::iter().find(|level| level.to_string() == name).zip(number.ok())
        };
        let form = format!("write LEVEL=NUMBER, where a level is one of {}", known.join(", "));
        let read = |word| level(word).with_context(|| format!("{word:?} sets no level; {form}"));
        let levels = words.map(read).collect::<Result<Vec<_>>>()?;
        ensure!(!levels.is_empty(), "it sets no level; {form}");
        Ok(Self { chip, levels })
    }
}

impl fmt::Display for Floor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.chip)?;
        self.levels.iter().try_for_each(|(level, number)| write!(f, " {level}={number}"))
    }
}

/// Refuses two figures for one level of a chip, since one of them would have no effect.
pub fn check_agreement(floors: &[Floor]) -> Result<()> {
    let mut figures = BTreeMap::new();
    for Floor { chip, levels } in floors {
        for &(level, number) in levels {
            let first = *figures.entry((chip, level as u8)).or_insert(number);
            ensure!(first == number, "{chip} has {level}={first} and {level}={number}; remove one");
        }
    }
    Ok(())
}

/// Fails below the floor, and warns where only one of `floors` lets the chip pass.
pub fn judge(chip: &'static str, readings: &[Reading], floors: &[Floor]) -> (Status, String) {
    let own = floors.iter().filter(|floor| floor.chip == chip).flat_map(|floor| &floor.levels);
    let (mut failed, mut excused) = (Vec::new(), Vec::new());
    let mut enough = Floor { chip, levels: Vec::new() };
    for &Reading { level, has, needs } in readings {
        let chosen = own.clone().find(|(own, _)| *own == level).map_or(needs, |(_, own)| *own);
        if let Some(fault) = level.shortfall(has, chosen) {
            failed.push(fault);
            enough.levels.push((level, has));
        } else {
            excused.extend(level.shortfall(has, needs));
        }
    }
    if !failed.is_empty() {
        let remedy = format!("update the node, or accept the risk with the floor '{enough}'");
        (Status::Failed, format!("is below the floor for {chip}: {}; {remedy}", failed.join(", ")))
    } else if !excused.is_empty() {
        (Status::Warning, format!("passes only by a lowered floor: {}", excused.join(", ")))
    } else {
        (Status::Passed, format!("meets the floor for {chip}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn intels_least_number_follows_its_recoveries() {
        // June 2025, February 2026 and December 2026.
        assert_eq!(
            [1_750_414_563, 1_771_498_731, 1_798_000_000].map(least_evaluation),
            [17, 18, 20]
        );
    }

    #[test]
    fn a_floor_reads_as_people_write_it_and_nothing_else_does() {
        for text in ["milan snp=8 microcode=115", " Milan:\tSNP = 8, Microcode=0X73 "] {
            assert_eq!(text.parse::<Floor>().unwrap().to_string(), "milan snp=8 microcode=115");
        }
        for text in ["", "milan", "rome snp=1", "milan snp", "milan snp=-1", "intel snp=1"] {
            assert!(text.parse::<Floor>().is_err(), "{text}");
        }
    }
}
