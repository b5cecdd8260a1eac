"""Run a command natively, on sample data, and measure what would make it slow in a TEE.

The command keeps its own streams, signals and exit code.
"""

import argparse

from teesched._core import TeeschedError
from teesched.system import native

EXAMPLES = """\
  teesched profile -o align.json -- ./align.sh sample.fq
  teesched profile -o align --probe -- ./align.sh sample.fq    # for --tee-profile=align
  teesched profile --import perf.txt time.txt -o align.json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s [-o FILE|NAME] [--probe] -- CMD...\n"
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
        help="run the command again, to time it with speculative store bypass disabled "
        "and to count its system calls exactly",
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
    parser.add_argument("misplaced", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    if args.misplaced:
        raise TeeschedError(f"unexpected {args.misplaced[0]!r}; put `--` before the command")
    options = [f"--import={path}" for path in args.imports]
    if args.output is not None:
        options.append(f"--output={args.output}")
    if args.probe:
        options.append("--probe")
    native.become([native.find("teesched-profile"), *options, "--", *args.command])
