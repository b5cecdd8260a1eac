"""Score the method on the published measurements, with whole program families held out.

Each family is predicted from its profile's own rates, by a model that is fitted, tuned and given
its intervals without it. The error is the factor between prediction and measurement; the width is
an interval's high over low. Intervals start at 1, as a job's do. A run that was faster than native
counts as 1, except in the coverage "from 1", where it is a miss.
For a site's own model, see `teesched report`.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from teesched.output.display import aligned

EXAMPLES = """\
  teesched evaluate
  teesched evaluate --json --plot held-out.png
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw predicted against measured")


def run(args: argparse.Namespace) -> int:
    from teesched import training

    if args.plot:
        from teesched import plots

        plots.check_path(args.plot)
    evaluation = training.evaluate()
    report = evaluation.report()
    print(json.dumps(report, indent=2) if args.json else report_text(report))
    if args.plot:
        from teesched.training import plot

        plot.draw(evaluation, args.plot)
    return 0


def report_text(report: dict[str, Any]) -> str:
    """Return the scores as tables."""
    errors = [("Median error", "rows", "ours", "constant", "90th pct", "coverage")]
    recipe: list[tuple[str, ...]] = [
        ("Akram et al.'s recipe", "in-sample R2", "in-sample", "held out", "negative")
    ]
    for s in report["subsets"]:
        ours, others = f"{s['median_error']:.3f}", f"{s['constant']:.3f}"
        tail, coverage = f"{s['p90_error']:.2f}", f"{s['coverage']:.0%}"
        errors.append((s["name"], str(s["rows"]), ours, others, tail, coverage))
        figures = (f"{s['paper'][key]:.2f}" for key in ("in_sample_r2", "in_sample", "held_out"))
        recipe.append((s["name"], *figures, str(s["paper"]["held_out_negative"])))

    def common(s: dict[str, Any]) -> list[str]:
        return [
            str(s["rows"]),
            str(s["families"]),
            f"{s['coverage']:.0%}",
            f"{s['coverage_from_1']:.0%}",
            f"{s['median_width']:.2f}",
            f"{s['median_error']:.3f}",
            f"{s['constant']:.3f}",
        ]

    headings = ["rows", "families", "coverage", "from 1", "median width", "error", "constant"]
    tees = [["90% intervals", *headings]] + [[s["tee"], *common(s)] for s in report["tees"]]
    tees.append(["all", *common(report["all"])])
    tees.append(["sgx1, paging, no profile", *common(report["paging_without_profile"])])
    tiers = [["By evidence", *headings, "request only", "log error removed"]]
    for s in report["tiers"]:
        gain = (f"{s['request_only']:.3f}", f"{s['log_error_removed']:.0%}")
        tiers.append([f"{s['tee']}, {s['tier']}", *common(s), *gain])
    left_out = [f"Left out: {e['rows']} rows where {e['reason']}." for e in report["excluded"]]
    limits, choice = report["limits"], report["choice"]
    in_use = (
        f"Raised time limits are too short for {limits['too_short']:.1%} of rows, and otherwise "
        f"{limits['median_excess']:.2f} times too long on the median.\n"
        f"On {choice['workloads']} workloads measured in two TEEs, the choice costs "
        f"{choice['mean_cost']:.3f} times the faster one on the mean, and a fixed order "
        f"{choice['fixed_order_mean_cost']:.3f}."
    )
    tables = (aligned(errors), aligned(tees), aligned(tiers), aligned(recipe))
    return "\n\n".join([*tables, in_use, "\n".join(left_out)])
