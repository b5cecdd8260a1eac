"""Show what each TEE would cost the jobs that the cluster has run.

It needs no TEE and no site file, and with SACCT_FILE no Slurm. The exit code is 1 if it found no
job, or if accounting may have hidden or lost some.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import TextIO

from teesched import userfiles
from teesched._core import TeeschedError
from teesched.commands import _options
from teesched.jobs import survey
from teesched.jobs.scope import Scope
from teesched.output import survey as shown
from teesched.output.findings import quoted
from teesched.units import printable

EXAMPLES = """\
  teesched survey --html survey.html
  teesched survey --since 2026-01-01 --account genomics
  teesched survey jobs.txt
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    summary = "what sacct printed, or - for standard input (default: ask accounting)"
    add("file", nargs="?", type=Path, metavar="SACCT_FILE", help=summary)
    summary = (
        f"leave out jobs that ended before (default: {survey.USUAL_DAYS} days ago; a file's start)"
    )
    add("--since", type=_options.moment, metavar="DATE", help=summary)
    summary = "one account, or several joined by commas; accounting adds their sub-accounts"
    add("-A", "--account", type=_options.names, action="extend", default=[], help=summary)
    _options.add_forms(parser)


def run(args: argparse.Namespace) -> int:
    if args.html:
        # Only the page needs matplotlib, which is slow to load.
        from teesched.report import survey as report

        userfiles.check_replaceable(args.html, "survey's page", report.TITLE.encode())
    scope = Scope(accounts=[printable(name).lower() for name in args.account], since=args.since)
    if args.file:
        found = survey.of_file(args.file, scope, args.config)
    else:
        found = survey.of_accounting(scope, args.config)
    figures = found.figures
    if figures["first_other_line"]:
        lines = f"{figures['other_lines']:,}, from {quoted(figures['first_other_line'])}"
        _say(f"teesched: skipped the lines that are not sacct's: {lines}", sys.stderr)
    for gap in found.gaps:
        print(f"teesched: incomplete: {gap.text}", file=sys.stderr)
    if not figures["jobs"]:
        only = f", only {shown.left_out(figures)}" if figures["left_out"] else ""
        raise TeeschedError(
            f"{found.source} has no job to survey{only}; check the period and the account, or "
            f"save the jobs with `{found.command}`"
        )
    if args.html:
        userfiles.write(args.html, report.page(found).encode())
    if args.json:
        gaps = [gap._asdict() for gap in found.gaps]
        print(json.dumps({**figures, "complete": not gaps, "gaps": gaps}, indent=2))
    else:
        _say(shown.text(found), sys.stdout)
    return int(bool(found.gaps))


def _say(text: str, stream: TextIO) -> None:
    """Print, with plain quotes and escapes for what the stream's encoding lacks."""
    encoding, marks = stream.encoding, quoted("")
    if not marks.encode(encoding, "ignore"):
        text = text.translate(dict.fromkeys(map(ord, marks), '"'))
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream)
