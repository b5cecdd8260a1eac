"""A survey's tables and notes, as plain text for the terminal and the page."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from teesched.jobs.survey import Figures, Survey, Total
from teesched.output.display import aligned
from teesched.output.findings import jobs, quoted
from teesched.site import short_label

LEFT_OUT = {
    "in_tee": "that ran in a TEE, and so had no native timing",
    "maybe_in_tee": "in a TEE's partition, with no AdminComment to show a native run",
    "other_account": "of other accounts",
    "earlier": "that ended before --since",
    "running": "that had not ended",
    "never_started": "that never started",
    "unreadable": "that could not be read",
    "only_steps": "with rows only for steps",
}
_WIDENS = {
    "cpu_use": "CPU use",
    "memory_use": "memory use",
    "io": "I/O",
    "memory_asked": "the memory asked for",
}
_LOWERS = {"nodes": "the number of nodes", "gpus": "the use of GPUs"}


class Table(NamedTuple):
    title: str
    heads: tuple[str, ...]
    rows: list[tuple[str, ...]]
    left: tuple[int, ...] = (0,)
    """The columns that hold words."""


def platforms(figures: Figures) -> dict[str, Total]:
    """Return each platform by its label. Beside a site's own, a typical one says so."""
    own = {short_label(total["name"], total["emulated"]): total for total in figures["platforms"]}
    return own | {f"{total['name']} (typical)": total for total in figures["other_tees"]}


def amount(value: float) -> str:
    """Return a figure with two digits at least, and no exponent."""
    return f"{value:,.{min(max(1 - math.floor(math.log10(value)), 0), 4) if value > 0 else 0}f}"


def _estimate(value: float) -> str:
    return amount(float(f"{value:.3g}"))


def share(part: float, whole: float) -> str:
    """It is 0% only for none, and 100% only for all."""
    if not whole:
        return "-"
    percent = 100 * part / whole
    return "<1%" if 0 < percent < 1 else ">99%" if 99 < percent < 99.9999 else f"{percent:.0f}%"


def taken(total: Total, what: Literal["jobs", "cpu_hours"], figures: Figures) -> str:
    """Return a platform's share. A job whose GPUs or nodes do not show may not belong in it."""
    text = share(total[what], figures[what])
    if figures["missing"].keys().isdisjoint(_LOWERS) or text in ("-", "0%", "<1%"):
        return text
    return f"at most {text.replace('>99', '100')}"


def _extra(value: float, ends: tuple[float, float], native: float) -> tuple[str, str, str]:
    if not native:
        return _estimate(value), "-", "-"
    low, high = (_estimate(100 * end / native) for end in ends)
    return _estimate(value), f"+{_estimate(100 * value / native)}%", f"{low} to {high}%"


def summary(figures: Figures) -> str:
    period = ", from {} to {}".format(*figures["period"]) if figures["period"] else ""
    return f"{jobs(figures['jobs'])} and {amount(figures['cpu_hours'])} CPU-hours{period}"


def costs(figures: Figures) -> Table:
    heads = ("platform", "jobs", "CPU-hours", "extra CPU-hours", "", "range")
    rows: list[tuple[str, ...]] = [
        (
            label,
            taken(total, "jobs", figures),
            taken(total, "cpu_hours", figures),
            *_extra(total["extra_cpu_hours"], total["extra_cpu_hours_range"], total["cpu_hours"]),
            *_extra(total["extra_gib_hours"], total["extra_gib_hours_range"], total["gib_hours"]),
        )
        for label, total in platforms(figures).items()
    ]
    title = "What each TEE could take, and what that would add"
    return Table(title, (*heads, "extra GiB-hours", "", "range"), rows)


def details(figures: Figures) -> Iterator[Table]:
    """Yield the tables after `costs` that have any rows. What platforms share is said once."""
    totals = platforms(figures)
    refused: dict[tuple[str, ...], list[str]] = {}
    kinds: dict[tuple[str, ...], list[str]] = {}
    for label, total in totals.items():
        for why in total["not_taken"]:
            weight = _weight(why["jobs"], why["cpu_hours"], figures)
            refused.setdefault((why["text"], *weight), []).append(label)
        hardware = total["typical_hardware"] or "as in the site file"
        kinds.setdefault((", ".join(total["levels"]) or "none", hardware), []).append(label)
    weighed = ("jobs", "", "CPU-hours", "")
    tables = (
        Table(
            "Why not the rest",
            ("reason", *weighed, "on"),
            [(*row, "all" if who == [*totals] else ", ".join(who)) for row, who in refused.items()],
            left=(0, 5),
        ),
        Table(
            "Worth profiling: the job names with the most CPU-hours that a TEE could take",
            ("name", *weighed),
            [
                (
                    quoted(program["name"]) + " and similar" * program["has_other_names"],
                    *_weight(program["jobs"], program["cpu_hours"], figures),
                )
                for program in figures["programs"]
            ],
        ),
        Table(
            "The platforms",
            ("platform", "levels that it meets", "hardware"),
            [(", ".join(who), *row) for row, who in kinds.items()],
            left=(0, 1, 2),
        ),
    )
    return (table for table in tables if table.rows)


def _weight(count: int, cpu_hours: float, figures: Figures) -> tuple[str, ...]:
    of_jobs, of_hours = share(count, figures["jobs"]), share(cpu_hours, figures["cpu_hours"])
    return f"{count:,}", of_jobs, amount(cpu_hours), of_hours


def left_out(figures: Figures) -> str:
    return "; ".join(f"{jobs(n)} {LEFT_OUT[why]}" for why, n in figures["left_out"].items())


def notes(survey: Survey) -> Iterator[str]:
    figures = survey.figures
    totals, missing = platforms(figures), figures["missing"]
    if figures["left_out"]:
        yield f"left out: {left_out(figures)}"
    if figures["requeued"]:
        yield f"{jobs(figures['requeued'])} ran more than once, and every run counts"
    if repeated := figures["repeated"]:
        yield f"rows that repeat another, and so count once: {repeated:,}"
    if first := figures["first_unreadable_cell"]:
        cells = f"{figures['unreadable_cells']:,}, from {first}"
        yield f"unreadable figures, which count as not recorded: {cells}"
    for names, effect in ((_WIDENS, "the ranges are wider"), (_LOWERS, "the shares may be lower")):
        lacks = [f"{text} of {jobs(missing[key])}" for key, text in names.items() if key in missing]
        if lacks:
            yield f"not recorded, so {effect}: {', '.join(lacks)}"
    if figures["jobs"] in missing.values():
        yield f"all that accounting has of these is saved by `{survey.command}`"
    if "gpus" not in missing and not figures["has_gpu_jobs"]:
        yield "no job shows a GPU; to record them, AccountingStorageTRES must have gres/gpu"
    if len(figures["users"]) == 1:
        yield (
            f"every job is of user {quoted(figures['users'][0])}; sacct shows others' only with "
            "--allusers, and as PrivateData allows"
        )
    if unproven := [label for label, total in totals.items() if total["unproven"]]:
        yield (
            f"{', '.join(unproven)}: the shares are upper bounds, since only `teesched profile "
            "--probe` shows whether a program works there"
        )
    if any(total["typical_hardware"] for total in totals.values()):
        yield "typical hardware has nodes as large as yours, with CPUs as fast, and no time limit"
    if any(total["emulated"] for total in totals.values()):
        yield "an emulated platform protects nothing"
    yield (
        f"these are predictions of model {figures['model']}; a range adds up the ends of every "
        "job's 90% interval, since the model's errors do not cancel between jobs"
    )


def text(survey: Survey) -> str:
    tables = (
        f"{table.title}:\n{aligned([table.heads, *table.rows], table.left)}"
        for table in (costs(survey.figures), *details(survey.figures))
    )
    opening = f"{summary(survey.figures)}, in {survey.source}"
    return "\n\n".join([opening, *tables, "\n".join(f"- {note}" for note in notes(survey))])
