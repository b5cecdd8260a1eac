"""The page of a survey, for those who decide which TEE to buy."""

import re
from html import escape

import numpy as np
from matplotlib.axes import Axes

from teesched.jobs.survey import Figures, Survey
from teesched.output import survey as shown
from teesched.report import drawing, html

TITLE = "What each TEE would cost this cluster"
STYLE = """
th, td { text-align: right; padding: .15rem .45rem } td { white-space: nowrap }
p, li { max-width: 48rem }
img { width: 48rem; max-width: 100% } code { overflow-wrap: anywhere }
"""
TERMS = (
    "A <i>trusted execution environment</i> (TEE) is hardware that keeps a running job's memory "
    "encrypted. Each line shows what a TEE would add, if it ran every past job that it could take. "
    "The lines are alternatives, and do not add up."
)
CHART = "The extra CPU-hours on each TEE, with their range. The next table has the figures."
# A logarithmic axis has no zero.
LEAST_PERCENT = 0.1


def page(survey: Survey) -> str:
    figures = survey.figures
    facts = {"Jobs": shown.summary(figures), "Source": survey.source}
    if figures["accounts"]:
        facts["Accounts"] = ", ".join(figures["accounts"])
    svg = _chart(figures)
    notes = (re.sub("`(.*?)`", r"<code>\1</code>", html.sentence(n)) for n in shown.notes(survey))
    parts = [
        *(f'<p class="note">Incomplete: {escape(gap.text)}.</p>' for gap in survey.gaps),
        html.facts(facts),
        f"<p>{TERMS}</p>",
        *([html.image(svg, CHART)] if svg else []),
        *(_table(n, t) for n, t in enumerate([shown.costs(figures), *shown.details(figures)])),
        html.section("Notes", notes),
    ]
    return html.document(TITLE, STYLE, parts)


def _table(place: int, table: shown.Table) -> str:
    words = ", ".join(f"#table-{place} tr > :nth-child({column + 1})" for column in table.left)
    return (
        f"<h2>{table.title}</h2><style>{words} {{ text-align: left; white-space: normal }}</style>"
        f'<div id="table-{place}">'
        f"{html.table(table.heads, ([*map(escape, row)] for row in table.rows))}</div>"
    )


def _chart(figures: Figures) -> bytes | None:
    """None if no platform could take any CPU-hours."""
    totals = {name: total for name, total in shown.platforms(figures).items() if total["cpu_hours"]}
    if not totals:
        return None
    hours = np.array([(t["extra_cpu_hours"], *t["extra_cpu_hours_range"]) for t in totals.values()])
    taken = np.array([total["cpu_hours"] for total in totals.values()])
    percents = np.maximum(100 * hours.T / taken, LEAST_PERCENT)
    (value, low, high), places = percents, range(len(totals))

    def draw(axes: Axes) -> None:
        axes.scatter(value, places, 40, drawing.MODEL, zorder=3, label="predicted")
        axes.hlines(places, low, high, drawing.MODEL, alpha=0.3, linewidth=6, label="range")
        ends = drawing.span(percents)
        axes.set(xscale="log", xlim=ends, ylim=(len(totals) - 0.5, -0.5))
        axes.set_xlabel("extra CPU-hours for the jobs that it could take (logarithmic)")
        drawing.tick(axes.xaxis, ends, "%")
        shares = (shown.taken(total, "cpu_hours", figures) for total in totals.values())
        labels = [f"{name}\n{of} of CPU-hours" for name, of in zip(totals, shares, strict=True)]
        axes.set_yticks(places, labels)
        axes.grid(False, axis="y")

    return drawing.render(draw, (7.4, 0.9 + 0.42 * len(totals)))
