//! MRTD of the firmware that `make firmware` built, against the igvm crate.

use igvm::IgvmDirectiveHeader;
use igvm::measurement::generate_tdx_measurement;
use igvm_defs::{IgvmPageDataFlags, IgvmPageDataType};
use teesched_image::firmware::Firmware;
use teesched_verify::mrtd::{mrtd, sections};

fn built() -> Firmware {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../build/teesched-firmware.fd");
    Firmware::read(path.as_ref()).expect("run `make firmware` first")
}

#[test]
fn it_equals_the_igvm_crates() {
    let firmware = built();
    // The layout in edk2's OvmfPkgDefines.fdf.inc and OvmfPkgX64.fdf, and not as our code reads it.
    let (table, code) = firmware.bytes.split_at(0x2_0000);
    let layout: [(u64, &[u8], bool); 6] = [
        (0xfff2_0000, code, true),
        (0xfff0_0000, table, true),
        (0x81_1000, &vec![0; 0xf000], true),
        (0x80_b000, &[0; 0x2000], true),
        (0x80_9000, &[0; 0x2000], false),
        (0x80_0000, &vec![0; 0x6000], true),
    ];
    let mut pages = Vec::new();
    for (start, content, is_measured) in layout {
        for (page, gpa) in content.chunks(4096).zip((start..).step_by(4096)) {
            pages.push(IgvmDirectiveHeader::PageData {
                gpa,
                compatibility_mask: 1,
                flags: IgvmPageDataFlags::new().with_unmeasured(!is_measured),
                data_type: IgvmPageDataType::NORMAL,
                data: page.to_vec(),
            });
        }
    }
    assert_eq!(mrtd(&firmware).unwrap(), generate_tdx_measurement(&pages, 1).unwrap());
}

#[test]
fn it_covers_the_table_and_all_that_the_host_adds_but_the_memory_map() {
    let mut firmware = built();
    let unmeasured = sections(&firmware).unwrap().into_iter().filter(|part| !part.is_measured);
    assert_eq!(unmeasured.map(|part| part.address).collect::<Vec<_>>(), [0x80_9000]);
    let before = mrtd(&firmware).unwrap();
    firmware.bytes[30] ^= 1;
    assert_ne!(mrtd(&firmware).unwrap(), before);
}
