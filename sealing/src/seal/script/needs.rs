//! The variables and commands of a cluster that a script needs, as far as its own text shows. A
//! command that is missed here fails the job when it runs, so doubt counts for the script.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, bail};
use teesched_common::asked::command::{
    SHELLS, WRAPPERS, base_name, has, is_for_a_shell, may_take_a_value,
};
use teesched_common::asked::shell::{self, KEYWORDS, is_in_name};
use teesched_common::sealed::{
    GUEST_VARIABLES, MODULE_COMMANDS, TASK_VARIABLE, instead_of_command,
};
use teesched_common::slurm;

/// How many shells inside one another are followed.
const MAX_DEPTH: u32 = 4;
/// How much of a line is looked at, on each side of a name.
const NEAR_BYTES: usize = 200;
/// How many lines after a read may deal with a variable that is not set.
const NEAR_LINES: usize = 3;
/// These ask whether a command exists, and so does `command -v`.
const FINDERS: &str = "type which hash";
const DECLARERS: &str = "export local declare readonly typeset setenv";
/// What comes before a variable's name in Python, R, Perl, Ruby, Julia, awk and JavaScript.
const READERS: &str =
    "environ[ environ.get( getenv( ENV[ ENV{ ENV.fetch( ENVIRON[ .env. .env[ printenv";
/// Their functions that run a command.
const RUNNERS: &str = "system system2 popen Popen run call check_call check_output getoutput \
    shell exec execSync qx";
/// What every native job has, and a sealed one does not.
const ALWAYS: &str = "SLURM_JOB_ID SLURM_JOBID SLURM_JOB_NODELIST SLURM_NODELIST SLURMD_NODENAME \
    SLURM_CLUSTER_NAME SLURM_JOB_PARTITION SLURM_SUBMIT_HOST SLURM_JOB_USER SLURM_JOB_UID \
    SLURM_JOB_GID SLURM_JOB_QOS SLURM_JOB_ACCOUNT SLURM_JOB_START_TIME SLURM_JOB_END_TIME \
    SLURM_CONF SLURM_TASK_PID SLURM_PRIO_PROCESS SLURM_TOPOLOGY_ADDR";
/// A script that cannot do without one of these gets it, though no line asks for it.
pub const COUNTS: &str = "SLURM_NTASKS SLURM_CPUS_PER_TASK";

#[derive(Default)]
pub struct Needs {
    /// The names of the variables that the job starts with.
    set: HashSet<String>,
    /// What it uses with nothing to fall back on, each with its line.
    variables: Vec<(usize, String)>,
    /// The same, with the remedy.
    commands: Vec<(usize, String, &'static str)>,
    /// Every variable that it reads.
    mentioned: HashSet<String>,
    /// The variables that it sets, each with the first line that does.
    assigned: HashMap<String, usize>,
    /// The commands that it defines, and those for modules that it looks for.
    provided: HashSet<String>,
    /// The lines on which it asks whether each variable is set.
    tested: HashMap<String, HashSet<usize>>,
    /// The values of its shell variables, any of which may be a command.
    values: HashMap<String, String>,
}

impl Needs {
    /// `entries` are the job's variables, as `NAME=VALUE`.
    pub fn of(text: &str, entries: &[String]) -> Self {
        let names = entries.iter().filter_map(|entry| Some(entry.split_once('=')?.0));
        let set = names.chain(GUEST_VARIABLES.split(' ')).map(String::from).collect();
        let mut needs = Self { set, ..Self::default() };
        let is_shell = is_for_a_shell(text);
        if is_shell {
            needs.shell(text, 1, 0);
        }
        let code: Vec<&str> = text.lines().map(without_comment).collect();
        for index in 0..code.len() {
            needs.reads(&code, index, is_shell);
        }
        if !is_shell {
            needs.runs(text, 1);
        }
        needs
    }

    pub fn mentions(&self, variable: &str) -> bool {
        self.mentioned.contains(variable)
    }

    /// Whether the script has its own way to do without this command.
    pub fn provides(&self, command: &str) -> bool {
        self.provided.contains(command)
    }

    /// Whether the native job is sure to have this variable.
    fn is_always(&self, name: &str) -> bool {
        has(ALWAYS, name) || (name == "SLURM_ARRAY_JOB_ID" && self.set.contains(TASK_VARIABLE))
    }

    /// Each use of a variable that has no value by then.
    fn lacking(&self) -> impl Iterator<Item = &(usize, String)> {
        self.variables.iter().filter(|(line, name)| {
            let tests = self.tested.get(name);
            // A test for what the native job lacks too comes out as it does there.
            let is_expected = tests.is_some() && !self.is_always(name);
            // A test may lead to a default.
            let reach =
                if tests.is_some_and(|lines| lines.contains(line)) { NEAR_LINES } else { 0 };
            let is_assigned = self.assigned.get(name).is_some_and(|first| *first <= line + reach);
            !(self.set.contains(name) || is_assigned || is_expected)
        })
    }

    /// Takes the variable as set if the script cannot do without it, and says whether that is so.
    pub fn supply(&mut self, variable: &str) -> bool {
        let is_lacking = self.lacking().any(|(_, name)| name == variable);
        is_lacking && self.set.insert(variable.into())
    }

    /// Names the first line that needs what a sealed guest lacks.
    pub fn check(&self) -> Result<()> {
        let variable = self.lacking().min();
        let command = self.commands.iter().filter(|(_, name, _)| !self.provides(name)).min();
        if let Some((line, name, remedy)) =
            command.filter(|(line, ..)| variable.is_none_or(|(other, _)| line <= other))
        {
            bail!("line {line} runs `{name}`, which a sealed guest does not have; {remedy}");
        }
        let Some((line, name)) = variable else { return Ok(()) };
        if let Some(option) = option_for(name) {
            bail!(
                "line {line} needs {name}, which Slurm sets only for a job that asks; add `#SBATCH {option}`"
            );
        }
        let is_test = self.tested.get(name).is_some_and(|lines| lines.contains(line));
        let other = if is_test { "remove the test" } else { "a default in the script" };
        bail!(
            "line {line} needs {name}, which a sealed job does not get from the cluster; give `seal --env {name}=VALUE`, or {other}"
        );
    }

    fn read(&mut self, name: &str, line: usize, has_default: bool) {
        self.mentioned.insert(name.into());
        self.variables.extend((!has_default).then(|| (line, name.into())));
    }

    /// Without the variable, the script would take another branch than the native job does.
    fn test(&mut self, name: &str, line: usize) {
        self.tested.entry(name.into()).or_default().insert(line);
        self.read(name, line, false);
    }

    fn assign(&mut self, name: &str, line: usize) {
        let first = self.assigned.entry(name.into()).or_insert(line);
        *first = line.min(*first);
    }

    fn run(&mut self, name: &str, arguments: &[String], line: usize) {
        let remedy = instead_of_command(name, arguments);
        self.commands.extend(remedy.map(|remedy| (line, name.into(), remedy)));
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
        for command in outline.commands {
            let own = text[command.start..].split([';', '\n']).next().unwrap_or_default();
            let has_fallback = own.split("&&").next().is_some_and(|own| own.contains("||"));
            self.command(&command.words, has_fallback, line(command.start), depth);
        }
        let mut unused = 0..0;
        for at in outline.expansions {
            if !unused.contains(&at) {
                self.expansion(&text[at + 1..], line(at));
                unused = at..at + self.unused_length(&text[at + 1..], line(at)).unwrap_or(0);
            }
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

    /// The length of the `{NAME:-default}` at the start of `text`, if that variable is set.
    fn unused_length(&self, text: &str, line: usize) -> Option<usize> {
        let (name, rest) = text.strip_prefix('{')?.split_at_checked(name_length(&text[1..]))?;
        let is_plain = |value: &String| !value.is_empty() && !value.contains('$');
        let is_assigned = self.assigned.get(name).is_some_and(|first| *first <= line);
        let is_set =
            self.set.contains(name) || (is_assigned && self.values.get(name).is_some_and(is_plain));
        (is_set && rest.trim_start_matches(':').starts_with(['-', '='])).then_some(())?;
        let mut open = 0;
        text.bytes().take(NEAR_BYTES).position(|byte| {
            open += i32::from(byte == b'{') - i32::from(byte == b'}');
            open == 0
        })
    }

    /// `text` follows a `$`.
    fn expansion(&mut self, text: &str, line: usize) {
        let braced = text.strip_prefix('{').map(|inner| inner.strip_prefix('#').unwrap_or(inner));
        let inner = braced.unwrap_or(text);
        let Some(name) = slurms_name(inner) else { return };
        let after = if braced.is_some() { &inner[name.len()..] } else { "" };
        let operator = after.strip_prefix(':').unwrap_or(after).chars().next();
        match operator {
            Some('=') => self.assign(name, line),
            Some('+') => self.test(name, line),
            _ => {}
        }
        self.read(name, line, matches!(operator, Some('-' | '=' | '+')));
    }

    /// `has_fallback` if `||` follows it.
    fn command(&mut self, words: &[String], has_fallback: bool, line: usize, depth: u32) {
        let start = words.iter().position(|word| !has(KEYWORDS, word) && !self.assigns(word, line));
        let Some((first, rest)) = words[start.unwrap_or(words.len())..].split_first() else {
            return;
        };
        for pair in words.windows(2).filter(|_| has("[ [[ test", first)) {
            let Some(name) = slurms_name(pair[1].trim_start_matches(['$', '{'])) else { continue };
            let after = pair[1].split_once(name).unwrap_or_default().1;
            let is_empty_if_unset = has("-} :-}", after);
            if is_empty_if_unset || (has("-n -z -v", &pair[0]) && !after.contains('-')) {
                self.test(name, line);
            }
        }
        let first = shell::expand(first, |name| self.values.get(name).cloned());
        let program = base_name(first.split_whitespace().next().unwrap_or_default());
        let asks = program == "command" && rest.first().is_some_and(|word| has("-v -V", word));
        if asks || has(FINDERS, program) {
            // Every cluster has Slurm's commands, but not every one has modules. A script that acts
            // on their absence is setting them up.
            let sets_up = has_fallback || words.iter().any(|word| word == "!");
            if !sets_up && rest.iter().any(|word| has(MODULE_COMMANDS, word)) {
                self.provided.extend(MODULE_COMMANDS.split(' ').map(String::from));
            }
        } else if has(DECLARERS, program) {
            for word in rest {
                self.assigns(word, line);
            }
            if let Some(name) = rest.first().filter(|_| program == "setenv") {
                self.assign(name, line);
            }
        } else if has("for read", program) {
            rest.iter().take_while(|word| *word != "in").for_each(|name| self.assign(name, line));
        } else if has(slurm::COMMANDS, program) || has(MODULE_COMMANDS, &first) {
            self.run(program, rest, line);
        } else if has(WRAPPERS, program) || program == "parallel" {
            let mut before = "";
            let wrapped = rest.iter().find(|word| {
                let is_name = base_name(word).bytes().all(|byte| byte.is_ascii_lowercase());
                let is_value = may_take_a_value(std::mem::replace(&mut before, word)) && !is_name;
                let is_option = word.starts_with(|c: char| c.is_ascii_digit() || "-{$".contains(c));
                !(is_value
                    || is_option
                    || self.assigns(word, line)
                    || has(WRAPPERS, base_name(word)))
            });
            self.run(wrapped.map_or("", |word| base_name(word)), &[], line);
        }
        let mut after_shell = words.iter().skip_while(|word| !has(SHELLS, base_name(word)));
        let option = after_shell.find(|word| word.starts_with('-') && word.ends_with('c'));
        if let Some(text) = option.and(after_shell.next()) {
            self.shell(text, line, depth + 1);
        }
        let code = rest.iter().take_while(|word| !word.starts_with(":::"));
        match program {
            "eval" => self.shell(&rest.join(" "), line, depth + 1),
            "trap" | "parallel" => {
                for text in code.filter(|word| word.contains([' ', '$'])) {
                    self.shell(text, line, depth + 1);
                }
            }
            _ => {}
        }
    }

    /// Whether the word is an assignment.
    fn assigns(&mut self, word: &str, line: usize) -> bool {
        let pair = word.split_once('=').filter(|(name, _)| name.chars().all(is_in_name));
        let Some((name, value)) = pair else { return false };
        // `NAME=${NAME}_x` needs what it sets.
        let needs_itself = value.split('$').skip(1).any(|piece| {
            let after = piece.trim_start_matches('{').strip_prefix(name);
            after.is_some_and(|after| !after.starts_with(|c| is_in_name(c) || ":-=".contains(c)))
        });
        if !needs_itself {
            self.assign(name, line);
        }
        self.values.insert(name.into(), value.into());
        true
    }

    /// Finds the variables in a line of another language, which a shell script may hold too.
    fn reads(&mut self, lines: &[&str], index: usize, is_shell: bool) {
        let (code, line) = (lines[index], index + 1);
        let is_quote = |c| "\"'\\ \t".contains(c);
        let has_any = |text: &str, words| text.split(|c| !is_in_name(c)).any(|w| has(words, w));
        let follows = |words| lines[index..].iter().take(1 + NEAR_LINES).any(|l| has_any(l, words));
        // Only a line that names a variable is worth the search.
        let [is_caught, is_checked] =
            ["except rescue na nzchar", "if unless"].map(|w| code.contains("SLURM") && follows(w));
        for (at, _) in code.match_indices("SLURM") {
            let name = slurms_name(&code[at..]).filter(|_| !code[..at].ends_with(is_in_name));
            let Some(name) = name else { continue };
            let from = (at.saturating_sub(NEAR_BYTES)..at).find(|at| code.is_char_boundary(*at));
            let near = &code[from.unwrap_or(at)..at];
            let mut before = near.trim_end_matches(is_quote);
            if let Some(keyword) = before.strip_suffix('=') {
                before = keyword.trim_end().trim_end_matches(is_in_name).trim_end();
            }
            if before.is_empty() && index > 0 && lines[index - 1].trim_end().ends_with(['(', '[']) {
                before = lines[index - 1].trim_end();
            }
            let after = code[at + name.len()..].trim_start_matches(is_quote);
            let next = after.trim_start_matches([']', ')', '}', ' ']);
            if before.ends_with("setdefault(") || before.ends_with("setenv(") {
                self.assign(name, line);
            } else if let Some(reader) = READERS.split(' ').find(|reader| before.ends_with(reader))
            {
                if next.starts_with('=') && !next.starts_with("==") {
                    self.assign(name, line);
                }
                let default = after.strip_prefix(',').map(|rest| rest.trim_start_matches(is_quote));
                let has_default = default
                    .is_some_and(|d| !d.starts_with(')') && !d.starts_with("None"))
                    || ["or ", "||", "//", "??"].iter().any(|word| next.starts_with(word));
                let is_test = ["is ", "==", "!="].iter().any(|word| next.starts_with(word))
                    || has_any(near, "if exists defined");
                // Such a read fails if the variable is not set.
                let is_strict = reader == "environ[" || has_any(near, "int integer numeric");
                let is_handled = is_caught || (is_checked && !is_strict);
                if !has_default && (is_test || (is_handled && !self.is_always(name))) {
                    self.test(name, line);
                }
                // The native job goes on without it too, but an array's task needs its id.
                let is_spare = !is_strict
                    && !self.is_always(name)
                    && !has(COUNTS, name)
                    && !name.starts_with("SLURM_ARRAY_");
                self.read(name, line, has_default || default.is_some() || is_spare);
            } else if after.starts_with("in ") || after.starts_with("not in ") {
                if has_any(after.get(..NEAR_BYTES).unwrap_or(after), "environ") {
                    self.test(name, line);
                }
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
                if has(RUNNERS, call.rsplit(|c| !is_in_name(c)).next().unwrap_or_default()) {
                    self.run(name, &[], number);
                }
            }
            previous = code;
        }
    }
}

/// The name at the start of `text`, if it is of the kind that Slurm sets.
fn slurms_name(text: &str) -> Option<&str> {
    let is_slurms = text.starts_with("SLURM_") || text.starts_with("SLURMD_");
    is_slurms.then(|| &text[..name_length(text)])
}

fn name_length(text: &str) -> usize {
    text.bytes().take(NEAR_BYTES).take_while(|byte| is_in_name((*byte).into())).count()
}

/// The option without which a native job lacks the variable too.
fn option_for(name: &str) -> Option<&'static str> {
    Some(match name {
        "SLURM_NTASKS_PER_NODE" => "--ntasks-per-node=N",
        "SLURM_NPROCS" => "--ntasks=N",
        "SLURM_MEM_PER_NODE" => "--mem=SIZE",
        "SLURM_MEM_PER_CPU" => "--mem-per-cpu=SIZE",
        _ => return None,
    })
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
