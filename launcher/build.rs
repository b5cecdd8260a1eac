//! Compiles preload.c, which the launcher carries inside itself.

use std::env;
use std::path::Path;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=preload.c");
    let library = Path::new(&env::var_os("OUT_DIR").expect("cargo sets it")).join("preload.so");
    let status = Command::new(env::var_os("CC").unwrap_or_else(|| "cc".into()))
        .args(["-O2", "-Wall", "-Wextra", "-Werror", "-fstack-protector-strong", "-fPIC"])
        .args(["-D_GNU_SOURCE", "-shared", "-s", "-Wl,-z,relro,-z,now", "preload.c", "-o"])
        .arg(library)
        .status()
        .expect("a C compiler is needed");
    assert!(status.success(), "preload.c did not compile");
}
