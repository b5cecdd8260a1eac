from pathlib import Path

import pytest

from teesched import TeeschedError
from teesched.calibration.case import FULL, QUICK, Machine
from teesched.calibration.plan import KERNELS, plan
from teesched.calibration.programs import aligners, read_programs
from teesched.calibration.run import load_run

EXAMPLE = Path(__file__).parents[2] / "etc" / "calibration.toml"
NODE = Machine(cpus=64, mem_mib=512 << 10, llc_mib=24, programs=[])


def option(case, name):
    return int(case.argv[case.argv.index(name) + 1])


@pytest.mark.parametrize(("effort", "epc_mib"), [(QUICK, 93), (FULL, 93), (FULL, 65_536)])
def test_sizes_straddle_the_cache_and_the_epc(site, effort, epc_mib):
    platform = site.platform("real") | {"epc_mib": epc_mib}
    sizes = [option(case, "--size") for case in plan(platform, NODE, effort, [], ["read"])]
    assert min(sizes) < NODE.llc_mib < epc_mib < max(sizes)


def test_cases_fit_the_node_and_the_platform(site):
    platform = site.platform("real") | {"epc_mib": 65_536, "max_cpus": 6, "max_mem_mib": 2000}
    cases = plan(platform, NODE, FULL, [], [])
    assert max(case.threads for case in cases) == 6
    assert max(case.mem_mib for case in cases) <= 2000
    assert len(set(map(str, cases))) == len(cases)


def test_every_family_comes_before_any_second_case(site):
    cases = plan(site.platform("real"), NODE, QUICK, [], [])
    assert [case.argv[0] for case in cases[: len(KERNELS)]] == list(KERNELS)


def test_what_cannot_run_is_left_out(site):
    node = Machine(2, 4096, 0, programs=["bowtie2", "bowtie2-build", "blastn"])
    cases = plan(site.platform("real") | {"can_fork": False}, node, QUICK, aligners(QUICK), [])
    assert {"bowtie2", "blastn", "suite-fork"} & {case.family for case in cases} == {"bowtie2"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_example_commands_read_as_editors_save_them(tmp_path, encoding):
    path = tmp_path / "calibration.toml"
    path.write_text(EXAMPLE.read_text(), encoding, newline="\r\n")
    npb, xz = read_programs(path)
    assert [(case.family, case.threads) for case in npb.cases(8, QUICK)] == [
        ("npb-cg", 1),
        ("npb-cg", 8),
    ]
    assert "--threads=1" in next(xz.cases(8, QUICK)).argv


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[command.a]\nrun = "xz -k"', "run = 'xz -k' must be a list of words"),
        ('[command.a]\nrun = ["x"]\nthread = [1]', "unknown key 'thread'"),
        ('[command.a]\nrun = ["x"]\nthreads = [0]', r"threads = \[0\] must be"),
        ("[command.a]\nmem_mib = 5", "needs `run`"),
        ('[command."=a b"]\nrun = ["x"]', "the name must be"),
        ('[commands.a]\nrun = ["x"]', "'commands' is out of place"),
        ("format = 2", "format 2 is unknown"),
        ("[command.a]\nrun = [x]", "line 2"),
        pytest.param("#" * 300_000, "over 256 KiB", id="large"),
    ],
)
def test_a_wrong_command_file_is_explained(tmp_path, text, message):
    path = tmp_path / "calibration.toml"
    path.write_text(text)
    with pytest.raises(TeeschedError, match=message):
        read_programs(path)


def test_a_run_of_format_1_still_reads():
    run = load_run(Path(__file__).parent / "data" / "run-1.json")
    assert [case.kind for case in run.cases[:2]] == ["survey", "startup"]


def test_only_a_comment_may_be_in_another_encoding(tmp_path):
    path = tmp_path / "calibration.toml"
    path.write_text('# café\n[command.a]\nrun = ["xz", "cafe"]\n', "latin-1")
    assert len(read_programs(path)) == 1
    path.write_text('# café\n[command.a]\nrun = ["xz", "café"]\n', "latin-1")
    with pytest.raises(TeeschedError, match=r"line 3: .* save the file as UTF-8"):
        read_programs(path)
