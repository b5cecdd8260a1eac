"""Write the snapshot of the queue and of Slurm's limits that routing reads.

Run it on each controller, as root or SlurmUser, every half minute: teesched-load.timer does.
Routing ignores a snapshot that is over five minutes old.
"""

import argparse
import json
import sys

from teesched import snapshot
from teesched._core import TeeschedError
from teesched.site import load_site

EXAMPLES = """\
  teesched load
  teesched load --json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print it instead of writing it")


def run(args: argparse.Namespace) -> int:
    site = load_site(args.config)
    if site.path is None:
        raise TeeschedError("there is no site file; draft one with `teesched init`")
    taken = snapshot.take(site)
    if args.json:
        print(json.dumps(json.loads(taken.text), indent=2))
    else:
        snapshot.write(taken, site.load_path)
    if taken.fault:
        print(f"teesched: QOS and account limits are left out: {taken.fault}", file=sys.stderr)
    return int(bool(taken.fault))
