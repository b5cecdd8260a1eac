"""Scripts and real programs leave in an enclave what they leave on the node."""

from pathlib import Path

import pytest

from enclaves import DATA

LINES = (DATA / "lines.txt").read_text().splitlines()
CASES = dict(line.split(": ", 1) for line in LINES if not line.startswith("#"))
EXAMPLES = Path("/usr/share/doc/bowtie2/examples")
PROJECT = r"""
printf 'tool: a.o libb.a\n\tcc -o $@ $^\nlibb.a: b.o\n\tar rcsD $@ $^\n-include *.d\n' > Makefile
echo 'CFLAGS = -MMD' >> Makefile
echo '#define N 1' > n.h
printf '#include <stdio.h>\nint b(void);\nint main(void) { printf("%%d\\n", b()); }\n' > a.c
printf '#include "n.h"\nint b(void) { return N; }\n' > b.c
"""


@pytest.mark.parametrize("name", CASES)
def test_a_line_of_shell(enclave, name):
    native, inside = enclave.both(CASES[name], prepare=f"sh {enclave.data}/prepare.sh")
    assert inside == native


def test_a_groups_signal_reaches_each_member_once_even_while_they_fork(enclave):
    native, inside = enclave.both(f"python3 {enclave.data}/group_signals.py")
    assert inside == native
    assert native["stdout"].decode().splitlines() == [
        "terminated 0",
        "terminated_as_timeout_does 0",
        "killed 0",
        "sent_before_the_fork 0",
        "sent_after_the_fork 2",
        "sent_after_the_child_was_moved 0",
        "hidden_from_other_threads 0",
    ]


@pytest.mark.slow
def test_every_way_of_reading_cpu_time_counts_work_and_not_sleep(enclave):
    native, inside = enclave.both(f"python3 {enclave.data}/clocks.py")
    assert inside == native
    assert b"memory 1 1\nsleep None {}\nwork None {'process clock': 1," in native["stdout"]
    assert b"killed_child 1 {'children': 1," in native["stdout"]


@pytest.mark.parametrize("timer", ["TIMEFORMAT=%U; time", "/usr/bin/time -f %U"])
def test_time_gives_about_the_nodes_figure_for_the_same_work(enclave, timer):
    runs = enclave.both(f"{timer} perl -e '$n += $_ for 1..1e7; sleep 1'")
    native, inside = (float(run["stderr"]) for run in runs)
    assert 0 < native / 2.5 < inside < native * 2.5


def test_make_builds_and_rebuilds_only_what_changed(enclave):
    script = "make -j2 > /dev/null; ./tool; make; echo '#define N 2' > n.h; make; ./tool"
    native, inside = enclave.both(script, PROJECT)
    assert inside == native
    assert native["stdout"].startswith(b"1\nmake: 'tool' is up to date.\ncc -MMD   -c -o b.o b.c\n")
    assert native["stdout"].endswith(b"\n2\n")


def test_bwa_and_samtools_make_the_same_files(enclave):
    prepare = f"""
        zcat {EXAMPLES}/reference/lambda_virus.fa.gz > ref.fa
        for n in 1 2; do zcat {EXAMPLES}/reads/reads_$n.fq.gz | head -n 8000 > $n.fq; done
    """
    script = """
        set -eo pipefail
        bwa index ref.fa 2> /dev/null
        bwa mem -t 2 -K 100000 ref.fa 1.fq <(cat 2.fq) 2> /dev/null | samtools sort -@ 2 -o out.bam
        samtools index out.bam
        for report in flagstat idxstats; do samtools $report out.bam; done > reports
    """
    native, inside = enclave.both(script, prepare)
    assert inside == native
    assert b"4000 + 0 primary\n" in native["reports"][-1]
