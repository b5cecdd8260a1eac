"""Check the installation and this node's hardware.

Run it on the controller and on one node of each kind, and before restarting Slurm after an
upgrade. With --try it launches one platform on this node instead, and checks its protection, files,
speed and attestation, and runs a sealed job. It exits 1 if any check fails.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

from teesched._core import TeeschedError
from teesched.doctor import Finding
from teesched.site import Site, load_site
from teesched.slurm.conf import read_conf
from teesched.system.launcher import Hardware, hardware

EXAMPLES = """\
  teesched doctor
  teesched doctor --json
  sudo teesched doctor --try snp --certs vcek.der
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--try",
        dest="platform",
        metavar="PLATFORM",
        help="launch this platform here, and check it; its JSON names no user, host or path",
    )
    mode.add_argument(
        "--sysfs",
        type=Path,
        metavar="DIR",
        help="read the hardware from a copy of proc, sys and dev",
    )
    parser.add_argument("--certs", metavar="PATH", help="with --try: the chip's VCEK, for SEV-SNP")
    parser.add_argument("--collateral", metavar="FILE", help="with --try: Intel's collateral")


def run(args: argparse.Namespace) -> int:
    detected = hardware(args.sysfs)
    vendor = {key: path for key in ("certs", "collateral") if (path := getattr(args, key))}
    if args.platform is not None:
        return _try(args, detected, vendor)
    if vendor:
        raise TeeschedError(f"--{min(vendor)} serves only a trial; add --try PLATFORM")
    findings = list(_findings(args.config, detected))
    failed = any(finding.status == "fail" for finding in findings)
    if args.json:
        checks = [finding._asdict() for finding in findings]
        print(json.dumps({"ok": not failed, "checks": checks, "hardware": detected}, indent=2))
    else:
        print(*(f"{f.status:<4}  {f.check}: {f.message}" for f in findings), "", sep="\n")
        print(*_hardware_lines(detected), sep="\n")
    return int(failed)


def _try(args: argparse.Namespace, detected: Hardware, vendor: dict[str, str]) -> int:
    from teesched.doctor.trial.run import Trial

    trial = Trial(load_site(args.config), args.platform, detected, vendor)
    for status, check, message, remedy in trial.run():
        if not args.json:
            print(f"{status:<4}  {check}: {'; '.join(filter(None, (message, remedy)))}", flush=True)
    if args.json:
        print(json.dumps(trial.to_json(), indent=2))
    return int(not trial.passed)


def _attempt(name: str, check: Iterator[Finding]) -> Iterator[Finding]:
    """One check that cannot finish must not hide the others."""
    try:
        yield from check
    except (TeeschedError, OSError) as error:
        yield Finding("fail", name, str(error))


def _findings(config: Path | None, detected: Hardware) -> Iterator[Finding]:
    from teesched.doctor import cluster, guests, host, munge, plugins, routing

    try:
        conf = read_conf()
    except TeeschedError as error:
        conf = {}
        yield Finding("fail", "slurm.conf", str(error))
    else:
        yield from _attempt("plugins", plugins.check(conf))
    try:
        site = load_site(config)
    except TeeschedError as error:
        yield Finding("fail", "site file", str(error))
        return
    if site.path is None:
        yield Finding("fail", "site file", "there is none; draft one with `teesched init`")
        return
    yield Finding("ok", "site file", f"{site.path} has platforms {', '.join(site.platforms)}")
    yield from _attempt("model", _model(site))
    yield from _attempt("runtimes", host.check_platforms(site, detected))
    if conf:
        yield from _attempt("permissions", host.check_files(site, conf))
        yield from _attempt("guests", guests.check(site, conf, detected))
        yield from routing.check(site, conf)
        yield from munge.check(site, conf)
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
