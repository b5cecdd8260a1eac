"""The sandbox's teesched.toml, slurm.conf and their companions."""

import os
import pwd
import shlex
import shutil
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import tomli_w

from teesched import slurm
from teesched._core import TeeschedError
from teesched.sandbox.layout import Layout
from teesched.site import Platform, Site
from teesched.userfiles import read_toml

KEY_SLOTS = 2
KILL_WAIT_S = 10
# On paper: the nodes share this machine, and Slurm is told to believe these figures.
NODE_CPUS = 8
NODE_MIB = 256 * 1024
CPU_MIB = 100
# All but sdiag, by which `slurm.plugin_dir` finds the real ones.
COMMANDS = (
    "sacct", "sacctmgr", "salloc", "sattach", "sbatch", "sbcast", "scancel", "scontrol",
    "scrontab", "sinfo", "sprio", "squeue", "sreport", "srun", "sshare", "sstat", "strigger",
)  # fmt: skip
PLAIN = "normal"
# Each is a slurmd on this machine.
MAX_NODES = 16
GUEST_TEES = ("sev", "sev-es", "sev-snp", "tdx")


def _default_platforms(layout: Layout, *, vm: bool) -> dict[str, dict[str, Any]]:
    pass_through = {"launcher": "command", "command": ["env"]}
    qemu = {"image": str(layout.lib / "guest"), "ports": {"first": 1024, "last": 65535}}
    guest = {"launcher": "qemu", "qemu": qemu}
    enclave: Mapping[str, Any] = pass_through
    if vm and (gramine := shutil.which("gramine-direct")):
        enclave = {"launcher": "gramine", "gramine": {"bin_dir": str(Path(gramine).parent)}}
    machine: Mapping[str, Any] = guest if vm else pass_through
    platforms = {
        "sev": {"tee": "sev", "key_slot_gres": "sev", **machine},
        "snp": {"tee": "sev-snp", "key_slot_gres": "sev_es", **machine},
        "sgx1": {"tee": "sgx1", "epc_gres": "epc", **enclave},
        "sgx2": {"tee": "sgx2", "epc_gres": "epc", "edmm": True, **enclave},
    }
    common = {"emulated": True, "default_mem_mib": 512, "default_mem_per_cpu_mib": CPU_MIB}
    common |= {"max_cpus": NODE_CPUS}
    return {
        name: {**keys, **common, "partition": name, "constraint": name}
        for name, keys in platforms.items()
    }


def _read_additions(path: Path) -> dict[str, Any]:
    additions = read_toml(path)
    platforms = additions.get("platform", {})
    if not isinstance(platforms, dict) or not all(isinstance(p, dict) for p in platforms.values()):
        raise TeeschedError(f"{path}: write each platform as a [platform.NAME] table")
    return additions


def write_site(layout: Layout, *, vm: bool, additions: Path | None) -> None:
    """Write teesched.toml: the four emulated platforms, and what `additions` adds or changes."""
    site = _read_additions(additions) if additions else {}
    platforms = _default_platforms(layout, vm=vm)
    for name, keys in site.get("platform", {}).items():
        base = platforms.get(name, {})
        if "launcher" in keys:
            base.pop("command", None)
        platforms[name] = base | keys
        if "qemu" in base and isinstance(keys.get("qemu"), dict):
            platforms[name]["qemu"] = base["qemu"] | keys["qemu"]
    # A production site file must not make the sandbox use production's model, log or munged.
    site.pop("munge_socket", None)
    usual = {"default_partitions": [PLAIN]}
    own = {"state_dir": "state", "audit_log": "log/audit.jsonl"}
    layout.site_file.write_text(tomli_w.dumps(usual | site | own | {"platform": platforms}))


def _numbered(first: str, count: int) -> list[str]:
    return [first, *(f"{first}{number}" for number in range(2, count + 1))]


def _platform_nodes(site: Site, count: int) -> dict[str, list[str]]:
    return {
        name: _numbered(f"{name}-node", count if platform["tee"] in GUEST_TEES else 1)
        for name, platform in site.platforms.items()
    }


def node_names(site: Site, count: int = 1) -> list[str]:
    """Return the plain nodes, then each platform's. An enclave's platform has one, not `count`."""
    return [*_numbered("plain", count), *chain(*_platform_nodes(site, count).values())]


def _gres(platform: Platform) -> dict[str, int]:
    counts = {platform["key_slot_gres"]: KEY_SLOTS, platform["epc_gres"]: platform["epc_mib"]}
    return {name: count for name, count in counts.items() if name and count}


def _nodes_and_partitions(site: Site, count: int, ports: Iterator[int]) -> Iterator[str]:
    address = "NodeHostname=localhost NodeAddr=127.0.0.1"
    partitions = {PLAIN: _numbered("plain", count)}
    limits: dict[str, list[int | None]] = {PLAIN: [None]}
    yield f"NodeName=DEFAULT CPUs={NODE_CPUS} RealMemory={NODE_MIB}"
    for node in partitions[PLAIN]:
        yield f"NodeName={node} {address} Port={next(ports)} Features=plain"
    for name, nodes in _platform_nodes(site, count).items():
        platform = site.platforms[name]
        gres = ",".join(f"{kind}:{amount}" for kind, amount in _gres(platform).items())
        has = f"Features={platform['constraint'] or name}" + (f" Gres={gres}" if gres else "")
        for node in nodes:
            yield f"NodeName={node} {address} Port={next(ports)} {has}"
        partitions.setdefault(platform["partition"], []).extend(nodes)
        limits.setdefault(platform["partition"], []).append(platform["max_time_min"])
    for name, nodes in partitions.items():
        longest = max(filter(None, limits[name])) if all(limits[name]) else "INFINITE"
        default = "YES" if name == PLAIN else "NO"
        yield f"PartitionName={name} Nodes={','.join(nodes)} MaxTime={longest} Default={default}"


def write_slurm(layout: Layout, site: Site, count: int, ports: Iterator[int]) -> None:
    """Write slurm.conf, gres.conf and plugstack.conf."""
    user = pwd.getpwuid(os.geteuid()).pw_name
    by_node = {
        node: _gres(site.platforms[name])
        for name, nodes in _platform_nodes(site, count).items()
        for node in nodes
    }
    kinds = sorted({kind for gres in by_node.values() for kind in gres})
    settings = {
        "ClusterName": "sandbox",
        "SlurmctldHost": "localhost(127.0.0.1)",
        "SlurmctldPort": next(ports),
        "SlurmUser": user,
        "SlurmdUser": user,
        "AuthType": "auth/munge",
        "AuthInfo": f"socket={layout.munge_socket}",
        "CommunicationParameters": "NoInAddrAny,NoCtldInAddrAny",
        "StateSaveLocation": layout.run / "controller",
        "SlurmdSpoolDir": layout.munge.resolve() / "spool" / "%n",
        # PMIx fails on nodes that share this directory.
        "TmpFS": layout.munge.resolve() / "tmp" / "%n",
        "SlurmctldPidFile": layout.run / "slurmctld.pid",
        "SlurmdPidFile": layout.run / "%n.pid",
        "SlurmctldLogFile": layout.log / "slurmctld.log",
        "SlurmdLogFile": layout.log / "%n.log",
        "PlugStackConfig": layout.root / "plugstack.conf",
        "PluginDir": f"{layout.lib}:{slurm.plugin_dir()}",
        "JobSubmitPlugins": "tee",
        "PrologFlags": "Alloc",
        "EnforcePartLimits": "ANY",
        "GresTypes": ",".join(kinds),
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "MpiDefault": "none",
        "MailProg": "/bin/true",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_Core_Memory",
        "DefMemPerCPU": CPU_MIB,
        "SlurmdParameters": "config_overrides",
        "SchedulerParameters": "batch_sched_delay=0,sched_interval=1,bf_interval=1",
        "MaxJobCount": 100_000,
        "ReturnToService": 2,
        "KillWait": KILL_WAIT_S,
        # A job that waits for one that failed would stay in the queue for ever.
        "DependencyParameters": "kill_invalid_depend",
    }
    lines = [f"{key}={value}" for key, value in settings.items()]
    lines += _nodes_and_partitions(site, count, ports)
    layout.slurm_conf.write_text("\n".join([*lines, ""]))
    (layout.root / "gres.conf").write_text(
        "".join(
            f"NodeName={node} Name={kind} Count={amount} Flags=CountOnly\n"
            for node, gres in by_node.items()
            for kind, amount in gres.items()
        )
    )
    (layout.root / "plugstack.conf").write_text(
        f"required {layout.lib / 'spank_tee.so'} state={layout.run / 'node'}\n"
    )
    # Newer slurmds load a cgroup plugin whatever else is set, and would touch the system's tree.
    if slurm.release() >= (24, 5):
        (layout.root / "cgroup.conf").write_text("CgroupPlugin=disabled\n")


def write_commands(layout: Layout) -> None:
    """Write scripts that run Slurm's commands against the sandbox, whatever their environment."""
    layout.bin.mkdir()
    for name in filter(slurm.is_installed, COMMANDS):
        conf, real = shlex.quote(str(layout.slurm_conf)), shlex.quote(slurm.program(name))
        script = f'#!/bin/sh\n[ -n "$SLURM_CONF" ] || export SLURM_CONF={conf}\nexec {real} "$@"\n'
        (layout.bin / name).write_text(script)
        (layout.bin / name).chmod(0o755)
