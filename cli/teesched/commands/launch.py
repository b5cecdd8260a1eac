"""Run a command in a platform outside Slurm, or show how it would be started.

The command keeps its own streams and exit code. A launch that is refused or fails exits 78.
"""

import argparse

from teesched import units
from teesched._core import TeeschedError
from teesched.system import native

EXAMPLES = """\
  teesched launch --platform sev --mem 2G -- ./align.sh sample.fq
  teesched launch --platform sgx2 --profile align.json --dry-run -- ./align.sh sample.fq
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --platform NAME [options] -- CMD..."
    parser.add_argument("--platform", required=True, metavar="NAME", help="the platform to use")
    parser.add_argument(
        "--profile", metavar="FILE|NAME", help="size the guest or the enclave from this profile"
    )
    parser.add_argument("--cpus", metavar="N", help="CPUs (default: from the profile, else 1)")
    parser.add_argument(
        "--mem",
        metavar="SIZE",
        help="the command's own memory, as for sbatch (default: from the profile, else 1G)",
    )
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="print the QEMU command line or the Gramine manifest, and run nothing",
    )
    parser.add_argument("--receipt", action="store_true", help="leave a receipt, trial-0.json")


def run(args: argparse.Namespace) -> int:
    if not args.command:
        raise TeeschedError("no command to launch; put it after --, as in `-- ./align.sh`")
    names = ("config", "platform", "profile", "cpus")
    options = [f"--{name}={value}" for name in names if (value := getattr(args, name)) is not None]
    if args.mem is not None:
        options.append(f"--mem={units.parse_memory(args.mem)}")
    if args.dry_run:
        options.append("--dry-run")
    if args.receipt:
        options.append("--receipt")
    native.become([native.find("teesched-launch"), "run", *options, "--", *args.command])
