use teesched_bundle::manifest::Manifest;
use teesched_image::options::Kind;

#[test]
fn a_bundle_of_format_1_gets_the_options_that_it_was_measured_with() {
    let text = include_bytes!("../../tests/sealed/data/bundle-1/manifest.json");
    let manifest = Manifest::parse(text).unwrap();
    let measured = include_str!("../../tests/sealed/data/kernel-options-1.txt").trim();
    assert_eq!(Kind::Snp.kernel_options(&manifest), measured);
    let with_tables = measured.replace(" acpi=off teesched.guest=sev-snp", " teesched.guest=tdx");
    assert_eq!(Kind::Tdx.kernel_options(&manifest), with_tables);
}
