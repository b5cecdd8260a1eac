"""Encrypt a script and its inputs into a bundle, and deposit its key with a broker.

Run it on your own machine. The script finds its inputs in /input, by their base names, and writes
to /output. Words after -- are its arguments. The root and the script's #SBATCH lines are not
secret. Copy the bundle to the cluster, and submit its job.sbatch there.
"""

import argparse
import math
import os
from pathlib import Path
from typing import NoReturn

from teesched._core import TeeschedError
from teesched.system import native
from teesched.units import parse_memory, parse_time

EXAMPLES = """\
  teesched seal job.sh --root tools.sif --input cohort/ --broker URL -o bundle
  teesched seal job.sh --root oci:v2 --input a.bam b.bam --scratch 200G -o bundle -- chr7
"""

_FIRMWARE = [Path(folder, "ovmf/OVMF.amdsev.fd") for folder in ("/usr/share", "/usr/share/edk2")]
_PASSED_ON = (
    *("root", "broker", "output", "firmware", "default_firmware"),
    *("min_tcb", "releases", "requeues"),
)
_REPEATED = ("input", "env", "measurement", "vcpu_type")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("script", metavar="SCRIPT")
    add("--root", required=True, help="a directory, an OCI layout (DIR or DIR:TAG) or a SIF")
    add("--input", action="extend", nargs="+", metavar="PATH", help="a file or a directory")
    add("--broker", metavar="URL", help="as `broker serve` prints it (default: $TEESCHED_BROKER)")
    add("-o", "--output", required=True, metavar="BUNDLE", help="a new directory")
    add("--env", action="append", metavar="NAME=VALUE", help="a secret variable for the script")
    add(
        "--scratch",
        metavar="SIZE",
        help="keep the job's files on an encrypted disk of this size, and not in its memory",
    )
    add(
        "--requeues",
        type=int,
        default=2,
        metavar="N",
        help="how often to requeue the job if the broker cannot be reached (default: %(default)s)",
    )
    add = parser.add_argument_group("who gets the key").add_argument
    add(
        "--expires",
        default="14-0",
        metavar="TIME",
        help="the job must start within this time, written as for --time (default: 14 days)",
    )
    add(
        "--releases",
        type=int,
        default=3,
        metavar="N",
        help="how often the job may start, requeues included (default: %(default)s)",
    )
    add("--image", metavar="DIR", help="what `teesched image build` wrote on this machine")
    add(
        "--firmware",
        metavar="FILE",
        help="OVMF's AmdSev build, for SEV-SNP's measurement (default: this machine's, if "
        "neither the job nor the broker has a measurement)",
    )
    add(
        "--vcpu-type",
        action="append",
        metavar="F,M,S",
        help="the family, model and stepping of the nodes (default: Milan to Turin)",
    )
    add("--measurement", action="append", metavar="HEX", help="also allow this one, such as TDX's")
    add("--min-tcb", metavar="B,T,S,M[,F]", help="the least SEV-SNP firmware, as for `verify`")
    add(
        "--allow-emulated",
        action="store_true",
        help="also an emulated guest, which protects nothing: for test data only",
    )


def _image() -> Path:
    try:
        return native.find("guest")
    except TeeschedError:
        return native.GUEST_IMAGE


def run(args: argparse.Namespace) -> NoReturn:
    args.broker = args.broker or os.environ.get("TEESCHED_BROKER")
    if not args.broker:
        raise TeeschedError("there is no broker; give --broker URL, or set TEESCHED_BROKER")
    args.default_firmware = next(filter(Path.exists, _FIRMWARE), None)
    seconds = parse_time(args.expires)
    if math.isinf(seconds):
        raise TeeschedError(f"--expires {args.expires} is no limit; give a time, such as 30-0")
    given = vars(args)
    values = [(name, given[name]) for name in _PASSED_ON if given[name] is not None]
    values += [(name, value) for name in _REPEATED for value in given[name] or ()]
    values += [("expires", int(seconds)), ("image", args.image or _image())]
    values += [("scratch", parse_memory(args.scratch))] if args.scratch else []
    options = [f"--{name.replace('_', '-')}={value}" for name, value in values]
    options += ["--allow-emulated"] if args.allow_emulated else []
    native.become(
        [native.find("teesched-seal"), "seal", *options, "--", args.script, *args.command]
    )
