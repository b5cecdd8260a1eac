//! What `broker approve` shows. The analyst wrote nearly all of it.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use teesched_bundle::archive;
use teesched_bundle::broker::expires_text;
use teesched_bundle::data::{Input, Source};
use teesched_bundle::job::{INPUT, Job, SCRIPT};
use teesched_bundle::manifest::Manifest;
use teesched_common::files;
use teesched_common::slurm::MAX_SCRIPT_BYTES;

use super::records::Record;
use super::study::Study;
use crate::{EMULATED, now};

const MAX_LISTED_FILES: usize = 50;

/// Only ASCII's visible letters, spaces and tabs pass. Any other might act on a terminal, reorder
/// the line, or look like one that it is not.
pub fn shown(bytes: &[u8]) -> String {
    let letter = |letter: char| match letter {
        ' '..='~' | '\t' => letter.to_string(),
        _ => format!("<U+{:04X}>", u32::from(letter)),
    };
    let pieces = bytes.utf8_chunks().flat_map(|chunk| {
        let others = chunk.invalid().iter().map(|byte| format!("<0x{byte:02X}>"));
        chunk.valid().chars().map(letter).chain(others)
    });
    pieces.collect()
}

pub struct Review<'a> {
    pub study: Study<'a>,
    pub record: &'a Record,
    pub manifest: &'a Manifest,
    pub upstream: &'a [Record],
    pub job: &'a Job,
    /// Where its payload is unpacked.
    pub files: &'a Path,
    pub root: PathBuf,
}

/// Each line of the analyst's has a margin, so that none can pass for a heading.
fn numbered<'a>(lines: impl Iterator<Item = &'a [u8]>) -> Vec<String> {
    (1..).zip(lines).map(|(number, line)| format!("{number:>4} | {}", shown(line))).collect()
}

/// A line that the terminal broke by itself would go on with no margin. `line` is ASCII.
fn folded(line: &str, columns: usize) -> String {
    const MARGIN: &str = "     + ";
    let (mut text, mut column) = (String::new(), 0_usize);
    for letter in line.chars() {
        let after = |column: usize| {
            if letter == '\t' { (column + 1).next_multiple_of(8) } else { column + 1 }
        };
        if after(column) >= columns.max(40) {
            text.extend(["\n", MARGIN]);
            column = MARGIN.len();
        }
        text.push(letter);
        column = after(column);
    }
    text + "\n"
}

fn words(words: &[OsString]) -> Vec<String> {
    numbered(words.iter().map(|word| word.as_bytes()))
}

impl Review<'_> {
    /// The summary comes last, where a long script leaves it in sight.
    pub fn text(&self, columns: Option<usize>) -> Result<String> {
        let script = files::read_bytes(&self.files.join(SCRIPT), MAX_SCRIPT_BYTES)?;
        let script = script.strip_suffix(b"\n").unwrap_or(&script);
        let Job { prefix, arguments, environment, .. } = self.job;
        let parts = [
            ("Script", numbered(script.split(|byte| *byte == b'\n'))),
            ("Arguments", words(arguments)),
            ("Variables", words(environment)),
            ("Words before the script's path", numbered(prefix.iter().map(String::as_bytes))),
        ];
        let mut lines = Vec::new();
        for (title, content) in parts.iter().filter(|(_, content)| !content.is_empty()) {
            lines.push(format!("{title}:"));
            lines.extend_from_slice(content);
        }
        lines.extend(self.manifest.tasks.as_ref().map(|tasks| format!("Tasks: {tasks}")));
        let inputs = self.inputs()?;
        if !inputs.is_empty() {
            lines.push("The analyst's files, which --unpack DIR lets you read:".into());
            lines.extend(numbered(inputs.iter().take(MAX_LISTED_FILES).map(Vec::as_slice)));
            let more = inputs.len().checked_sub(MAX_LISTED_FILES).filter(|more| *more > 0);
            lines.extend(more.map(|more| format!("       and {more} more")));
        }
        let bytes = script.len();
        let [script, arguments, variables, prefix] = parts.map(|(_, content)| content.len());
        let counts = format!(
            "lines: {script}, bytes: {bytes}, arguments: {arguments}, variables: {variables}, words before it: \
             {prefix}, files: {}",
            inputs.len()
        );
        lines.push(String::new());
        for (title, fact) in self.facts(counts) {
            lines.push(format!("{title:<8}{}", shown(fact.as_bytes())));
        }
        Ok(lines.iter().map(|line| folded(line, columns.unwrap_or(usize::MAX))).collect())
    }

    fn inputs(&self) -> Result<Vec<Vec<u8>>> {
        let mut lines = Vec::new();
        for item in archive::list(&Path::new("/").join(INPUT), &self.files.join(INPUT), false) {
            let archive::Item { name, metadata, .. } = item?;
            let size =
                if metadata.is_dir() { "/".into() } else { format!(", {} bytes", metadata.len()) };
            lines.push([name.as_os_str().as_bytes(), size.as_bytes()].concat());
        }
        lines.remove(0);
        lines.sort();
        Ok(lines)
    }

    fn depositor(&self, record: &Record) -> String {
        self.study.rules.title_of(&record.depositor)
    }

    fn facts(&self, counts: String) -> Vec<(&'static str, String)> {
        let Self { record, manifest, .. } = *self;
        let tasks = manifest
            .tasks
            .as_ref()
            .map(|tasks| format!("each of {} tasks ", tasks.indices().len()));
        let mut facts = vec![
            ("Job", format!("{}, sealed by {}", record.title(), self.depositor(record))),
            ("Script", counts),
            (
                "Root",
                format!(
                    "{}, in {:.300}. Its programs read the data too; `unsquashfs` opens it",
                    manifest.root.hash,
                    self.root.display().to_string()
                ),
            ),
            (
                "Runs",
                format!(
                    "{}up to {} times, within {} (days-hours:minutes)",
                    tasks.unwrap_or_default(),
                    record.policy.releases,
                    expires_text(record.policy.expires.saturating_sub(now()))
                ),
            ),
        ];
        facts.extend(manifest.data.iter().map(|input| ("Data", self.input(input))));
        let returned = if manifest.keep {
            facts.push(("Output", "/output stays on the cluster, as a data set".into()));
            "stdout, stderr and the exit code"
        } else {
            "/output, stdout, stderr, the exit code and what is written in /input"
        };
        facts.push(("Result", format!("{returned}, for:")));
        facts.push(("", format!("the analyst, {}", manifest.result_recipient)));
        for set in self.upstream.iter().filter(|source| source.is_set()) {
            facts.push(("", format!("the owner of {}, {}", set.title(), self.depositor(set))));
        }
        facts.extend(manifest.allow_emulated.then(|| ("Trial", EMULATED.into())));
        facts
    }

    fn input(&self, Input { name, id, source, .. }: &Input) -> String {
        let record = self.upstream.iter().find(|record| record.id() == *id);
        let what = match (source, record) {
            (Source::Secret, Some(set)) => {
                let doubt = if set.depositor == self.record.depositor {
                    ", and may hold any program"
                } else {
                    ""
                };
                format!("{}, sealed by {}{doubt}", set.title(), self.depositor(set))
            }
            (Source::Kept { .. }, Some(job)) => {
                let standing = match job.approval {
                    Some(_) => "approved that job",
                    None => {
                        "NOT approved that job, whose output may hold any program, or a link to your data"
                    }
                };
                format!("what {} keeps; you have {standing}", job.title())
            }
            (Source::Public(disk), _) => {
                format!("a public set with the hash {}, which may hold any program", disk.hash)
            }
            _ => "unknown".into(),
        };
        format!("/data/{name} is {what}")
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_long_line_keeps_its_margin_and_all_of_its_text() {
        let line = format!("   1 | a{}Script:\t\t\tb", " ".repeat(72));
        let text = super::folded(&line, 40);
        assert!(text.lines().skip(1).all(|rest| rest.starts_with("     + ") && rest.len() < 40));
        assert_eq!(text.replace("\n     + ", ""), line + "\n");
    }
}
