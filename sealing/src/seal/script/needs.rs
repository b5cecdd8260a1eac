//! The variables and commands of a cluster that a script needs, as far as its own text shows.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, bail};
use teesched_common::asked::command::{KEYWORDS, SHELLS, WRAPPERS, base_name, has, is_for_a_shell};
use teesched_common::asked::shell::{self, is_in_name};
use teesched_common::slurm;

/// How many shells inside one another are followed.
const MAX_DEPTH: u32 = 4;
/// How much of a line is looked at, on each side of a name.
const NEAR_BYTES: usize = 200;
/// These run their arguments as shell.
const EVALUATORS: &str = "eval trap parallel";
/// These ask whether a command exists, and so does `command -v`.
const FINDERS: &str = "type which hash";
const DECLARERS: &str = "export local declare readonly typeset setenv";
/// What comes before a variable's name in Python, R, Perl, Ruby, Julia, awk and JavaScript.
const READERS: &str =
    "environ[ environ.get( getenv( ENV[ ENV{ ENV.fetch( ENVIRON[ .env. .env[ printenv";
/// Their functions that run a command.
const RUNNERS: &str = "system system2 popen Popen run call check_call check_output getoutput \
    shell exec execSync qx";
/// The starts of the names that a native job has only if it asks for them, and the line that asks.
const OPTIONAL: [(&str, Option<&str>); 9] = [
    ("SLURM_NTASKS_PER_NODE", Some("--ntasks-per-node=N")),
    ("SLURM_NTASKS_", None),
    ("SLURM_NTASKS SLURM_NPROCS", Some("--ntasks=N")),
    ("SLURM_CPUS_PER_TASK", Some("--cpus-per-task=N")),
    ("SLURM_MEM_PER_NODE", Some("--mem=SIZE")),
    ("SLURM_MEM_PER_CPU", Some("--mem-per-cpu=SIZE")),
    ("SLURM_ARRAY_", None),
    ("SLURM_GPU SLURM_JOB_GPUS SLURM_STEP", None),
    ("SLURM_RESTART_COUNT", None),
];

#[derive(Default)]
pub struct Needs {
    /// What it uses with nothing to fall back on, each with its line.
    variables: Vec<(usize, String)>,
    commands: Vec<(usize, String)>,
    /// Every variable that it reads.
    mentioned: HashSet<String>,
    /// The variables that it sets, and the commands that it defines or looks for.
    provided: HashSet<String>,
    /// The variables of which it asks whether they are set.
    tested: HashSet<String>,
    /// The values of its shell variables, any of which may be a command.
    values: HashMap<String, String>,
}

impl Needs {
    pub fn of(text: &str) -> Self {
        let mut needs = Self::default();
        let is_shell = is_for_a_shell(text);
        if is_shell {
            needs.shell(text, 1, 0);
        }
        for (number, line) in (1..).zip(text.lines()) {
            needs.reads(without_comment(line), number, is_shell);
        }
        if !is_shell {
            needs.runs(text, 1);
        }
        needs
    }

    pub fn mentions(&self, variable: &str) -> bool {
        self.mentioned.contains(variable)
    }

    /// Names the first line that needs what a sealed guest lacks.
    pub fn check(&self, is_set: impl Fn(&str) -> bool) -> Result<()> {
        let optional = |name: &str| {
            let is_it = |starts: &str| starts.split(' ').any(|start| name.starts_with(start));
            OPTIONAL.iter().find(|(starts, _)| is_it(starts)).map(|(_, option)| *option)
        };
        // A test for what the native job lacks too comes out as it does there.
        let is_lacking = |(_, name): &&(usize, String)| {
            let is_expected = self.tested.contains(name) && optional(name).is_some();
            !(is_set(name) || self.provided.contains(name) || is_expected)
        };
        let variable = self.variables.iter().filter(is_lacking).min();
        let command = self.commands.iter().filter(|(_, name)| !self.provided.contains(name)).min();
        if let Some((line, name)) = command.filter(|_| variable.is_none() || command < variable) {
            let remedy = match name.as_str() {
                "srun" => "run the program itself, or start its tasks with mpirun",
                "module" | "ml" => {
                    "put the programs in --root and remove the line, or test with `command -v` first if the root has modules"
                }
                _ => "remove it, and run it on the cluster before or after the job",
            };
            bail!("line {line} runs `{name}`, which a sealed guest does not have; {remedy}");
        }
        let Some((line, name)) = variable else { return Ok(()) };
        if let Some(option) = optional(name).flatten() {
            bail!(
                "line {line} needs {name}, which Slurm sets only for a job that asks; add `#SBATCH {option}`"
            );
        }
        bail!(
            "line {line} needs {name}, which a sealed job does not get from the cluster; give `seal --env {name}=VALUE`, or a default in the script"
        );
    }

    fn read(&mut self, name: &str, line: usize, has_default: bool) {
        self.mentioned.insert(name.into());
        self.variables.extend((!has_default).then(|| (line, name.into())));
    }

    /// `first` is the number of its first line.
    fn shell(&mut self, text: &str, first: usize, depth: u32) {
        if depth > MAX_DEPTH {
            return;
        }
        let ends: Vec<usize> = text.match_indices('\n').map(|(at, _)| at).collect();
        let line = |at: usize| first + ends.partition_point(|end| *end < at);
        let outline = shell::outline(text);
        self.provided.extend(outline.functions);
        for at in outline.expansions {
            self.expansion(&text[at + 1..], line(at));
        }
        for command in outline.commands {
            self.command(&command.words, line(command.start), depth);
        }
        for (words, range) in outline.documents {
            let (start, names) = (line(range.start), words.iter().map(|word| base_name(word)));
            if names.clone().any(|name| name != "." && has(SHELLS, name)) {
                self.shell(&text[range], start, depth + 1);
            } else if names.clone().all(|name| !has("cat tee :", name)) {
                self.runs(&text[range], start);
            }
        }
    }

    /// `text` follows a `$`.
    fn expansion(&mut self, text: &str, line: usize) {
        let braced = text.strip_prefix('{').map(|inner| inner.strip_prefix('#').unwrap_or(inner));
        let inner = braced.unwrap_or(text);
        let Some(name) = slurms_name(inner) else { return };
        let after = if braced.is_some() { &inner[name.len()..] } else { "" };
        let operator = after.strip_prefix(':').unwrap_or(after).chars().next();
        match operator {
            Some('=') => _ = self.provided.insert(name.into()),
            Some('+') => _ = self.tested.insert(name.into()),
            _ => {}
        }
        self.read(name, line, matches!(operator, Some('-' | '=' | '+')));
    }

    fn command(&mut self, words: &[String], line: usize, depth: u32) {
        let start = words.iter().position(|word| !has(KEYWORDS, word) && !self.assigns(word));
        let Some((first, rest)) = words[start.unwrap_or(words.len())..].split_first() else {
            return;
        };
        for pair in words.windows(2).filter(|pair| has("-n -z -v", &pair[0])) {
            let name = slurms_name(pair[1].trim_start_matches(['$', '{']));
            self.tested.extend(name.filter(|_| has("[ [[ test", first)).map(String::from));
        }
        let first = shell::expand(first, |name| self.values.get(name).cloned());
        let program = base_name(first.split_whitespace().next().unwrap_or_default());
        let asks = program == "command" && rest.first().is_some_and(|word| has("-v -V", word));
        if asks || has(FINDERS, program) {
            self.provided.extend(rest.iter().cloned());
        } else if has(DECLARERS, program) {
            for word in rest {
                self.assigns(word);
            }
            self.provided.extend(rest.first().filter(|_| program == "setenv").cloned());
        } else if has("for read", program) {
            self.provided.extend(rest.iter().take_while(|word| *word != "in").cloned());
        } else if has(slurm::COMMANDS, program) || has("module ml", &first) {
            self.commands.push((line, program.into()));
        } else if has(WRAPPERS, program) || program == "parallel" {
            // After the wrapper's own options and their numbers.
            let is_own = |word: &&String| {
                let is_option = word.starts_with(|c: char| c.is_ascii_digit() || "-{$".contains(c));
                is_option || self.assigns(word) || has(WRAPPERS, base_name(word))
            };
            let next = rest.iter().skip_while(is_own).map(|word| base_name(word)).next();
            let wrapped = next.filter(|name| has(slurm::COMMANDS, name));
            self.commands.extend(wrapped.map(|name| (line, name.into())));
        }
        let mut after_shell = words.iter().skip_while(|word| !has(SHELLS, base_name(word)));
        let option = after_shell.find(|word| word.starts_with('-') && word.ends_with('c'));
        if let Some(text) = option.and(after_shell.next()) {
            self.shell(text, line, depth + 1);
        }
        for text in rest.iter().filter(|_| has(EVALUATORS, program)) {
            self.shell(text, line, depth + 1);
        }
    }

    /// Whether the word is an assignment.
    fn assigns(&mut self, word: &str) -> bool {
        let pair = word.split_once('=').filter(|(name, _)| name.chars().all(is_in_name));
        let Some((name, value)) = pair else { return false };
        // `NAME=$NAME` only passes it on.
        let is_passed_on = value.trim_matches(['$', '{', '}']) == name;
        self.provided.extend(slurms_name(name).filter(|_| !is_passed_on).map(String::from));
        self.values.insert(name.into(), value.into());
        true
    }

    /// Finds the variables in a line of another language, which a shell script may hold too.
    fn reads(&mut self, code: &str, line: usize, is_shell: bool) {
        let is_quote = |c| "\"'\\ ".contains(c);
        for (at, _) in code.match_indices("SLURM") {
            let name = slurms_name(&code[at..]).filter(|_| !code[..at].ends_with(is_in_name));
            let Some(name) = name else { continue };
            let from = (at.saturating_sub(NEAR_BYTES)..at).find(|at| code.is_char_boundary(*at));
            let near = &code[from.unwrap_or(at)..at];
            let before = near.trim_end_matches(is_quote);
            let after = code[at + name.len()..].trim_start_matches(is_quote);
            let next = after.trim_start_matches([']', ')', '}', ' ']);
            if before.ends_with("setdefault(") || before.ends_with("setenv(") {
                self.provided.insert(name.into());
            } else if READERS.split(' ').any(|reader| before.ends_with(reader)) {
                if next.starts_with('=') && !next.starts_with("==") {
                    self.provided.insert(name.into());
                }
                let is_test = ["is ", "==", "!="].iter().any(|word| next.starts_with(word))
                    || near.split(|c| !is_in_name(c)).any(|word| has("if exists defined", word));
                self.tested.extend(is_test.then(|| name.into()));
                let falls_back =
                    ["or ", "||", "//", "??"].iter().any(|word| next.starts_with(word));
                self.read(name, line, after.starts_with(',') || falls_back);
            } else if after.starts_with("in ") || after.starts_with("not in ") {
                self.tested.insert(name.into());
            } else if is_shell {
                let in_arithmetic = near.rfind("((") > near.rfind("))");
                if in_arithmetic && !near.ends_with(['$', '{', '#']) {
                    self.read(name, line, false);
                }
            } else if ["system(", "expandvars(", "shell("].iter().any(|call| near.contains(call)) {
                let dollar = near.strip_suffix('{').unwrap_or(near).strip_suffix('$');
                if let Some(start) = dollar {
                    self.expansion(&code[at - (near.len() - start.len()) + 1..], line);
                }
            }
        }
    }

    /// Finds the commands in a program that is not shell: a string that starts with one, and is the
    /// first argument of a function that runs commands.
    fn runs(&mut self, text: &str, first: usize) {
        let mut previous = "";
        for (number, line) in (first..).zip(text.lines()) {
            let code = without_comment(line);
            for (at, _) in code.match_indices(['"', '\'']) {
                let rest = &code[at + 1..];
                let name = &rest[..rest.find(|c| !is_in_name(c)).unwrap_or(rest.len())];
                let is_word = rest[name.len()..].starts_with(['"', '\'', ' ']);
                if !is_word || !has(slurm::COMMANDS, name) {
                    continue;
                }
                let before = code[..at].trim_end_matches(['f', '[', ' ', '\t']);
                let before = if before.is_empty() { previous } else { before };
                let call = before.trim_end_matches(['[', ' ']);
                let call = call.trim_end_matches('(').trim_end_matches("(paste");
                match call.rsplit(|c| !is_in_name(c)).next().unwrap_or_default() {
                    "which" => _ = self.provided.insert(name.into()),
                    function if has(RUNNERS, function) => self.commands.push((number, name.into())),
                    _ => {}
                }
            }
            previous = code;
        }
    }
}

/// The name at the start of `text`, if it is of the kind that Slurm sets.
fn slurms_name(text: &str) -> Option<&str> {
    let is_slurms = text.starts_with("SLURM_") || text.starts_with("SLURMD_");
    let length = || text.bytes().take(NEAR_BYTES).take_while(|b| is_in_name((*b).into())).count();
    is_slurms.then(|| &text[..length()])
}

fn without_comment(line: &str) -> &str {
    let (mut quote, mut last) = (None, ' ');
    for (at, c) in line.char_indices() {
        match (c, quote) {
            ('#', None) if !"${".contains(last) => return &line[..at],
            ('"' | '\'', None) => quote = Some(c),
            (_, Some(open)) if c == open && last != '\\' => quote = None,
            _ => {}
        }
        last = c;
    }
    if line.trim_start().starts_with("//") { "" } else { line }
}
