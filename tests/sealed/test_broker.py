"""What the owner of a broker decides, through the commands and the files that they edit."""

import json
import os
import subprocess

import pytest

from sealing import HEADER, Laptop

SEAL = ("seal", "job.sh", "--root=root", "-o", "new")


@pytest.fixture
def laptop():
    made = Laptop()
    with made.scratch:
        made.write("job.sh", HEADER)
        yield made


def test_the_owners_limits_refuse_a_job_before_any_work_and_shape_its_defaults(laptop):
    laptop.teesched("broker", "init", "broker", "--max-expires=2-0", "--max-releases=2")
    with laptop.broker() as laptop.url:
        before = set(laptop.folder.iterdir())
        for option, words in [
            ("--allow-emulated", "broker init DIR --allow-emulated"),
            ("--expires=2-1", "--expires 2-00:00 or less"),
            ("--releases=3", "--releases 2 or less"),
        ]:
            assert words in laptop.teesched(*SEAL, option, code=1)
        assert set(laptop.folder.iterdir()) == before
        laptop.teesched(*SEAL)
    entry = json.loads((laptop.folder / "broker/log.jsonl").read_text().splitlines()[-1])
    assert (entry["name"], entry["policy"]["releases"]) == ("the broker's owner", 2)
    assert entry["policy"]["expires"] - entry["time"] == pytest.approx(2 * 86400, abs=60)


@pytest.mark.parametrize(
    ("name", "line", "remedy"),
    [
        ("depositors", "Anyone not listed here must ask first.", "64 hexadecimal digits"),
        ("depositors", f"{'ab' * 32} {'cd' * 32}", "its own line"),
        ("measurements", "TODO: fill in", "96 hexadecimal digits"),
        ("measurements", f"{'ab' * 48} {'cd' * 48}", "96 hexadecimal digits"),
        ("chips", "any of the new nodes", "no chip's id"),
        ("measurements", f"{'ab' * 48} and {'cd' * 48}", "two values"),
        ("depositors", f"{'ab' * 32} lab {'cd' * 32}", "its own line"),
        ("chips", f"{'ab' * 8} node01 ({'cd' * 8})", "two values"),
        ("chips", "vlek:one or VLEK:two", "two values"),
        ("floors", "genoa snp=30 snp=3", "snp=30 and snp=3"),
        ("chips", "00" * 64, "no chip's id"),
        ("floors", "milan firmware=8", "LEVEL=NUMBER"),
        ("limits", "emulated = maybe", "no, yes or earlier"),
        ("limits", "expires = unlimited", "give a time"),
        ("limits", "release = 3", "emulated, expires or releases"),
    ],
)
def test_a_line_that_means_nothing_stops_the_broker(laptop, name, line, remedy):
    with laptop.broker() as laptop.url:
        laptop.write(f"broker/{name}", f"# a comment\r\r{line}\r")
        said = laptop.teesched(*SEAL, code=1)
        assert f"line 3 of its file `{name}`" in said and line not in said
    said = laptop.teesched("broker", "serve", "broker", "--listen=127.0.0.1:0", code=1)
    assert f"broker/{name}: line 3: " in said and remedy in said


@pytest.mark.parametrize(
    ("encoding", "end"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("latin-1", "\r")]
)
def test_the_owners_files_read_as_editors_save_them(laptop, encoding, end):
    laptop.teesched("broker", "init", "broker")
    key = (laptop.folder / "broker/depositors").read_text().splitlines()[-1].split()[0]
    files = {
        "depositors": ["# Renée's", f" 0x{key.upper()}\tlab one"],
        "measurements": ["0X" + ", 0x".join(["AB" * 48] * 4) + " the old nodes", "", "CD" * 48],
        "chips": ["Any # for now", "C1" * 16 + ",node01"],
        "floors": ["Milan SNP=8"],
        "limits": ["Emulated=Yes", "RELEASES 1"],
    }
    for name, lines in files.items():
        laptop.write(f"broker/{name}", end.join(lines).encode(encoding))
    laptop.teesched("broker", "allow", "broker", "ef" * 32)
    laptop.teesched("broker", "enrol", "broker", "c2" * 8 + "00" * 56, "--name=node02")
    with laptop.broker() as laptop.url:
        assert "none of the job's measurements" in laptop.teesched(
            *SEAL, f"--measurement={'ef' * 48}", code=1
        )
        laptop.teesched(*SEAL, "--allow-emulated")
    log = map(json.loads, (laptop.folder / "broker/log.jsonl").read_text().splitlines())
    events = {entry["event"]: entry for entry in log}
    assert (events["enrolled"]["chip"], events["started"]["floors"]) == ("c2" * 8, ["milan snp=8"])
    assert (events["deposited"]["name"], events["deposited"]["policy"]["releases"]) == (
        "lab one",
        1,
    )


def test_two_floors_that_disagree_are_refused(laptop):
    laptop.teesched("broker", "init", "broker")
    floors = ["genoa snp=30", "genoa-x snp=4", "genoa snp=30 tee=1", "genoa snp=3"]
    laptop.write("broker/floors", "\n".join(floors))
    said = laptop.teesched("broker", "serve", "broker", "--listen=127.0.0.1:0", code=1)
    assert "line 4" in said and "snp=30 and snp=3;" in said
    said = laptop.teesched("verify", "job.sh", *(f"--floor={floor}" for floor in floors), code=1)
    assert "snp=30 and snp=3;" in said


def test_a_pasted_inventory_is_enrolled_whole_or_not_at_all(laptop):
    laptop.teesched("broker", "init", "broker")
    one, two = "c1" * 64, "c2" * 16
    for bad in (f"{one} node01 {two}", f"{one}\nnode02", "# none"):
        laptop.teesched("broker", "enrol", "broker", bad, code=1)
    laptop.teesched("broker", "enrol", "broker", f"\ufeff# rack\r\n{one},node01\r\n\r\n{two}")
    assert (laptop.folder / "broker/chips").read_text().splitlines()[1:] == [f"{one} node01", two]


def test_a_slurm_in_another_prefix_stops_a_broker_that_was_made_elsewhere(laptop):
    laptop.teesched("broker", "init", "broker")
    laptop.write("slurm/bin/sbatch", "").chmod(0o755)
    laptop.write("slurm/etc/slurm.conf", "")
    laptop.program = ["env", f"PATH={laptop.folder}/slurm/bin:/usr/bin:/bin", *laptop.program]
    serve = ("broker", "serve", "broker", "--listen=nowhere")
    assert "slurm/etc/slurm.conf" in laptop.teesched(*serve, code=1)
    assert "cannot listen" in laptop.teesched(*serve, "--keys-on-cluster", code=1)


def test_keys_are_put_on_a_cluster_only_when_told(laptop):
    conf = laptop.write("etc/slurm.conf", "")
    program, on_cluster = laptop.program, ["env", f"SLURM_CONF={conf}", *laptop.program]
    for laptop.program in (["env", "SLURM_JOB_ID=1", *program], on_cluster):
        for argv in (("broker", "init", "broker"), (*SEAL, "--broker=127.0.0.1:1")):
            assert "--keys-on-cluster" in laptop.teesched(*argv, code=1)
    assert not laptop.keys.exists() and not (laptop.folder / "broker").exists()
    laptop.teesched("broker", "init", "broker", "--keys-on-cluster")
    with laptop.broker() as laptop.url:
        laptop.teesched(*SEAL, "--keys-on-cluster")
    laptop.write("etc/.teesched-sandbox", "")
    laptop.teesched("broker", "init", "in-a-sandbox")


@pytest.mark.skipif(os.geteuid() != 0, reason="it needs root")
def test_what_root_adds_to_a_brokers_directory_is_the_brokers(laptop):
    """As when systemd runs it."""
    laptop.teesched("broker", "init", "broker")
    folder = laptop.folder / "broker"
    owner = 4321
    added = [folder / name for name in ("format.json", "chips", "floors", "limits")]
    for path in added:
        path.unlink()
    os.chown(folder, owner, -1)
    subprocess.run([*laptop.program, "broker", "enrol", folder, "any"], check=True)
    assert {path.stat().st_uid for path in [*added, folder / "log.jsonl"]} == {owner}
