//! How every command of `teesched` reads its options.

use std::path::PathBuf;

use clap::{Arg, ArgMatches, Command, Parser, value_parser};
use serde_json::{Value, json};

/// After a command's name, this prints its declaration for packaging/manual.py.
const DESCRIBE: &str = "--describe-for-manual";

/// Reads this program's options, or exits with help or an error.
pub fn parse<T: Parser>() -> T {
    T::from_arg_matches(&matches(T::command())).unwrap_or_else(|error| error.exit())
}

/// As in the commands that are written in Python, a long option may be shortened, the last of a
/// repeated option wins, and `--config` is taken even where it has no use.
pub fn matches(command: Command) -> ArgMatches {
    let config = Arg::new("config").long("config").value_parser(value_parser!(PathBuf));
    let has_config = command.get_arguments().any(|arg| arg.get_id() == "config");
    let mut command = command
        .args((!has_config).then(|| config.global(true).hide(true)))
        .version(env!("CARGO_PKG_VERSION"))
        .infer_long_args(true)
        .args_override_self(true)
        .disable_help_subcommand(true);
    let mut words: Vec<_> = std::env::args_os().skip(1).collect();
    if words.pop().is_some_and(|last| last == DESCRIBE) {
        command.build();
        let named = words.iter().try_fold(&command, |outer, name| outer.find_subcommand(name));
        if let Some(named) = named {
            println!("{}", describe(named));
            std::process::exit(0);
        }
    }
    command.get_matches()
}

fn describe(command: &Command) -> Value {
    let shown = command.get_arguments().filter(|arg| !arg.is_hide_set() && arg.get_id() != "help");
    json!({
        "name": command.get_name(),
        "usage": command.clone().render_usage().to_string(),
        "about": command.get_long_about().or(command.get_about()).map(ToString::to_string),
        "epilog": command.get_after_help().map(ToString::to_string),
        "options": shown.map(describe_option).collect::<Vec<_>>(),
        "commands": command.get_subcommands().map(describe).collect::<Vec<_>>(),
    })
}

fn describe_option(arg: &Arg) -> Value {
    let short = arg.get_short().map(|letter| format!("-{letter}"));
    let long = arg.get_long().map(|word| format!("--{word}"));
    let default = arg.get_default_values().first().filter(|_| !arg.is_hide_default_value_set());
    let value = arg.get_value_names().filter(|_| arg.get_action().takes_values());
    json!({
        "flags": short.into_iter().chain(long).collect::<Vec<_>>(),
        "value": value.map(|names| names[0].as_str()),
        "many": arg.get_num_args().is_some_and(|range| range.max_values() > 1),
        "help": arg.get_help().map(ToString::to_string),
        "default": value.and(default).map(|value| value.to_string_lossy()),
    })
}
