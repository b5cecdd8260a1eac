"""Run a command natively, on sample data, and measure what would make it slow in a TEE.

The command keeps its own streams, signals and exit code.
"""

import argparse

from teesched._core import TeeschedError
from teesched.system import native

EXAMPLES = """\
  teesched profile -o align.json -- ./align.sh sample.fq
  teesched profile -o align --probe -- ./align.sh sample.fq    # for --tee-profile=align
  teesched profile -o large --smaller align -- ./align.sh larger.fq
  teesched profile --import perf.txt time.txt -o align.json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s [-o FILE|NAME] [--probe] [--smaller FILE|NAME] -- CMD...\n"
        "       %(prog)s --import FILE... [-o FILE|NAME]"
    )
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE|NAME",
        help="a file, or a name in your data directory (default: profile.json)",
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--probe",
        action="store_true",
        help="run the command again, to see whether it works in an enclave, to count its page "
        "misses and system calls, and to time it with speculative store bypass disabled",
    )
    mode.add_argument(
        "--import",
        dest="imports",
        action="extend",
        nargs="+",
        default=[],
        metavar="FILE",
        help="merge the saved output of perf stat, GNU time, sacct and seff, and run nothing",
    )
    parser.add_argument(
        "--count-budget",
        metavar="SECONDS",
        help="with --probe: give up the counting run after this long; 0 leaves it out "
        "(default: 600)",
    )
    parser.add_argument(
        "--no-ssbd",
        action="store_true",
        help="with --probe: leave out the runs with speculative store bypass disabled",
    )
    parser.add_argument(
        "--smaller",
        metavar="FILE|NAME",
        help="a profile of the same command on a smaller sample, which shows what grows",
    )
    parser.add_argument("misplaced", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    if args.misplaced:
        raise TeeschedError(f"unexpected {args.misplaced[0]!r}; put `--` before the command")
    options = [f"--import={path}" for path in args.imports]
    for key in ("output", "count_budget", "smaller", "probe", "no_ssbd"):
        option, value = "--" + key.replace("_", "-"), getattr(args, key)
        if value not in (None, False):
            options.append(option if value is True else f"{option}={value}")
    native.become([native.find("teesched-profile"), *options, "--", *args.command])
