"""Count the decisions in the audit log by platform, level and reason.

Without LOG or --prometheus, it also shows how well the last month's jobs fitted their limits, and
how long their guests took to start. Run it as root to read every user's receipts.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from teesched.jobs import audit, outcomes
from teesched.output.display import aligned
from teesched.site import label, load_site

EXAMPLES = """\
  teesched stats
  teesched stats /var/log/teesched/audit.jsonl*
  teesched stats --prometheus > /var/lib/prometheus/node-exporter/teesched.prom
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "logs",
        nargs="*",
        type=Path,
        metavar="LOG",
        help="plain or compressed (default: the site's, old and new)",
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON")
    form.add_argument("--prometheus", action="store_true", help="print Prometheus text format")


def run(args: argparse.Namespace) -> int:
    counts = audit.count(args.logs or audit.logs(load_site(args.config).audit_log))
    tables = {
        "routed": [
            {"platform": platform, "level": level, "emulated": emulated, "count": n}
            for (platform, level, emulated), n in sorted(counts.routed.items())
        ],
        "refused": [
            {"reason": reason, "level": level, "count": n}
            for (reason, level), n in sorted(counts.refused.items())
        ],
    }
    if counts.unreadable:
        print(f"teesched: skipped {counts.unreadable} lines that are not entries", file=sys.stderr)
    finished = None if args.logs or args.prometheus else outcomes.if_known()
    if args.json:
        more = {"unreadable": counts.unreadable, "finished": finished and finished._asdict()}
        print(json.dumps(tables | more, indent=2))
    else:
        print(*(_prometheus(tables) if args.prometheus else _text(counts)), sep="\n")
        for table in outcomes.tables(finished):
            print("", f"{table.title}:", aligned([table.heads, *table.rows]), sep="\n")
    for damage in counts.damage:
        print(f"teesched: {damage}", file=sys.stderr)
    return int(bool(counts.damage))


def _text(counts: audit.Counts) -> Iterator[str]:
    yield f"routed: {counts.routed.total()}"
    for (platform, level, emulated), n in counts.routed.most_common():
        yield f"{n:>8}  {level:<14} {label(platform, emulated)}"
    yield f"refused: {counts.refused.total()}"
    for (reason, level), n in counts.refused.most_common():
        yield f"{n:>8}  {level:<14} {reason}"


def _prometheus(tables: dict[str, list[dict[str, Any]]]) -> Iterator[str]:
    for outcome, rows in tables.items():
        metric = f"teesched_{outcome}_total"
        yield f"# HELP {metric} Tagged submissions that were {outcome}."
        yield f"# TYPE {metric} counter"
        for row in rows:
            labels = ",".join(f"{k}={_quoted(v)}" for k, v in row.items() if k != "count")
            yield f"{metric}{{{labels}}} {row['count']}"


def _quoted(value: str | bool) -> str:
    text = str(value).lower() if isinstance(value, bool) else value
    return '"' + text.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n") + '"'
