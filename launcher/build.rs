//! Compiles the libraries that QEMU is given, which the launcher carries inside itself.

use std::path::Path;

fn main() {
    let out_dir = std::env::var_os("OUT_DIR").expect("cargo sets it");
    for (source, name) in
        [("src/qemu/preload.c", "preload.so"), ("src/qemu/files/ninep.c", "ninep.so")]
    {
        println!("cargo::rerun-if-changed={source}");
        let mut compiler = cc::Build::new().warnings_into_errors(true).get_compiler().to_command();
        compiler.args(["-D_GNU_SOURCE", "-fstack-protector-strong", "-Wl,-z,relro,-z,now", "-s"]);
        compiler.args(["-shared", source, "-o"]).arg(Path::new(&out_dir).join(name));
        assert!(compiler.status().expect("a C compiler is needed").success(), "{source} failed");
    }
}
