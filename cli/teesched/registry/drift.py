"""Noticing that a platform's CPU, kernel or runtime is no longer what was calibrated."""

import os
import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from teesched._core import TeeschedError
from teesched.registry.store import Store
from teesched.registry.versions import Registry
from teesched.site import Platform, Site
from teesched.slurm import scontrol
from teesched.system.launcher import Hardware, hardware
from teesched.table import Row

LABELS = {"cpu": "CPU", "kernel": "kernel", "runtime_version": "runtime"}
RUNTIME_PARTS = {"qemu": ("qemu", "microcode"), "gramine": ("gramine", "microcode")}

# For each platform, the values that its rows hold of `node` and of each key of LABELS.
Stamps = dict[str, dict[str, list[str]]]


def versions(platform: Platform, detected: Hardware) -> dict[str, str]:
    """Return a row's stamp, from what `teesched-launch detect` printed on its node."""
    known = detected.get("versions") or {}
    parts = RUNTIME_PARTS.get(platform["launcher"], ())
    runtime = ", ".join(f"{name} {known[name]}" for name in parts if known.get(name))
    if runtime and platform["launcher"] == "qemu" and not platform["emulated"]:
        runtime += _tuning(platform)
    found = {
        "cpu": detected.get("cpu"),
        "kernel": detected.get("kernel"),
        "runtime_version": runtime or shlex.join(platform["command"]),
    }
    return {key: value for key, value in found.items() if value}


def _tuning(platform: Platform) -> str:
    """The model has no cost for most of these, so a change calls for a new calibration."""
    qemu = platform["qemu"]
    on = {
        "idle polling": platform["idle_poll"],
        "pinned vCPUs": qemu["pin_vcpus"],
        f"{qemu['huge_pages']} huge pages": qemu["huge_pages"] != "off",
    }
    return "".join(f", {name}" for name, is_on in on.items() if is_on)


def stamps(rows: Iterable[Row]) -> Stamps:
    seen: dict[str, dict[str, set[str]]] = {}
    for row in rows:
        for key in ("node", *LABELS):
            if key in row and "platform" in row:
                seen.setdefault(row["platform"], {}).setdefault(key, set()).add(row[key])
    return {
        name: {key: sorted(values) for key, values in keys.items()} for name, keys in seen.items()
    }


def drift(site: Site, calibrated: Stamps | None = None) -> list[str]:
    """Return a sentence for each change since `calibrated`, by default the live model's rows."""
    stored = Store(site.state_dir).rows()
    if calibrated is None:
        calibrated = stamps(stored) | Registry(site).live().record.get("stamps", {})
    newest = {row.get("platform"): row for row in stored}
    changes: dict[tuple[str, str, str], str] = {}
    for name in sorted(calibrated.keys() & site.platforms.keys()):
        then, last = calibrated[name], newest.get(name, {})
        for where, now in _sightings(site.platforms[name], then.get("node", []), last):
            for key, label in LABELS.items():
                if key in now and key in then and now[key] not in then[key]:
                    measure = f"`teesched calibrate --platform {name}`, then "
                    changes.setdefault(
                        (name, key, now[key]),
                        f"{name}: the {label} is {now[key]!r} {where}, but was calibrated as "
                        f"{' or '.join(map(repr, then[key]))}; run "
                        f"{'' if last.get(key) == now[key] else measure}`teesched train --promote`",
                    )
    return list(changes.values())


def _sightings(
    platform: Platform, nodes: list[str], last: Row
) -> Iterator[tuple[str, Mapping[str, str]]]:
    """Yield what can be known without running a job. A login node's own versions say nothing."""
    try:
        kernels = scontrol.kernels(platform["partition"])
    except TeeschedError:
        kernels = {}
    here = os.uname().nodename
    if here in nodes or here.partition(".")[0] in kernels:
        with suppress(TeeschedError):
            yield "on this node", versions(platform, hardware())
    for node, kernel in kernels.items():
        yield f"on {node}", {"kernel": kernel}
    yield "in the newest measurements", last
