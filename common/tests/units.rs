use teesched_common::units::{mib, minutes};

#[test]
fn they_are_read_as_slurm_reads_them() {
    let times = ["5", "0:01", "2:00:30", "1-2", "1-0:3", "UNLIMITED"];
    assert_eq!(times.map(|text| minutes(text).unwrap()), [5, 1, 121, 1560, 1443, 0]);
    let sizes = ["7", "1025k", "2GB", "1.5 GiB"];
    assert_eq!(sizes.map(|text| mib(text).unwrap()), [7, 2, 2048, 1536]);
    for text in ["", "soon", "1:2:3:4", "1-2-3", "1:2-3", "-2", "1e3", "nan", "9999999999T"] {
        assert!(minutes(text).is_err() && mib(text).is_err(), "{text}");
    }
    assert!(minutes("1.5").is_err());
}
