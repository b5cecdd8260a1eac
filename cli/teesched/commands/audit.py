"""Show which jobs ran protected: every run of every job and array task.

The exit code is 0 only if the audit saw all of them, and each was protected or refused. It names
what it could not see. Other users' receipts are read only if their files are open to you.
"""

import argparse
import getpass
import json
import sys
from datetime import time
from functools import partial
from time import localtime, strftime

from teesched import userfiles
from teesched.commands import _options
from teesched.jobs import protection, search
from teesched.jobs.scope import Scope
from teesched.output import findings as shown
from teesched.report import study

EXAMPLES = """\
  teesched audit --user $USER --since 2026-01-01
  teesched audit --account cohort7 --html cohort7.html --certs vceks/
"""
FOR_VERIFY = {"certs": "PATH", "broker": "URL", "floor": "FLOOR"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    for short, name, more in (("-A", "account", " with its sub-accounts"), ("-u", "user", "")):
        summary = f"one {name}{more}, or several joined by commas (default: all)"
        add(short, f"--{name}", type=_options.names, action="extend", default=[], help=summary)
    since, until = (partial(_options.moment, hour=hour) for hour in (time.min, time.max))
    add("--since", type=since, metavar="DATE", help="leave out jobs that ended before")
    add("--until", type=until, metavar="DATE", help="leave out jobs that were submitted after")
    for name, value in FOR_VERIFY.items():
        add(
            f"--{name}", action="append", default=[], metavar=value, help="as for `teesched verify`"
        )
    add("--collateral", metavar="FILE", help="as for `teesched verify`")
    add("--strict", action="store_true", help="also exit 1 if a job has no verified receipt")
    _options.add_forms(parser)


def run(args: argparse.Namespace) -> int:
    if args.html:
        userfiles.check_replaceable(args.html, "protection report", study.TITLE.encode())
    scope = Scope(args.user, args.account, args.since, args.until)
    found = search.find(scope)
    options = [f"--{name}={value}" for name in FOR_VERIFY for value in getattr(args, name)]
    options += [f"--collateral={args.collateral}"] if args.collateral else []
    findings = protection.assess(found, options)
    counts = protection.count(findings)
    if args.html:
        facts = _facts(scope, found)
        if args.floor:
            facts["Firmware floors, changed"] = "; ".join(args.floor)
        userfiles.write(args.html, study.page(findings, found.gaps, facts).encode())
    if args.json:
        answer = {
            "cluster": found.cluster,
            "source": found.source,
            "complete": not found.gaps,
            "gaps": [gap._asdict() for gap in found.gaps],
            "accounts": found.accounts,
            "counts": counts,
            "jobs": [shown.as_json(finding) for finding in findings],
        }
        print(json.dumps(answer, indent=2))
        for line in shown.gap_lines(found.gaps):
            print(f"teesched: {line}", file=sys.stderr)
    else:
        source = f"source: {search.SOURCES[found.source]}"
        notes = [f"firmware floor, changed: {floor}" for floor in args.floor]
        notes += shown.doubts(findings, knows_broker=bool(args.broker))
        print(*shown.lines(findings), *notes, source, *shown.gap_lines(found.gaps), sep="\n")
    is_exposed = any(finding.is_exposed for finding in findings)
    return int(bool(is_exposed or found.gaps or (args.strict and counts["unverified"])))


def _facts(scope: Scope, found: search.Found) -> dict[str, str]:
    def when(moment: float | None) -> str:
        return strftime("%Y-%m-%d %H:%M %Z", localtime(moment))

    start = "the first record" if scope.since is None else when(scope.since)
    return {
        "Cluster": found.cluster,
        "Accounts": ", ".join(found.accounts) or "all",
        "Users": ", ".join(scope.users) or "all",
        "Period": f"from {start} to {when(scope.until)}",
        "Source": search.SOURCES[found.source],
        "Made": f"{when(None)} by {getpass.getuser()}",
    }
