"""A real platform on a cluster that confines its jobs with cgroups. Run this through host.py."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import evidence
import measuring
from cluster import ENDED, USER, assert_refused, started, wait_for
from hardware import tools
from hardware.platforms import AMDSEV
from hardware.stand_in import value

SNP = ("--tee=restricted", "--tee-platform=p", "--time=60")
FILL = "dd if=/dev/zero of=/dev/shm/fill bs=1M count={} status=none"
# The driver's side of Virtio's feature bit 33.
ACCESS_PLATFORM = 33
LOOK = """
cd /sys/devices/system
echo clocks $(cat clocksource/clocksource0/available_clocksource)
echo features $(cat /sys/bus/virtio/devices/*/features)
echo type $(awk -F: '/^(cpu family|model|stepping)\t/ { print $2 }' /proc/cpuinfo | head -n 3)
cd "$OLDPWD"
"""


def access_modes(process, device):
    descriptors = [fd.name for fd in (process / "fd").iterdir() if str(fd.readlink()) == device]
    texts = ((process / "fdinfo" / name).read_text() for name in descriptors)
    return [int(re.search(r"flags:\s+(\d+)", text)[1], 8) & os.O_ACCMODE for text in texts]


@pytest.fixture(scope="module")
def module_cluster(platforms):
    image = platforms.folder / "image"
    subprocess.run(["cp", "-a", tools.IMAGE, image], check=True)
    site = platforms.write("sev-snp", platforms.stand_in(), image=image)
    with started(site.read_text() + '[level.attested]\nneeds = ["attestation"]\n') as cluster:
        yield cluster


def paused_after(cluster, script, *options):
    """The id of a job that has run `script`, and that exits with 7 once there is a file `go`."""
    pause = "touch paused; until [ -e go ]; do sleep 1; done; exit 7"
    job_id = cluster.submit(*SNP, *options, "--wrap", f"{script}\n{pause}")
    paused = cluster.work / "paused"
    wait_for(lambda: paused.exists() or cluster.show(job_id)["JobState"] in ENDED)
    assert paused.exists(), cluster.wait(job_id).output
    return job_id


@pytest.fixture(scope="module")
def snp(module_cluster, platforms):
    """What is seen of one SEV-SNP job, which an ordinary user submits."""
    cluster = module_cluster
    job_id = paused_after(cluster, LOOK, "-c2", "--mem=300")
    process, words = platforms.running_qemu()
    seen = SimpleNamespace(words=words, uid=process.stat().st_uid)
    seen.modes = {device: access_modes(process, device) for device in ("/dev/kvm", "/dev/sev")}
    cluster.write("go", "")
    seen.job = cluster.wait(job_id)
    (receipt,) = cluster.home.glob(f".local/share/teesched/receipts/*{job_id}.json")
    seen.receipt = json.loads(receipt.read_text())
    seen.inside = {key: rest for key, *rest in map(str.split, seen.job.output.splitlines()) if rest}
    return seen


def test_a_job_runs_under_kvm_and_its_devices_see_only_shared_memory(snp):
    assert snp.job.exit_code == 7
    assert (value(snp.words, "-accel"), value(snp.words, "-cpu")) == ("kvm", "host")
    assert "kvm-clock" in snp.inside["clocks"]
    assert [bits[ACCESS_PLATFORM] for bits in snp.inside["features"]] == ["1", "1"]


def test_the_user_is_lent_both_devices_and_sev_only_to_read(snp):
    assert snp.uid == USER.pw_uid
    assert all(Path(device).stat().st_mode & 0o77 == 0 for device in snp.modes)
    # Each is open as it was lent, and as QEMU has opened it by name.
    assert all(len(modes) > 1 for modes in snp.modes.values())
    assert set(snp.modes["/dev/kvm"]) == {os.O_RDWR}
    assert set(snp.modes["/dev/sev"]) == {os.O_RDONLY}


def test_the_report_is_bound_and_the_receipt_is_enough_to_measure_the_guest(snp, chip, platforms):
    """The tool is told what QEMU was given and what the guest saw, and nothing from the receipt."""
    names = {"ovmf": "-bios", "kernel": "-kernel", "initrd": "-initrd", "append": "-append"}
    tool = [Path(sys.executable).with_name("sev-snp-measure"), "--mode=snp", "--vcpus=2"]
    tool += [f"--{name}={value(snp.words, option)}" for name, option in names.items()]
    parts = zip(("family", "model", "stepping"), snp.inside["type"], strict=True)
    tool += [f"--vcpu-{part}={number}" for part, number in parts]
    measurement = bytes.fromhex(subprocess.check_output(tool, text=True))
    data = bytes.fromhex(snp.receipt["evidence"]["report"])[0x50:0x90]
    report = evidence.snp_report(chip, data, measurement=measurement)
    signed = snp.receipt | {"evidence": {"report": report.hex()}}
    boot = [f"--image={tools.IMAGE}", f"--firmware={platforms.firmware(AMDSEV)}"]
    (result,) = json.loads(measuring.verify(chip, [signed], *boot).stdout)["results"]
    statuses = {check["name"]: check["status"] for check in result["checks"]}
    assert statuses["binding"] == statuses["measurement"] == "passed"
    assert [name for name, status in statuses.items() if status == "failed"] == ["chain"]


def test_a_job_whose_level_needs_a_report_does_not_start_without_one(cluster, platforms):
    platforms.stand_in(more=["-smbios", "type=1,product=no-quotes"])
    job = cluster.batch("--tee=attested", *SNP[1:], "--mem=200", "--wrap=echo ran here")
    platforms.stand_in()
    assert_refused(job, "level needs attestation, but the hardware gave an empty report")


def test_the_cluster_confines_an_untagged_job(cluster):
    job = cluster.batch("-c2", "--mem=50", "--wrap", f"nproc; ls /tmp; {FILL.format(100)}")
    assert (job.state, job.output.split()[0]) == ("OUT_OF_MEMORY", "2")


def test_a_guest_that_fills_its_memory_is_not_killed_from_outside(cluster):
    hog = "(echo 1000 > /proc/self/oom_score_adj; exec tail /dev/zero); echo hog $?"
    script = f"nproc; srun echo step; {FILL.format(200)}; {hog}"
    job_id = paused_after(cluster, script, "--mem=200")
    (group,) = Path("/sys/fs/cgroup/system.slice").glob(f"*/job_{job_id}")
    peak, limit, events = ((group / f"memory.{n}").read_text() for n in ("peak", "max", "events"))
    print(f"peak {int(peak) >> 20} MiB of {int(limit) >> 20}")
    cluster.write("go", "")
    job = cluster.wait(job_id)
    assert job.exit_code == 7
    assert job.output.split()[:2] == ["1", "step"]
    assert "hog 137" in job.output
    assert "oom_kill 0" in events
    assert int(peak) > 0.6 * int(limit)
