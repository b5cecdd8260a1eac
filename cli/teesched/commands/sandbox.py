"""Run a private munged, slurmctld and slurmds on loopback, with the plugins loaded.

It touches no system Slurm and needs no root. Its platforms are emulated: they protect nothing.
"""

import argparse
import os
import sys
from pathlib import Path

from teesched._core import TeeschedError
from teesched.sandbox.cluster import Sandbox
from teesched.system import native

EXAMPLES = """\
  teesched sandbox up /tmp/tee
  teesched sandbox run /tmp/tee -- sbatch --tee=confidential --wrap 'uname -r'
  teesched sandbox down /tmp/tee
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    up = actions.add_parser("up", help="start the cluster")
    run = actions.add_parser("run", help="run a command, after --, against the cluster")
    down = actions.add_parser("down", help="cancel its jobs and stop it")
    for action in (up, run, down):
        action.add_argument("directory", type=Path, metavar="DIR", help="where it keeps its files")
    up.add_argument(
        "--no-vm", action="store_true", help="give every platform the pass-through command"
    )
    up.add_argument(
        "--accounting", action="store_true", help="also run slurmdbd, on a MariaDB of its own"
    )
    up.add_argument(
        "--config",
        type=Path,
        default=argparse.SUPPRESS,
        metavar="FILE",
        help="add this file's levels, rules and platforms, each platform with a node and partition",
    )


def run(args: argparse.Namespace) -> int:
    sandbox = Sandbox(args.directory)
    if args.action == "up":
        site = sandbox.up(vm=not args.no_vm, additions=args.config, accounts=args.accounting)
        emulated = ", ".join(name for name, keys in site.platforms.items() if keys["emulated"])
        print(f"sandbox up in {sandbox.layout.root}; emulated (no protection): {emulated}")
    elif args.action == "down":
        sandbox.down()
    elif args.command:
        own = Path(sys.argv[0]).absolute().parent
        path = f"{sandbox.layout.bin}:{os.environ.get('PATH', os.defpath)}:{own}"
        native.become(
            [*sandbox.entry(), *args.command], sandbox.layout.environment() | {"PATH": path}
        )
    else:
        raise TeeschedError("no command to run; put one after --, as in `run DIR -- sinfo`")
    return 0
