"""Check a job's receipt, or a bare SEV-SNP report or SGX or TDX quote, without a network.

Only AMD's and Intel's built-in roots are trusted. The output says what is and is not proved.
The exit code is 0 if everything verifies, and 1 otherwise. An emulated job never verifies.
"""

import argparse
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import NoReturn

from teesched import _core
from teesched.system import native

EXAMPLES = """\
  teesched verify 4021
  teesched verify receipt.json --script job.sh --certs vcek.der
  teesched verify 4021 --image /var/lib/teesched/guest --firmware OVMF.amdsev.fd
  teesched verify quote.bin --collateral collateral.json --at 2025-06-20T10:00Z
"""

_VALUES = {
    "collateral": ("FILE", "Intel's collateral (default: NAME_collateral.json beside the file)"),
    "measurement": ("HEX", "require this launch measurement"),
    "image": ("DIR", "compute an SEV-SNP receipt's measurement from this guest image"),
    "firmware": ("FILE", "the firmware to compute it from, with --image"),
    "report-data": ("HEX", "require this report data"),
    "script": ("FILE", "require that the decision names this batch script"),
    "min-tcb": (
        "B,T,S,M[,F]",
        "lowest SEV-SNP bootloader, TEE, firmware, microcode and FMC levels",
    ),
}
_LAST_SECOND = int(datetime(9999, 12, 31, tzinfo=UTC).timestamp())


def unix_time(text: str) -> int:
    """Read Unix time or an ISO 8601 date, which is in UTC unless it names a zone."""
    digits = text.strip().removeprefix("@")
    try:
        if digits.isdecimal():
            seconds = int(digits)
        else:
            moment = datetime.fromisoformat(text.strip().upper())
            seconds = int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())
    except ValueError:
        seconds = -1
    if not 0 <= seconds <= _LAST_SECOND:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a time; give Unix seconds or a date such as 2025-06-20T10:00Z"
        )
    return seconds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "targets",
        nargs="+",
        metavar="RECEIPT",
        help="a receipt, JOBID[.STEP[.TASK]], an array's id, or evidence with its certificates",
    )
    parser.add_argument(
        "--at", type=unix_time, metavar="TIME", help="check as of this date or Unix time, not now"
    )
    parser.add_argument(
        "--certs",
        action="append",
        default=[],
        metavar="PATH",
        help="a VCEK or VLEK certificate, or a directory of them (default: those beside the file)",
    )
    for name, (metavar, summary) in _VALUES.items():
        parser.add_argument(f"--{name}", dest=name, metavar=metavar, help=summary)
    parser.add_argument("--strict", action="store_true", help="count a warning as a failure")
    parser.add_argument("--json", action="store_true", help="print JSON")


def _files(target: str) -> list[str]:
    """Not every receipt says which task of an array it is, so Slurm is asked while it knows."""
    task = re.fullmatch(r"(\d+_\d+)([.\d]*)", target)
    if not task or Path(target).exists():
        return [target]
    from teesched.jobs import history

    jobs = history.in_slurm(task[1])
    own = _core.Receipts()
    return [str(path) for job in jobs for path in own.of_job(job.raw_id + task[2])] or [target]


def run(args: argparse.Namespace) -> NoReturn:
    given = vars(args)
    options = [f"--{name}={given[name]}" for name in ("at", *_VALUES) if given[name] is not None]
    options += [f"--certs={path}" for path in args.certs]
    options += [f"--{name}" for name in ("strict", "json") if given[name]]
    targets = [file for target in (*args.targets, *args.command) for file in _files(target)]
    native.become([native.find("teesched-verify"), *options, "--", *targets])
