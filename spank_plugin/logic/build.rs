//! Generates teesched.h, and leaves it beside the library.

use std::path::Path;

fn main() {
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rerun-if-changed=cbindgen.toml");
    let out_dir = std::env::var_os("OUT_DIR").expect("cargo sets it");
    let folder = Path::new(&out_dir).ancestors().nth(3).expect("it is PROFILE/build/CRATE/out");
    let config = cbindgen::Config::from_file("cbindgen.toml").expect("valid settings");
    let header = cbindgen::Builder::new().with_config(config).with_src("src/lib.rs").generate();
    header.expect("the interface is valid C").write_to_file(folder.join("teesched.h"));
}
