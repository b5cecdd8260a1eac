"""What guests need of Slurm and of this node, beyond being able to start."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from teesched._core import TeeschedError
from teesched.doctor import Finding
from teesched.site import Site
from teesched.slurm import scontrol
from teesched.system import launcher
from teesched.system.launcher import Hardware

USUAL_UNKILLABLE_S = 60


def check(site: Site, conf: Mapping[str, str], detected: Hardware) -> Iterator[Finding]:
    """Check the time that Slurm gives a guest to end, locked memory, and the tuning."""
    try:
        partitions = scontrol.show("partition")
    except TeeschedError:
        partitions = {}
    given = conf.get("unkillablesteptimeout", "")
    patience_s = int(given) if given.isdigit() else USUAL_UNKILLABLE_S
    for name, found in launcher.advice(site.path).items():
        platform, subject = site.platforms[name], f"platform {name}"
        if platform["launcher"] != "qemu":
            continue
        if (needed_s := math.ceil(found["teardown_s"])) > patience_s:
            harm = f"its largest guest may take {needed_s} s to end, and Slurm would drain the node"
            # Slurm keeps the setting in 16 bits, and the largest two values are flags.
            remedy = f"set UnkillableStepTimeout={min(needed_s, 65533)}, or lower max_mem_mib"
            yield Finding("warn", subject, f"{harm}; {remedy}")
        sharing = partitions.get(platform["partition"], {}).get("OverSubscribe", "")
        is_tuned = platform["idle_poll"] or platform["qemu"]["pin_vcpus"]
        if is_tuned and sharing.startswith(("FORCE", "YES")) and not sharing.endswith(":1"):
            remedy = "set idle_poll = false and qemu.pin_vcpus = false"
            yield Finding("warn", subject, f"its partition lets jobs share CPUs; {remedy}")
        if platform["emulated"] or platform["tee"] in detected["tees"]:
            yield from (Finding("warn", subject, advice) for advice in found["advice"])
        pins_memory = platform["tee"] in ("sev", "sev-es") and not platform["emulated"]
        if pins_memory and platform["tee"] in detected["tees"] and (mib := lockable_mib()):
            harm = f"SEV locks all of a guest's memory, and slurmd may lock only {mib} MiB"
            yield Finding("fail", subject, f"{harm}; set LimitMEMLOCK=infinity for it")


def lockable_mib(proc: Path = Path("/proc")) -> int | None:
    """Return the hard limit that jobs inherit from a running slurmd, if it has one."""
    for name in proc.glob("[0-9]*/comm"):
        with suppress(OSError):
            if name.read_bytes() == b"slurmd\n":
                limits = name.with_name("limits").read_text()
                if hard := re.search(r"Max locked memory +\S+ +(\d+)", limits):
                    return max(int(hard[1]) >> 20, 1)
    return None
