"""Keep the keys of sealed jobs, and release each only to a guest that its policy allows.

Run it on the data owner's machine, where the cluster's nodes can reach it and the cluster's
administrators cannot log in. Whoever can read DIR can read the jobs.
"""

import argparse
from typing import NoReturn

from teesched.system import native

EXAMPLES = """\
  teesched broker init keys
  teesched broker allow keys KEY --name imaging-group
  teesched broker serve keys --listen 0.0.0.0:7443
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    init = actions.add_parser("init", help="make a broker that takes your own jobs")
    allow = actions.add_parser("allow", help="let another user deposit")
    serve = actions.add_parser("serve", help="print the broker's URL, and answer requests")
    for action in (init, allow, serve):
        action.add_argument("directory", metavar="DIR", help="its keys, settings and log")
    allow.add_argument("key", metavar="KEY", help="as that user's `teesched seal` printed it")
    allow.add_argument("--name", default="", help="a note beside the key in DIR/depositors")
    serve.add_argument("--listen", required=True, metavar="ADDRESS:PORT")


def run(args: argparse.Namespace) -> NoReturn:
    options = [f"--{name}={vars(args)[name]}" for name in ("name", "listen") if name in args]
    operands = [args.directory, *([args.key] if "key" in args else [])]
    native.become([native.find("teesched-seal"), args.action, *options, "--", *operands])
