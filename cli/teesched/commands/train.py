"""Fit a model to the published and the site's measurements, and compare it with the live one.

The site's rows are those that `teesched calibrate` stored, the CSV files in state_dir/timings, and
any CSV files named here. The result is kept as a version, and goes live only when promoted.
"""

import argparse
import json
from pathlib import Path

from teesched.registry import text
from teesched.registry.versions import DEFAULT_RECIPE, Registry, Version
from teesched.site import load_site

EXAMPLES = """\
  teesched train --promote
  teesched train our-timings.csv
  teesched train --recipe paper
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="*", type=Path, metavar="CSV", help="timings in the measurements schema")
    add("--promote", action="store_true", help="make it live, unless it is worse")
    add("--force", action="store_true", help="with --promote: even if it is worse")
    add(
        "--recipe",
        choices=[DEFAULT_RECIPE, "paper"],
        default=DEFAULT_RECIPE,
        help="`paper` is Akram et al.'s least squares, for comparison",
    )
    add("--json", action="store_true", help="print the version and its scores as JSON")


def run(args: argparse.Namespace) -> int:
    from teesched.registry import candidate

    site = load_site(args.config)
    registry = Registry(site)
    version = candidate.train(site, args.files, args.recipe)
    live = registry.live()
    scores = candidate.judge(site, version, live)
    version = registry.annotate(version, compared_with=live.name, scores=scores)
    if not args.json:
        print(f"trained {version.name}; site rows: {text.row_counts(version.record)}")
        print(text.comparison(scores, version.name, f"{live.name} (live)"), flush=True)

    def check(now: Version) -> None:
        if not args.force:
            fresh = scores if now.name == live.name else candidate.judge(site, version, now)
            candidate.refuse_if_worse(version, now, fresh)

    promoted = False
    try:
        if args.promote:
            registry.promote(version, check)
            promoted = True
    finally:
        if args.json:
            print(json.dumps(version.record | {"promoted": promoted}, indent=2))
    if args.json:
        return 0
    if promoted:
        print(f"{version.name} is live")
    elif any(score["worse"] for score in scores):
        print(f"{version.name} is worse than the live model, so promoting it needs --force")
    else:
        print(f"next: teesched model promote {version.name}")
    return 0
