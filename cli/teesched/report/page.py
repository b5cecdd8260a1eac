"""The page on how well a model fits. Every text passes through `escape`."""

import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape

import numpy as np

from teesched.jobs.outcomes import Table
from teesched.registry.compare import Group
from teesched.registry.drift import LABELS
from teesched.registry.text import row_counts
from teesched.registry.versions import Version
from teesched.report import charts, html
from teesched.training.design import Floats

MAX_FAMILIES = 30
STYLE = f"""
th, td {{ text-align: right }} td {{ white-space: nowrap }}
tr > :first-child, tr > :last-child {{ text-align: left }}
.charts {{ display: grid; grid-template-columns: repeat(auto-fill, minmax(18rem, 1fr)); gap: 1rem }}
figure {{ margin: 0 }} figcaption {{ font-weight: 600 }} img {{ width: 100% }}
.bar {{ display: inline-block; height: .7rem; min-width: 1px; background: {html.ACCENT} }}
"""


def page(
    version: Version,
    previous: Version,
    groups: Sequence[Group],
    drift: Sequence[str],
    finished: Iterable[Table] = (),
) -> str:
    parts = [
        _facts(version, previous),
        *(f'<p class="note">{escape(change)}</p>' for change in drift),
        "<h2>Change from the previous model</h2>",
        "<p>Error is the factor between a prediction and its measurement, so 1 is exact. Each row "
        "is predicted by a fit that left out its whole family of programs. The mean is geometric "
        "and counts families equally; promotion goes by it.</p>",
        _overview(groups),
        *(_section(place, group) for place, group in enumerate(groups)),
        *map(_finished, finished),
    ]
    return html.document(f"teesched model {version.name}", STYLE, parts)


def _finished(table: Table) -> str:
    rows = ([*map(escape, row)] for row in table.rows)
    return f"<h2>{escape(table.title)}</h2>\n{html.table(table.heads, rows)}"


def _facts(version: Version, previous: Version) -> str:
    record = version.record
    facts = {"Previous model": previous.name, "Site rows": row_counts(record)}
    if "recipe" in record:
        facts["Trained"] = (
            f"{record['trained_at']} by {record['trained_by']}, {version.recipe} recipe"
        )
    for platform, stamp in record.get("stamps", {}).items():
        known = (
            f"{label} {' or '.join(stamp[key])}" for key, label in LABELS.items() if key in stamp
        )
        facts[f"Nodes of {platform}"] = "; ".join(known)
    return html.facts(facts)


def _title(group: Group) -> str:
    return escape(f"{group.platform}: {group.source}")


def _overview(groups: Sequence[Group]) -> str:
    def figure(score: Mapping[str, float] | None, key: str, form: str = ".2f") -> str:
        return format(score[key], form) if score else "none"

    rows = []
    for place, group in enumerate(groups):
        summary = group.summary()
        ours, theirs = summary["candidate"], summary["live"]
        if ours and theirs:
            change = f"{ours['mean_error'] / theirs['mean_error'] - 1:+.1%}"
        else:
            change = "new" if ours else "no prediction"
        errors = [figure(s, key) for key in ("median_error", "mean_error") for s in (ours, theirs)]
        rows.append([
            f'<a href="#group-{place}">{_title(group)}</a>',
            summary["rows"],
            figure(ours, "coverage", ".0%"),
            *errors,
            f"<strong>{change}, worse</strong>" if summary["worse"] else change,
        ])  # fmt: skip
    errors = ["Median error", "Previous", "Mean error", "Previous"]
    return html.table(
        ["Platform and source", "Rows", "In the 90% interval", *errors, "Change"], rows
    )


def _section(place: int, group: Group) -> str:
    drawn = {
        "Predicted against measured": charts.accuracy(group),
        "Slowdown against size": charts.against(group, "resident_mib", "resident memory, MiB", 10),
        "Slowdown against threads": charts.against(group, "threads", "threads", 2),
    }
    figures = "".join(
        f"<figure><figcaption>{caption}</figcaption>"
        f"{html.image(svg, f'{caption} for {_title(group)}')}</figure>"
        for caption, svg in drawn.items()
        if svg
    )
    parts = [f'<h2 id="group-{place}">{_title(group)}</h2>']
    if group.rows[0].get("emulated"):
        parts.append('<p class="note">This platform is emulated. It protects nothing, and these '
                     "are not timings of a TEE.</p>")  # fmt: skip
    if len(group.rows) > charts.MAX_POINTS:
        parts.append(f"<p>Charts show {charts.MAX_POINTS} evenly spaced rows; tables use all.</p>")
    return "\n".join([*parts, f'<div class="charts">{figures}</div>', _families(group)])


def _median(values: Floats) -> float:
    known = values[np.isfinite(values)]
    return float(np.median(known)) if known.size else math.nan


def _families(group: Group) -> str:
    members: dict[str, list[int]] = {}
    for place, row in enumerate(group.rows):
        members.setdefault(row["family"], []).append(place)
    measured, ours, theirs = (
        group.measured,
        group.errors(group.candidate),
        group.errors(group.other),
    )
    errors = {family: _median(ours[at]) for family, at in members.items()}
    logs = {family: math.log(error) if error > 1 else 0 for family, error in errors.items()}
    worst = sorted(members, key=logs.__getitem__, reverse=True)[:MAX_FAMILIES]
    rem_per_log = 12 / max(*logs.values(), math.log(1.5))
    rows = []
    for family in worst:
        at = members[family]
        ends = dict.fromkeys(f"{end:.2f}x" for end in (measured[at].min(), measured[at].max()))
        both = (
            "none" if math.isnan(e) else f"{e:.2f}" for e in (_median(theirs[at]), errors[family])
        )
        bar = f'<span class="bar" style="width:{logs[family] * rem_per_log:.2f}rem"></span>'
        rows.append([escape(family), len(at), " to ".join(ends), *both, bar])
    heading = "Error by family" + f": the worst {len(worst)} of {len(members)}" * (
        len(members) > len(worst)
    )
    heads = ["Family", "Rows", "Measured", "Previous error", "Median error", "On a log scale"]
    return f"<h3>{heading}</h3>\n{html.table(heads, rows)}"
