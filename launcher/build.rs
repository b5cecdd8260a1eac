//! Compiles the libraries that QEMU and Slurm's programs are given, which the launcher carries.

use std::path::Path;

fn main() {
    let out_dir = std::env::var_os("OUT_DIR").expect("cargo sets it");
    for source in ["src/qemu/preload.c", "src/slurm/deaf.c", "src/slurm/inner.c"] {
        println!("cargo::rerun-if-changed={source}");
        let library = Path::new(source).with_extension("so");
        let library = Path::new(&out_dir).join(library.file_name().unwrap_or_default());
        let mut compiler = cc::Build::new().warnings_into_errors(true).get_compiler().to_command();
        compiler.args(["-D_GNU_SOURCE", "-fstack-protector-strong", "-Wl,-z,relro,-z,now", "-s"]);
        compiler.args(["-shared", source, "-o"]).arg(library);
        assert!(compiler.status().expect("a C compiler is needed").success(), "{source} failed");
    }
}
