"""Check the installation and this node's hardware.

Run it on the controller and on one node of each kind, and before restarting Slurm after an
upgrade. It exits 1 if any check fails.
"""

import argparse
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from teesched._core import TeeschedError
from teesched.doctor import Finding
from teesched.site import Site, load_site
from teesched.slurm.conf import read_conf
from teesched.system.launcher import Hardware, hardware

EXAMPLES = """\
  teesched doctor
  teesched doctor --json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--sysfs",
        type=Path,
        metavar="DIR",
        help="read the hardware from a copy of proc, sys and dev",
    )


def run(args: argparse.Namespace) -> int:
    detected = hardware(args.sysfs)
    findings = list(_findings(args.config, detected))
    failed = any(finding.status == "fail" for finding in findings)
    if args.json:
        checks = [finding._asdict() for finding in findings]
        print(json.dumps({"ok": not failed, "checks": checks, "hardware": detected}, indent=2))
    else:
        print(*(f"{f.status:<4}  {f.check}: {f.message}" for f in findings), "", sep="\n")
        print(*_hardware_lines(detected), sep="\n")
    return int(failed)


def _attempt(name: str, check: Callable[[], Iterable[Finding]]) -> Iterator[Finding]:
    """One check that cannot finish must not hide the others."""
    try:
        yield from check()
    except (TeeschedError, OSError) as error:
        yield Finding("fail", name, str(error))


def _findings(config: Path | None, detected: Hardware) -> Iterator[Finding]:
    from teesched.doctor import cluster, host, plugins

    try:
        conf = read_conf()
    except TeeschedError as error:
        conf = {}
        yield Finding("fail", "slurm.conf", str(error))
    else:
        yield from _attempt("plugins", lambda: plugins.check(conf))
    try:
        site = load_site(config)
    except TeeschedError as error:
        yield Finding("fail", "site file", str(error))
        return
    if site.path is None:
        yield Finding("fail", "site file", "there is none; draft one with `teesched init`")
        return
    yield Finding("ok", "site file", f"{site.path} has platforms {', '.join(site.platforms)}")
    yield from _attempt("model", lambda: _model(site))
    yield from _attempt("runtimes", lambda: host.check_platforms(site, detected))
    if conf:
        yield from _attempt(
            "permissions", lambda: host.check_files(site, conf, plugins.installed(conf))
        )
        if "use_client_ids" in conf.get("authinfo", "") and any(r["groups"] for r in site.minimums):
            need = "every controller and node must be able to look users and groups up"
            yield Finding("warn", "minimum", f"with use_client_ids and a rule by group, {need}")
        yield from cluster.check_munge(site, conf)
        yield from cluster.check(site)


def _model(site: Site) -> Iterator[Finding]:
    from teesched import predict
    from teesched.registry.drift import drift

    answer = predict(config=site.path)
    yield Finding("ok", "model", f"{answer.model} is live")
    for platform in answer.platforms:
        if platform.slowdown is None:
            remedy = f"run `teesched calibrate --platform {platform.name}`, then `train --promote`"
            yield Finding(
                "warn", "model", f"{platform.name} has none, so it takes no job; {remedy}"
            )
    yield from (Finding("warn", "calibration", change) for change in drift(site))


def _hardware_lines(detected: Hardware) -> Iterator[str]:
    yield f"{detected['node']}: {detected['cpu']}, Linux {detected['kernel']}"
    yield f"  TEEs: {', '.join(detected['tees']) or 'none'}"
    yield from (f"  no {tee}: {why}" for tee, why in detected["unavailable"].items())
    yield from (f"  key slots for {kind}: {n}" for kind, n in detected["key_slots"].items())
    if detected["epc_mib"]:
        yield f"  EPC: {detected['epc_mib']} MiB"
    for node in detected["numa"]:
        yield f"  NUMA node {node['id']}: CPUs {node['cpus']}, {node['mem_mib']} MiB"
    for file, lines in (("slurm", detected["slurm_conf"]), ("gres", detected["gres_conf"])):
        if lines:
            yield from ("", f"# for {file}.conf", *lines)
