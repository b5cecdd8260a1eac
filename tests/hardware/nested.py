"""Platforms that are not emulated, under KVM. `make test-hardware` runs this through host.py."""

import json
import os
import re
import shlex
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from cluster import TEESCHED
from hardware import tools
from hardware.stand_in import unprotected, value


def vcpu_affinities(process):
    """Of the threads that have spent time in a guest, oldest first."""
    threads = sorted((process / "task").iterdir(), key=lambda thread: int(thread.name))
    return [
        os.sched_getaffinity(int(thread.name))
        for thread in threads
        if int((thread / "stat").read_text().rpartition(")")[2].split()[40])
    ]


def figures(path):
    return {key: int(n) for key, n in re.findall(r"(\w+):? +(\d+)", Path(path).read_text())}


@contextmanager
def waiting(argv, script):
    """A job that has run `script`, and that script's last line of output."""
    command = [*argv, "sh", "-c", f'echo "$( {script} )" | tail -n 1; read -r _ || :']
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as job:
        line = job.stdout.readline()
        assert line, "the job did not run"
        yield line.strip()
    assert job.returncode == 0


def test_the_guest_polls_and_each_vcpu_has_its_own_cpu_in_the_hosts_topology(platforms):
    platforms.write("sev-snp", platforms.stand_in())
    topology = "cpu[0-9]*/topology/thread_siblings_list cpu[0-9]*/topology/physical_package_id"
    script = f"cd /sys/devices/system/cpu; echo $(cat cpuidle/current_driver {topology})"
    across_sockets = ["taskset", "-c", "2-5", *platforms.launch("--cpus=4", "--mem=100")]
    with waiting(across_sockets, script) as seen:
        affinities = vcpu_affinities(platforms.running_qemu()[0])
    print(seen, affinities)
    assert affinities == [{2}, {3}, {4}, {5}]
    assert seen == "haltpoll 0-1 0-1 2-3 2-3 0 0 1 1"


@pytest.mark.parametrize(
    ("tee", "settings", "refusal"),
    [
        ("sev", {}, "cbitpos check failed"),
        ("sev-es", {}, "cbitpos check failed"),
        ("sev-snp", {}, "SEV-SNP not supported by KVM"),
        ("tdx", {}, "TDX not supported by KVM"),
        ("tdx", {"quote_socket": "/run/quotes"}, "TDX not supported by KVM"),
        ("tdx", {"quote_socket": "vsock:1:4050"}, "TDX not supported by KVM"),
    ],
)
def test_a_newer_qemu_takes_the_attached_object_and_lacks_only_the_hardware(
    platforms, tee, settings, refusal
):
    platforms.write(tee, platforms.qemu, **settings)
    job = subprocess.run([*platforms.launch(), "echo", "ran"], capture_output=True, text=True)
    assert (job.returncode, job.stdout) == (78, "")
    assert refusal in job.stderr


def dry_run(platforms, *options):
    argv = [*platforms.launch("--dry-run", *options), "true"]
    words = shlex.split(subprocess.check_output(argv, text=True))
    # There is no file server.
    at = words.index("socket,id=files,fd=5")
    del words[at - 1 : at + 3]
    swaps = {"socket,id=monitor,fd=4": "stdio,id=monitor", "socket,id=job,fd=3": "null,id=job"}
    return [(swaps | {"stdio": "none"}).get(word, word) for word in words]


@pytest.mark.parametrize(("tee", "key"), [("sev-snp", "kernel-hashes"), ("tdx", "port")])
def test_that_qemu_would_have_refused_a_wrong_key_first(platforms, tee, key):
    platforms.write(tee, platforms.qemu, quote_socket="vsock:1:4050")
    words = [re.sub(rf"\b{key}\b", "misspelt", word) for word in dry_run(platforms)]
    said = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True).stderr
    assert re.search(f"misspelt|{key}", said) and "not supported by KVM" not in said


@pytest.mark.parametrize(("cpus", "offered"), [(2, False), (288, True)])
def test_a_large_guest_is_offered_extended_interrupts(platforms, cpus, offered):
    platforms.write("sev-snp", platforms.qemu)
    words, _ = unprotected(dry_run(platforms, f"--cpus={cpus}"))
    asked = {"path": "/machine/unattached/device[0]", "property": "kvm-msi-ext-dest-id"}
    commands = [("qmp_capabilities", {}), ("qom-get", asked), ("query-cpus-fast", {}), ("quit", {})]
    typed = "".join(f"{json.dumps({'execute': c, 'arguments': a})}\n" for c, a in commands)
    output = subprocess.check_output([*words, "-S"], input=typed, text=True)
    replies = [json.loads(line)["return"] for line in output.splitlines() if '"return"' in line]
    assert (replies[1], len(replies[2])) == (offered, cpus)


def test_a_tdx_guest_fetches_its_quote_and_bounces_its_io(platforms):
    platforms.write("tdx", platforms.stand_in(), image=tools.IMAGE, quote_socket="vsock:1:4050")
    check = [tools.BUILD / "teesched-launch", "check", f"--config={platforms.site}"]
    assert "cannot reach the quote generation service" in subprocess.check_output(check, text=True)
    script = "mount -t debugfs none /sys/kernel/debug; cat /sys/kernel/debug/swiotlb/*_hiwater"
    with socket.socket(socket.AF_VSOCK) as service:
        service.bind((1, 4050))
        service.listen()
        assert json.loads(subprocess.check_output(check)) == {"p": []}
        with waiting(platforms.launch("--receipt", "--mem=200"), script) as slabs:
            assert int(slabs) > 0
    receipt = Path(os.environ["XDG_DATA_HOME"], "teesched/receipts/trial-0.json")
    quote = bytes.fromhex(json.loads(receipt.read_text())["evidence"]["report"])
    verified = subprocess.run([TEESCHED, "verify", "--json", receipt], capture_output=True)
    checks = json.loads(verified.stdout)["results"][0]["checks"]
    assert quote[4] == 0x81
    assert [check["status"] for check in checks if check["name"] == "binding"] == ["passed"]


def test_an_empty_quote_is_explained_with_qemus_words(platforms):
    failing = {"more": ["-smbios", "type=1,product=no-quotes"], "says": "qemu: no service"}
    platforms.write("tdx", platforms.stand_in(**failing), image=tools.IMAGE)
    argv = [*platforms.launch("--receipt", "--mem=200"), "true"]
    job = subprocess.run(argv, capture_output=True, text=True)
    assert job.returncode == 0, job.stderr
    assert "this node has no quote generation service" in job.stderr
    assert re.search(r"gave an empty report \(.*qemu: no service", job.stderr)


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ({}, "ShmemPmdMapped"),
        ({"huge_pages": "pool"}, "Private_Hugetlb"),
    ],
    ids=["shared", "pool"],
)
def test_an_sev_guest_gets_huge_pages(platforms, settings, kind):
    Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled").write_text("advise")
    Path("/proc/sys/vm/nr_hugepages").write_text("300" if "huge_pages" in settings else "0")
    platforms.write("sev", platforms.stand_in(), **settings)
    try:
        with waiting(platforms.launch("--mem=200"), "true"):
            assert figures(platforms.running_qemu()[0] / "smaps_rollup")[kind] > 100 << 10
    finally:
        Path("/proc/sys/vm/nr_hugepages").write_text("0")
        Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled").write_text("never")


@pytest.mark.parametrize("total_mib", [512, 2048])
def test_the_hosts_side_of_a_full_guest_is_within_the_reserve(platforms, total_mib):
    """All that the job's cgroup is charged, with QEMU's program read afresh.

    QEMU touches the pages, since a nested guest takes far too long. KVM then has tables for few of
    them, so the two sets that it would keep under TDX are allowed for.
    """
    group = Path(tempfile.mkdtemp(dir="/sys/fs/cgroup"))
    site = platforms.write("tdx", platforms.stand_in(touch=True))
    site.write_text(site.read_text().replace("tee =", "mem_overhead_mib = 0\ntee ="))
    Path("/proc/sys/vm/drop_caches").write_text("3")
    enter = ["sh", "-c", f'echo $$ > {group}/cgroup.procs; exec "$@"', "sh"]
    with waiting([*enter, *platforms.launch(f"--mem={total_mib}")], "true"):
        guest_mib = int(value(platforms.running_qemu()[1], "-m").rstrip("M"))
        mib = {key: n / 2**20 for key, n in figures(group / "memory.stat").items()}
        beyond = int((group / "memory.peak").read_text()) / 2**20 - mib["shmem"]
    print(f"guest {guest_mib} MiB, of which {mib['shmem']:.0f} touched; beyond it {beyond:.1f} MiB")
    print(f"kernel's tables {mib['kernel']:.1f} MiB; reserve {total_mib - guest_mib} MiB")
    assert mib["shmem"] >= guest_mib
    assert beyond + 2 * guest_mib / 512 < total_mib - guest_mib


def test_a_trial_finds_everything_in_order_but_the_signature(platforms):
    site = platforms.write("sev-snp", platforms.stand_in(), image=tools.IMAGE)
    argv = [TEESCHED, "doctor", "--try=p", "--json", f"--config={site}"]
    done = subprocess.run(argv, stdout=subprocess.PIPE, text=True)
    checks = json.loads(done.stdout)["checks"]
    print(*(" ".join(filter(None, check.values())) for check in checks), sep="\n")
    passed = {check["check"] for check in checks if check["status"] == "ok"}
    assert passed >= {"hardware", "runtime", "protection", "files", "locks", "numa", "tuning"}
    assert {check["check"] for check in checks if check["status"] == "fail"} == {"attestation"}
    assert done.returncode == 1 and "--certs" in done.stdout
