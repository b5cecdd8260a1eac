"""Time the benchmark suite natively and on a platform, as low-priority Slurm jobs, and wait.

Each result is stored as it arrives. After an interrupt, or when the budget ends, the same command
goes on from where it stopped. `teesched train` then fits a model to the stored rows.
"""

import argparse
import json
import re
import signal
from dataclasses import asdict, replace
from pathlib import Path

from teesched._core import TeeschedError
from teesched.calibration import programs
from teesched.calibration.case import FULL, QUICK, Effort
from teesched.calibration.plan import BUILT_IN
from teesched.calibration.run import Request, Tally, calibrate
from teesched.site import Site, label, load_site

EXAMPLES = """\
  teesched calibrate --platform snp --quick
  teesched calibrate --platform snp --budget 4h --work-dir /scratch/teesched --sbatch=--qos=idle
  teesched calibrate --platform sgx2 --only histogram,hash-join --repeats 9
  teesched calibrate --platform snp --only link
"""

QUICK_BUDGET_S = 330
UNITS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}


def _duration(text: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(s|min|m|h|d)", text.strip().lower())
    if not match or not 1 <= float(match[1]) * UNITS[match[2]] <= 30 * UNITS["d"]:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a time from 1s to 30d, such as 20m or 4h"
        )
    return float(match[1]) * UNITS[match[2]]


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 1000:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 1000")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--platform", required=True, metavar="NAME", help="the platform to time")
    add("--quick", action="store_true", help="fewer, shorter cases: about 5 minutes")
    add(
        "--budget",
        type=_duration,
        metavar="TIME",
        help=f"stop after this long, queueing included (default: none; {QUICK_BUDGET_S}s if quick)",
    )
    add("--only", metavar="NAMES", help="these kernels and commands, separated by commas")
    add("--repeats", type=_count, metavar="N", help="pairs of runs (default: up to 5; 3 if quick)")
    add(
        "--timeout", type=_duration, metavar="TIME", help="for one case (default: 15m; 1m if quick)"
    )
    add(
        "--commands",
        type=Path,
        metavar="FILE",
        help=f"the site's own commands (default: {programs.FILE_NAME} beside the site file)",
    )
    add(
        "--work-dir",
        type=Path,
        metavar="DIR",
        help="a directory that the nodes can write to (default: under state_dir)",
    )
    add(
        "--max-nodes",
        type=_count,
        default=1,
        metavar="N",
        help="nodes at a time, beside the two that time the link (default: 1)",
    )
    add("--sbatch", action="append", default=[], metavar="OPTION", help="pass this on to sbatch")
    add("--restart", action="store_true", help="begin again; rows that are stored stay")
    add("--json", action="store_true", help="print the outcome as JSON")


def run(args: argparse.Namespace) -> int:
    site = load_site(args.config)
    effort = _effort(args)
    request = Request(
        platform=args.platform,
        effort=effort,
        programs=_programs(site, args.commands, effort),
        only=(args.only or "").replace(",", " ").split(),
        budget_s=args.budget or (QUICK_BUDGET_S if args.quick else None),
        work_dir=args.work_dir,
        max_nodes=args.max_nodes,
        sbatch=args.sbatch,
        restart=args.restart,
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    tally = calibrate(site, request)
    platform = site.platform(args.platform)
    if args.json:
        about = {"platform": args.platform, "emulated": platform["emulated"]}
        print(json.dumps(about | asdict(tally), indent=2))
    else:
        _print(label(args.platform, platform["emulated"]), tally)
    if tally.interrupted:
        return 128 + signal.SIGINT
    if not tally.stored:
        remedy = "see the logs named above" if tally.failed else "give a longer --budget"
        raise TeeschedError(f"no case of {args.platform} was measured; {remedy}")
    return 0


def _effort(args: argparse.Namespace) -> Effort:
    effort = QUICK if args.quick else FULL
    if args.timeout:
        effort = replace(effort, timeout_s=round(args.timeout))
    if args.repeats:
        effort = replace(effort, repeats=args.repeats, allowance_s=effort.timeout_s)
    return effort


def _programs(site: Site, path: Path | None, effort: Effort) -> list[programs.Program]:
    if path is None and site.path and site.path.with_name(programs.FILE_NAME).exists():
        path = site.path.with_name(programs.FILE_NAME)
    own = programs.read_programs(path) if path else []
    for program in own:
        if program.name in BUILT_IN:
            raise TeeschedError(f"{path}: {program.name!r} is a kernel of the suite; rename it")
    return list({program.name: program for program in programs.aligners(effort) + own}.values())


def _print(label: str, tally: Tally) -> None:
    print(f"{label}: {tally.stored} of {tally.planned} cases stored")
    for failure in tally.failed:
        print(f"failed: {failure['case']}: {failure['fault']}; see {failure['log']}")
    for skip in tally.skipped:
        print(f"skipped: {skip['case']}: {skip['reason']}")
    if tally.left:
        print(f"{tally.left} cases are left; run the same command to go on")
    if tally.stored:
        print("next: teesched train --promote")
