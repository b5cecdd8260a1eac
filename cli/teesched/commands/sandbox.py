"""Run a private munged, slurmctld and slurmds on loopback, with the plugins loaded.

It touches no system Slurm and needs no root. Its platforms are emulated: they protect nothing.
"""

import argparse
import os
import sys
from pathlib import Path
from typing import NoReturn

from teesched._core import TeeschedError
from teesched.sandbox.cluster import Sandbox
from teesched.system import native

EXAMPLES = """\
  teesched sandbox up /tmp/tee
  teesched sandbox run /tmp/tee -- sbatch --tee=confidential --wrap 'uname -r'
  teesched sandbox shell /tmp/tee
  teesched sandbox down /tmp/tee
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    up = actions.add_parser("up", help="start the cluster")
    run = actions.add_parser("run", help="run a command, after --, against the cluster")
    shell = actions.add_parser("shell", help="start a shell in which Slurm's commands reach it")
    down = actions.add_parser("down", help="cancel its jobs and stop it")
    for action in (up, run, shell, down):
        action.add_argument("directory", type=Path, metavar="DIR", help="where it keeps its files")
    up.add_argument(
        "--no-vm", action="store_true", help="give every platform the pass-through command"
    )
    up.add_argument(
        "--accounting", action="store_true", help="also run slurmdbd, on a MariaDB of its own"
    )
    up.add_argument(
        "--nodes",
        type=int,
        default=1,
        metavar="N",
        help="give the partition `normal` and each guest platform N nodes (default: 1)",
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
    if args.command and args.action != "run":
        raise TeeschedError(
            f"sandbox {args.action} takes nothing after --, but got {args.command[0]!r}; "
            "give a command to `sandbox run`"
        )
    if args.action == "up":
        site = sandbox.up(
            vm=not args.no_vm, additions=args.config, accounts=args.accounting, nodes=args.nodes
        )
        emulated = ", ".join(name for name, keys in site.platforms.items() if keys["emulated"])
        print(f"sandbox up in {sandbox.layout.root}; emulated (no protection): {emulated}")
    elif args.action == "down":
        sandbox.down()
    elif args.action == "shell":
        notice = f"Slurm's commands here reach the sandbox in {sandbox.layout.root}; `exit` leaves"
        _enter(
            sandbox, [os.environ.get("SHELL") or "/bin/sh"], notice if sys.stdin.isatty() else ""
        )
    elif args.command:
        _enter(sandbox, args.command)
    else:
        raise TeeschedError("no command to run; put one after --, as in `run DIR -- sinfo`")
    return 0


def _enter(sandbox: Sandbox, command: list[str], notice: str = "") -> NoReturn:
    entry, own = sandbox.entry(), Path(sys.argv[0]).absolute().parent
    path = f"{sandbox.layout.bin}:{os.environ.get('PATH', os.defpath)}:{own}"
    if notice:
        print(f"teesched: {notice}", file=sys.stderr)
    native.become([*entry, *command], sandbox.layout.environment() | {"PATH": path})
