"""`seal`, `unseal` and `broker` on the user's machine, with no cluster."""

import json
import os
import shutil
import subprocess

import pytest

from cluster import ROOT
from sealing import HEADER, Laptop, address_of, flip

OWN_BROKER = True
DATA = ROOT / "tests/sealed/data"


def newest_policy(laptop):
    records = (laptop.folder / "broker/jobs").iterdir()
    return json.loads(max(records, key=lambda path: path.stat().st_mtime_ns).read_text())["policy"]


def test_seal_prints_one_line_and_copies_only_directives(laptop):
    script = "#SBATCH -c 2 -J 'a $(b)'\n# a remark\necho words\n#SBATCH --comment=late\n"
    bundle = laptop.seal(script, "--scratch=1G")
    [line] = laptop.said.splitlines()
    assert "protects nothing" in line
    batch = (bundle / "job.sbatch").read_text()
    assert (
        '\n#SBATCH --cpus-per-task=2\n#SBATCH --job-name="a $(b)"\n#SBATCH --tee=sealed\n' in batch
    )
    assert not any(word in batch for word in ("remark", "words", "late"))
    assert json.loads((bundle / "manifest.json").read_text())["cpus"] == 2
    assert subprocess.run(["sh", bundle / "job.sbatch"], capture_output=True).returncode == 78
    assert (laptop.keys / "keys.json").stat().st_mode & 0o077 == 0
    assert "missing" in laptop.rejection(bundle)


@pytest.mark.parametrize("words", ["--cpus-per-t=8", "-Qc4 --ntasks-per-n 2", "--tasks=8"])
def test_an_abbreviated_option_sizes_the_guest(laptop, words):
    bundle = laptop.seal(f"#SBATCH {words}\ntrue")
    assert json.loads((bundle / "manifest.json").read_text())["cpus"] == 8


@pytest.mark.parametrize(
    ("script", "options", "message"),
    [
        ("#!/usr/bin/python3\n", [], "the root has no /usr/bin/python3"),
        ("#!/bin/sh\r\ntrue\r\n", [], "DOS line breaks"),
        ("#!/bin/sh\n#SBATCH -a 3-1\n", [], "is no list of tasks"),
        ("#!/bin/sh\n#SBATCH --arr=0-10000\n", [], "has over 10000 tasks"),
        ("#!/bin/sh\n#SBATCH -c many\n", [], "many` is not a count"),
        (HEADER, ["--input", "absent"], "--input absent"),
        (HEADER, ["--input", "a/data", "b/data"], "the same base name"),
        (HEADER, ["--input", "/dev/null"], "/dev/null is a pipe, a socket or a device"),
        (HEADER, ["--input", "root/bin/busybox"], "inside the root, which is not encrypted"),
        (HEADER, ["--input", "data"], "keys.json holds the keys to all of your results"),
        (HEADER, ["--root", "absent"], "--root absent is not"),
        (HEADER, ["--root", "a/data"], "not a SIF"),
        (HEADER, ["--env", "NAME"], "not NAME=VALUE"),
        (HEADER, ["--image", "a"], "a has no sealed guest"),
        (HEADER, ["--broker", "nowhere"], "tls://HOST:PORT/KEY"),
        (HEADER, ["-o", "a"], "a already exists"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(laptop, script, options, message):
    for name in ("bad.sh", "a/data", "b/data"):
        laptop.write(name, script)
    before = {*laptop.folder.iterdir(), *(laptop.folder / "broker/jobs").iterdir()}
    assert message in laptop.teesched(
        "seal", "bad.sh", "--root=root", "-o", "new", *options, code=1
    )
    assert {*laptop.folder.iterdir(), *(laptop.folder / "broker/jobs").iterdir()} == before


def test_the_policy_is_the_one_that_was_asked_for(laptop):
    laptop.seal("true", "--min-tcb=3,0,8,115", "--releases=7", emulated=False)
    assert len(laptop.said.splitlines()) == 1
    policy = newest_policy(laptop)
    assert (policy["min_tcb"], policy["releases"]) == ([3, 0, 8, 115], 7)
    assert not policy["allow_emulated"]


def test_an_impostor_or_an_absent_broker_gets_no_deposit(laptop):
    laptop.write("job.sh", HEADER)
    seal = ["seal", "job.sh", "--root=root", "-o", "new", "--broker"]
    with laptop.broker("impostor") as url:
        forged = f"tls://{address_of(url)}/{laptop.url.split('/')[3]}"
        assert "impostor" in laptop.teesched(*seal, forged, code=1)
    assert not any((laptop.folder / "impostor/jobs").iterdir())
    assert "that the broker runs" in laptop.teesched(*seal, url, code=1)


def test_another_user_deposits_once_the_owner_allows_it(laptop):
    other = Laptop()
    with other.scratch:
        other.url = laptop.url
        other.write("job.sh", HEADER)
        said = other.teesched("seal", "job.sh", "--root=root", "-o", "new", code=1)
        laptop.teesched("broker", "allow", "broker", said.split("allow DIR ")[1][:64])
        assert "not signed with the keys in" in laptop.rejection(other.seal("true"))


def test_a_bundle_of_version_1_opens_and_no_byte_of_it_can_change():
    laptop = Laptop()
    with laptop.scratch:
        laptop.write(laptop.keys / "keys.json", (DATA / "keys-1.json").read_bytes()).chmod(0o644)
        bundle = shutil.copytree(DATA / "bundle-1", laptop.folder / "bundle")
        result = laptop.unseal(bundle, code=3)
        files = {
            str(p.relative_to(result)): p.read_text() for p in result.rglob("*") if p.is_file()
        }
        assert files == {"stdout": "out\n", "stderr": "err\n", "output/file": "content\n"}
        assert "protects nothing" in laptop.said
        assert "already exists" in laptop.teesched("unseal", bundle, "-o", result, code=1)
        for name in ("manifest.json", "manifest.sig", "result.json", "result.age"):
            for at in (20, (bundle / name).stat().st_size // 2, -9):
                flip(bundle / name, at)
                laptop.rejection(bundle)
                flip(bundle / name, at)
        os.truncate(bundle / "result.age", 2000)
        assert "result.age was changed" in laptop.rejection(bundle)


def test_a_link_cannot_make_one_job_s_bundle_pass_for_another_s(laptop, monkeypatch):
    one, two = laptop.new_name(), laptop.new_name()
    for folder in (one, two):
        laptop.seal("true", "-o", folder / "bundle")
    shutil.rmtree(one)
    one.symlink_to(two)
    assert "missing" in laptop.rejection(two / "bundle")
    assert "another of your jobs" in laptop.rejection(one / "bundle")
    monkeypatch.setattr(laptop, "cwd", one / "bundle")
    assert "another of your jobs" in laptop.rejection(".")


def test_a_trial_s_bundle_cannot_pass_for_a_real_one():
    other = Laptop()
    with other.scratch:
        other.teesched("broker", "init", "broker")
        (other.keys / "keys.json").write_bytes((DATA / "keys-1.json").read_bytes())
        shutil.rmtree(other.folder / "broker")
        trial = shutil.copytree(DATA / "bundle-1", other.folder / "trial")
        with other.broker() as other.url:
            real = other.seal("true", emulated=False)
        assert "add --allow-emulated" in other.rejection(trial)
        other.teesched("unseal", trial, "-o", "result", "--allow-emulated", code=3)
        shutil.rmtree(real)
        real.symlink_to(trial)
        assert "another of your jobs" in other.rejection(real)
