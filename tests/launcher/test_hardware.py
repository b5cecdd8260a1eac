"""Command lines for confidential guests, and detection on the file trees of AMD and Intel nodes."""

import json
import shlex
import socket
import subprocess
from contextlib import contextmanager

import pytest

import evidence
from cluster import ROOT, TEESCHED
from teesched import TeeschedError, predict
from teesched.site import load_site

LAUNCH = ROOT / "build/teesched-launch"
QEMU = "qemu-system-x86_64"


def site_file(tmp_path, tee, settings):
    (tmp_path / "site.toml").write_text(f'[platform.p]\ntee = "{tee}"\n{settings}')
    return tmp_path / "site.toml"


def dry_run(tmp_path, tee, settings="", cpus=3):
    site_file(tmp_path, tee, settings)
    options = ["--config=site.toml", "--platform=p", f"--cpus={cpus}", "--mem=2G", "--dry-run"]
    shown = subprocess.check_output([TEESCHED, "launch", *options, "--", "true"], cwd=tmp_path)
    return shlex.split(shown.decode())


@contextmanager
def file_server(path):
    with socket.create_server(str(path), family=socket.AF_UNIX) as listener:
        server = subprocess.Popen([LAUNCH, "serve-files", "--queue-size=64"], stdin=listener)
    yield path
    server.kill()
    server.wait()


def values(words, option):
    return [words[i + 1] for i, word in enumerate(words) if word == option]


@pytest.mark.parametrize(
    ("tee", "kind", "policy"),
    [
        ("sev", "sev-guest", "policy=0x1"),
        ("sev-es", "sev-guest", "policy=0x5"),
        ("sev-snp", "sev-snp-guest", "policy=0x30000"),
        ("tdx", "tdx-guest", "id=cg"),
    ],
)
def test_the_object_is_attached_and_qemu_takes_the_rest(tmp_path, tee, kind, policy):
    words = dry_run(tmp_path, tee)
    memory, protection = values(words, "-object")
    (board,) = values(words, "-machine")
    assert protection.split(",")[0] == kind
    assert {"id=cg", policy} <= set(protection.split(","))
    assert "confidential-guest-support=cg" in board
    assert "policy=interleave,host-nodes=" in memory
    assert (values(words, "-accel"), values(words, "-smp")[0][0]) == (["kvm"], "3")
    assert 2048 < int(values(words, "-m")[0].rstrip("M")) < 2600
    assert not values(words, "-netdev")

    # Without the hardware, QEMU can check an object only unattached, and only of a kind it knows.
    known = kind != "tdx-guest" and kind in subprocess.getoutput(f"{QEMU} -object help")
    swaps = {
        "kvm": "tcg",
        "host": "max",
        board: board.replace(",confidential-guest-support=cg", "").replace("=split", "=off"),
        protection: protection if known else "secret,id=cg,data=",
        memory: memory.replace("/proc/self/fd/6", str(tmp_path / "memory")),
        values(words, "-bios")[0]: "bios-256k.bin",
        "socket,id=monitor,fd=4": "stdio,id=monitor",
        "socket,id=job,fd=3": "null,id=job",
        "stdio": "none",
    }
    with file_server(tmp_path / "files") as server:
        swaps["socket,id=files,fd=5"] = f"socket,id=files,path={server}"
        paused = subprocess.run(
            [*(swaps.get(word, word) for word in words), "-S"],
            input='{"execute": "qmp_capabilities"}\n{"execute": "quit"}\n',
            capture_output=True,
            text=True,
        )
    assert paused.returncode == 0, paused.stderr
    assert '"return"' in paused.stdout


def test_site_settings_reach_the_command_line(tmp_path):
    settings = 'numa_policy = "default"\nqemu = {quote_socket = "/run/q,gs", firmware = "/o.fd"}'
    words = dry_run(tmp_path, "tdx", settings)
    memory, protection = values(words, "-object")
    assert "policy" not in memory
    assert json.loads(protection)["quote-generation-socket"] == {
        "type": "unix",
        "path": "/run/q,gs",
    }
    assert values(words, "-bios") == ["/o.fd"]


def test_quotes_can_go_over_vsock(tmp_path):
    protection = values(dry_run(tmp_path, "tdx", 'qemu.quote_socket = "vsock:1:4050"'), "-object")[
        1
    ]
    address = {"type": "vsock", "cid": "1", "port": "4050"}
    assert json.loads(protection)["quote-generation-socket"] == address


@pytest.mark.parametrize(
    ("tee", "setting", "message"),
    [
        ("tdx", 'quote_socket = "vsock:4050"', "write vsock:CID:PORT"),
        ("sev-snp", 'huge_pages = "pool"', "gives a sev-snp guest no huge pages"),
        ("tdx", "teardown_s_per_gib = -1", "qemu.teardown_s_per_gib = -1 is out of range"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(tmp_path, tee, setting, message):
    with pytest.raises(TeeschedError, match=message):
        load_site(site_file(tmp_path, tee, f"qemu.{setting}"))


@pytest.mark.parametrize(
    ("setting", "start", "end"),
    [
        ("", "memory-backend-file", "share=on"),
        (
            'qemu.huge_pages = "pool"',
            "memory-backend-memfd",
            "hugetlb=on,hugetlbsize=2M,prealloc=on",
        ),
    ],
)
def test_sev_gets_memory_that_can_have_huge_pages(tmp_path, setting, start, end):
    memory = values(dry_run(tmp_path, "sev", f'numa_policy = "default"\n{setting}'), "-object")[0]
    assert memory.startswith(start) and memory.endswith(end)


@pytest.mark.parametrize(
    ("setting", "cpus", "polls"),
    [
        ("", 1, True),
        ("", 4096, False),
        ("idle_poll = false", 1, False),
        ("emulated = true", 1, False),
    ],
)
def test_a_real_guest_polls_if_each_vcpu_has_a_cpu(tmp_path, setting, cpus, polls):
    (options,) = values(dry_run(tmp_path, "sev-snp", setting, cpus), "-append")
    assert ("cpuidle_haltpoll.force=1" in options) == polls


@pytest.mark.parametrize(("cpus", "split"), [(255, False), (256, True)])
def test_a_large_amd_guest_gets_interrupts_that_reach_every_vcpu(tmp_path, cpus, split):
    (board,) = values(dry_run(tmp_path, "sev-snp", cpus=cpus), "-machine")
    assert ("kernel-irqchip=split" in board) == split


def test_the_predictor_knows_that_guests_poll_and_that_tdx_is_slow_to_end(tmp_path):
    profile = {"format": 1, "elapsed_s": 10, "cpu_s": 40, "peak_threads": 8}
    (tmp_path / "p.json").write_text(json.dumps(profile | {"voluntary_switches": 900_000}))

    def forecast(setting):
        config = site_file(tmp_path, "tdx", setting)
        return predict(tmp_path / "p.json", mem="100G", time="10", config=config)

    usual = forecast("")
    assert usual.platforms[0].slowdown < forecast("idle_poll = false").platforms[0].slowdown
    assert usual.decision.time_min - forecast("qemu.teardown_s_per_gib = 0").decision.time_min > 8


def test_check_finds_what_would_spoil_the_first_job(tmp_path):
    image = json.loads((ROOT / "build/guest/image.json").read_text())
    (tmp_path / "image.json").write_text(json.dumps(image | {"drivers": ["base"]}))
    (tmp_path / "ordinary.fd").write_bytes(evidence.firmware(checks_kernel=False))
    (tmp_path / "qemu").write_text("#!/bin/sh\necho QEMU emulator version 10.1.0\n")
    (tmp_path / "qemu").chmod(0o755)
    names = {"image": ".", "binary": "qemu", "firmware": "ordinary.fd", "quote_socket": "quotes"}
    settings = "".join(f'qemu.{key} = "{tmp_path / name}"\n' for key, name in names.items())

    def said(command, tee):
        argv = [LAUNCH, command, "--config", site_file(tmp_path, tee, settings)]
        return subprocess.check_output(argv, text=True)

    for fault in ("no vhost-user-fs-pci device", "not check the kernel", "no sev-snp driver"):
        assert fault in said("check", "sev-snp")
    for fault in ("cannot run TDX", "no tdx driver", "cannot reach the quote generation service"):
        assert fault in said("check", "tdx")
    with socket.create_server(str(tmp_path / "quotes"), family=socket.AF_UNIX):
        assert "quote" not in said("check", "tdx").replace(str(tmp_path), "")
        assert "is closed to other users" in said("advise", "tdx")
    assert "its guests cannot poll" in said("advise", "sev-snp")


def node(flags, files):
    cpu = "processor\t: {0}\nmodel name\t: Test CPU\nphysical id\t: {0}\nflags\t\t: fpu {1}\n\n"
    tree = {
        "proc/cpuinfo": cpu.format(0, flags) + cpu.format(1, flags),
        "proc/sys/kernel/hostname": "n1.example.org\n",
        "proc/sys/kernel/osrelease": "6.16.1\n",
        "dev/kvm": "",
    }
    for n in (0, 1):
        tree[f"sys/devices/system/node/node{n}/cpulist"] = f"{n}\n"
        tree[f"sys/devices/system/node/node{n}/meminfo"] = f"Node {n} MemTotal:  8388608 kB\n"
    return tree | files


AMD = node(
    "sev sev_es sev_snp",
    {f"sys/module/kvm_amd/parameters/{mode}": "Y\n" for mode in ("sev", "sev_es", "sev_snp")}
    | {"dev/sev": "", "sys/fs/cgroup/misc.capacity": "sev 410\nsev_es 99\n"},
)
INTEL = node(
    "sgx sgx_lc tdx_host_platform",
    {f"sys/devices/system/node/node{n}/x86/sgx_total_bytes": f"{32 << 30}\n" for n in (0, 1)}
    | {"sys/module/kvm_intel/parameters/tdx": "Y\n", "sys/fs/cgroup/misc.capacity": "tdx 63\n"}
    | {"dev/sgx_enclave": ""},
)


def detect(root, tree):
    for name, text in tree.items():
        if text is not None:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
    return json.loads(subprocess.check_output([LAUNCH, "detect", "--sysfs", root]))


def test_an_amd_node(tmp_path):
    found = detect(tmp_path, AMD)
    assert (found["cpu"], found["kernel"], found["sockets"]) == ("Test CPU", "6.16.1", 2)
    assert found["numa"][1] == {"id": 1, "cpus": "1", "mem_mib": 8192, "epc_mib": 0}
    assert found["slurm_conf"] == [
        "GresTypes=sev,sev_es",
        "NodeName=n1 Features=sev,sev-es,sev-snp Gres=sev:410,sev_es:99",
    ]
    assert found["gres_conf"][1] == "NodeName=n1 Name=sev_es Count=99 Flags=CountOnly"


def test_an_intel_node(tmp_path):
    found = detect(tmp_path, INTEL)
    assert found["slurm_conf"][1] == "NodeName=n1 Features=tdx,sgx1,sgx2 Gres=epc:65536,tdx:63"


@pytest.mark.parametrize(
    ("tree", "tee", "reason"),
    [
        (AMD | {"sys/fs/cgroup/misc.capacity": "sev 509\n"}, "sev-es", "no key slots"),
        (AMD | {"sys/module/kvm_amd/parameters/sev_snp": "N\n"}, "sev-snp", "Linux 6.11"),
        (AMD | {"dev/sev": None}, "sev", "/dev/sev is missing"),
        (AMD, "tdx", "lacks the tdx_host_platform flag"),
        (INTEL | {"dev/sgx_enclave": None}, "sgx1", "/dev/sgx_enclave is missing"),
        (node("sgx", {"dev/sgx_enclave": ""}), "sgx2", "SGX1 only"),
    ],
)
def test_a_cpu_flag_is_not_enough(tmp_path, tree, tee, reason):
    found = detect(tmp_path, tree)
    assert tee not in found["tees"]
    assert reason in found["unavailable"][tee]
