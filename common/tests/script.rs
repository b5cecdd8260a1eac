//! Finding `#SBATCH --tee` in scripts.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use teesched_common::asked::script::{directives, scan, words};

#[test]
fn header_directives_are_read_as_slurm_reads_them() {
    let script = "#!/bin/sh\n\n# --tee=comment\n##SBATCH --tee=off\n#SBATCH -J 'x --tee=y' --tee \"a\" # --tee=z\n\
                  #SBATCH --tee=b --tee-profile=p --comment=\"see --tee=c\"\ntrue\n";
    let found = scan(script);
    assert_eq!((found.levels, found.ignored_line), (vec!["a".into(), "b".into()], None));
}

#[test]
fn the_header_gives_the_words_that_sbatch_gets() {
    let script = "#!/bin/sh\n#SBATCH -J it\\'s\\#1 -c 8 # -n4\n #SBATCH -n2\ntrue\n#SBATCH -n3\n";
    let all: Vec<String> =
        directives(script.as_bytes()).flat_map(|(_, line)| words(&line)).collect();
    assert_eq!(all, ["-J", "it's#1", "-c", "8"]);
}

#[test]
fn text_for_another_job_is_not_a_late_directive() {
    for (before, after) in [
        ("cat <<END", "END"),
        ("cat <<-'E' >a <<\\F\n\tE", "F"),
        ("echo \"#!/bin/sh \\\"", "\" > child"),
        ("sbatch <<< '#!/bin/sh", "'"),
    ] {
        let script = format!("#!/bin/sh\n{before}\n#SBATCH --tee=x\n{after}\n");
        assert_eq!(scan(&script).ignored_line, None, "{script}");
        let lines = script.lines().count();
        assert_eq!(scan(&format!("{script}#SBATCH --tee=x")).ignored_line, Some(lines + 1));
    }
}

#[test]
fn what_only_looks_like_an_opening_hides_nothing() {
    for command in
        ["echo $((1<<2))", "true # don't", "echo don\\'t", "echo 'open", "cat <<NEVER", "a \\"]
    {
        let script = format!("#!/bin/sh\n{command}\n#SBATCH --tee=x\necho done\n");
        assert_eq!(scan(&script).ignored_line, Some(3), "{script}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_late_directive_on_the_last_line_is_always_found(body in "[a-cé<'\"\\\\# \n-]{0,60}") {
        let found = scan(&format!("#!/bin/sh\n#SBATCH --tee=first\ntrue\n{body}\n#SBATCH --tee=x"));
        prop_assert_eq!(found.levels, ["first"]);
        prop_assert!(found.ignored_line.is_some());
    }
}
