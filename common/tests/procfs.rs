//! The files of /proc.

use teesched_common::procfs::{STATE, is_runnable, stat_field};

#[test]
fn a_programs_name_cannot_pass_for_fields() {
    let stat = "7 (a) R 9 (b) S 1 7 7 34816 -1\n";
    assert_eq!((stat_field(stat, STATE), stat_field(stat, 7)), (Some('S'), Some(34_816)));
    assert_eq!(stat_field::<i64>(stat, 20), None);
    assert!(is_runnable("/proc/thread-self/stat") && !is_runnable("/proc/0/stat"));
}
