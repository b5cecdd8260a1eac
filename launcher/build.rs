//! Compiles the library that QEMU is given, which the launcher carries inside itself.

use std::path::Path;

const SOURCE: &str = "src/qemu/preload.c";

fn main() {
    println!("cargo::rerun-if-changed={SOURCE}");
    let out_dir = std::env::var_os("OUT_DIR").expect("cargo sets it");
    let mut compiler = cc::Build::new().warnings_into_errors(true).get_compiler().to_command();
    compiler.args(["-D_GNU_SOURCE", "-fstack-protector-strong", "-Wl,-z,relro,-z,now", "-s"]);
    compiler.args(["-shared", SOURCE, "-o"]).arg(Path::new(&out_dir).join("preload.so"));
    assert!(compiler.status().expect("a C compiler is needed").success(), "{SOURCE} failed");
}
