//! Builds the shim, which the launcher carries inside itself, and the header that it includes.

#[path = "src/calls.rs"]
#[allow(dead_code)]
mod calls;

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use calls::Argument;

/// The shim runs between two instructions of a program. It has no C library, thread-local storage
/// or dynamic linker, and leaves the program's vector registers alone.
const FLAGS: &str = "-std=gnu11 -O2 -Wshadow -D_GNU_SOURCE -U_FORTIFY_SOURCE -ffreestanding -fPIE \
    -fvisibility=hidden -fno-stack-protector -fno-lto -fcf-protection=none -mgeneral-regs-only";
const LINK_FLAGS: &str = "-static-pie -nostdlib -s -Wl,-z,noexecstack";

fn main() {
    for input in ["shim", "src/wire.rs", "src/calls.rs"] {
        println!("cargo::rerun-if-changed={input}");
    }
    let out_dir = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets it"));
    // Beside the programs, where the linters find it.
    let folder = out_dir.ancestors().nth(3).expect("it is PROFILE/build/CRATE/out");
    write_header(&folder.join("shim-wire.h"));

    let mut compiler = cc::Build::new().warnings_into_errors(true).get_compiler().to_command();
    compiler.args(FLAGS.split_whitespace()).args(LINK_FLAGS.split(' ')).arg("-I").arg(folder);
    let files = fs::read_dir("shim").expect("the sources").flatten().map(|entry| entry.path());
    let mut sources: Vec<_> = files.filter(|path| path.extension() != Some("h".as_ref())).collect();
    sources.sort();
    compiler.args(sources).arg("-o").arg(out_dir.join("shim"));
    assert!(compiler.status().expect("a C compiler is needed").success(), "the shim failed");
}

fn write_header(path: &Path) {
    let mut table = String::from("#define FORWARDED_CALLS");
    for (number, arguments) in calls::FORWARDED {
        let shown = arguments.iter().map(|argument| match argument {
            Argument::Value => "{KIND_IN, 0}".into(),
            Argument::File => "{KIND_FILE, 0}".into(),
            Argument::Folder => "{KIND_FOLDER, 0}".into(),
            Argument::Path => "{KIND_PATH, 0}".into(),
            Argument::Text => "{KIND_TEXT, 0}".into(),
            Argument::In(size) => format!("{{KIND_IN, {size}}}"),
            Argument::Bytes { count } => format!("{{KIND_BYTES, {count}}}"),
            Argument::Out(_) | Argument::List { .. } | Argument::Control => "{KIND_OUT, 0}".into(),
        });
        let shown = shown.collect::<Vec<String>>().join(", ");
        write!(table, " \\\n    [{number}] = {{true, {{{shown}}}}},").expect("it is a string");
    }
    let mut config = cbindgen::Config {
        language: cbindgen::Language::C,
        style: cbindgen::Style::Tag,
        pragma_once: true,
        no_includes: true,
        sys_includes: vec!["stdint.h".into()],
        header: Some("/* Generated from launcher/enclave/src/wire.rs and calls.rs. */".into()),
        trailer: Some(table + "\n"),
        ..cbindgen::Config::default()
    };
    config.enumeration.rename_variants = cbindgen::RenameRule::QualifiedScreamingSnakeCase;
    config.export.include =
        ["Request", "Reply", "Op", "Answer", "Lack", "Invitation", "Start", "Patch", "Usage"]
            .map(Into::into)
            .into();
    let header = cbindgen::Builder::new().with_config(config).with_src("src/wire.rs").generate();
    header.expect("the messages are valid C").write_to_file(path);
}
