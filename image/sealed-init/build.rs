//! Compiles the code that formats the scratch disk.

fn main() {
    println!("cargo::rerun-if-changed=src/ext4.c");
    cc::Build::new().file("src/ext4.c").warnings_into_errors(true).compile("ext4");
    for library in ["ext2fs", "com_err"] {
        println!("cargo::rustc-link-lib=static:-bundle={library}");
    }
}
