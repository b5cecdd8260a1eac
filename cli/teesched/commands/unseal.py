"""Check a sealed job's result, and decrypt it into stdout, stderr and output/.

Run it where the job was sealed. It exits with the job's exit code, or with 78 if the result is
missing, altered or another job's. It then writes nothing.
"""

import argparse
from typing import NoReturn

from teesched.system import native

EXAMPLES = """\
  teesched unseal bundle -o result
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help="with the result that the job wrote there")
    parser.add_argument("-o", "--output", required=True, metavar="RESULT", help="a new directory")
    parser.add_argument(
        "--allow-emulated",
        action="store_true",
        help="take a trial job's result, even at another path than it was sealed into",
    )


def run(args: argparse.Namespace) -> NoReturn:
    program = native.find("teesched-seal")
    options = [f"--output={args.output}", *["--allow-emulated"] * args.allow_emulated]
    native.become([program, "unseal", *options, "--", args.bundle])
