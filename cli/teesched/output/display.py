"""Predictions as text for a terminal."""

from collections.abc import Iterable, Sequence

from teesched.api import Forecast, Prediction
from teesched.site import short_label
from teesched.units import show_time

# Below this slowdown, its causes are not worth a line.
_NOTICEABLE = 1.05


def aligned(rows: Iterable[Sequence[str]], left: Iterable[int] = (0,)) -> str:
    """Return rows in columns: flush right, but for those in `left`."""
    table, flush_left = list(rows), set(left)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if i in flush_left else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in table
    )


def factor(value: float | None) -> str:
    """Return a slowdown with no more digits than it deserves."""
    if value is None:
        return "-"
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"


def label(prediction: Prediction) -> str:
    """Return the platform's name; an emulated one always says so."""
    return short_label(prediction.name, prediction.emulated)


def forecast_text(forecast: Forecast) -> str:
    """Return the table, then causes, advice and warnings, then the decision."""
    table = [("platform", "slowdown", "90% interval", "start-up", "total", "")]
    for p in forecast.platforms:
        chosen = "chosen" if p.name == forecast.decision.platform else ""
        figures = ("-", "-", "-", "-")
        if p.startup_s is not None:
            figures = (
                f"{factor(p.slowdown)}x",
                f"{factor(p.low)} to {factor(p.high)}",
                show_time(p.startup_s),
                "-" if p.total_s is None else show_time(p.total_s),
            )
        table.append((label(p), *figures, p.reasons[0] if p.reasons else chosen))
    parts = [aligned(table, left=(0, 5))]

    modelled = [p for p in forecast.platforms if p.slowdown is not None]
    notes: dict[str, list[str]] = {}
    for p in modelled:
        lines = [f"advice: {note.text}" for note in p.advice]
        lines += [f"warning: {note.text}" for note in p.warnings]
        if p.causes and (p.slowdown or 0) >= _NOTICEABLE:
            lines.insert(0, "causes: " + ", ".join(f"{c.share:.0%} {c.text}" for c in p.causes[:3]))
        for line in lines:
            notes.setdefault(line, []).append(label(p))
    # What several platforms share is said once.
    groups: dict[str, list[str]] = {}
    for line, names in sorted(notes.items(), key=lambda note: len(note[1])):
        everyone = len(names) == len(modelled) > 1
        groups.setdefault("all platforms" if everyone else ", ".join(names), []).append(line)
    if groups:
        parts.append("\n".join("\n  ".join([who, *lines]) for who, lines in groups.items()))
    return "\n\n".join([*parts, forecast.decision.message])
