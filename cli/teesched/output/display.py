"""Predictions as text for a terminal."""

from collections.abc import Iterable, Sequence

from teesched.api import AtSampleSize, Forecast, Prediction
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


def forecast_text(forecast: Forecast, next_step: str, *, verbose: bool) -> str:
    """Return the decision, why, and what to do; then a line for each platform."""
    decision = forecast.decision
    answer = [decision.message]
    # A lone platform is what the user asked about, even if it cannot take the job.
    lone = len(forecast.platforms) == 1
    subject = next((p for p in forecast.platforms if lone or p.name == decision.platform), None)
    if decision.why:
        answer.append(f"why: {decision.why}")
    if subject:
        answer += _notes(subject)
    if decision.platform:
        answer.append(f"next: {next_step}")
    parts = ["\n  ".join(answer), _table(forecast), *_stretched(forecast), *_evidence(forecast)]
    others = [p for p in forecast.platforms if p is not subject and _notes(p)]
    if others and verbose:
        parts.append(_details(others))
    elif others:
        parts.append(f"--verbose explains {'the other' if subject else 'these'} platforms.")
    return "\n\n".join(parts)


def _table(forecast: Forecast) -> str:
    has_waits = any(p.wait_s is not None for p in forecast.platforms)
    table = [
        ("platform", "slowdown", "90% interval", "start-up", "total", *["wait"] * has_waits, "")
    ]
    for p in forecast.platforms:
        chosen = "chosen" if p.name == forecast.decision.platform else ""
        figures = ("-", "-", "-", "-")
        if p.startup_s is not None:
            figures = (
                *_slowdown(p),
                show_time(p.startup_s),
                "-" if p.total_s is None else show_time(p.total_s),
            )
        wait = ["-" if p.wait_s is None else show_time(p.wait_s)] * has_waits
        # What follows a colon is listed below the table.
        verdict = p.reasons[0].partition(": ")[0] if p.reasons else chosen
        table.append((label(p), *figures, *wait, verdict))
        if (other := p.at_sample_size) and other.differs:
            row = (f"  at {other.mem_mib:.0f} MiB", *_slowdown(other))
            table.append(row + ("",) * (len(table[0]) - len(row)))
    return aligned(table, left=(0, 5 + has_waits))


def _slowdown(p: Prediction | AtSampleSize) -> tuple[str, str]:
    return f"{factor(p.slowdown)}x", f"{factor(p.low)} to {factor(p.high)}"


def _stretched(forecast: Forecast) -> list[str]:
    """Return what a platform's second line means, if any has one."""
    if not any(p.at_sample_size and p.at_sample_size.differs for p in forecast.platforms):
        return []
    return [
        "A second line is for a job that needs no more memory than its sample; the first, for one "
        "that fills --mem.\nFor one answer, profile two sizes of input: "
        "`teesched profile --smaller FIRST -- CMD`."
    ]


def _evidence(forecast: Forecast) -> list[str]:
    """Return why the enclaves may take the job, or may not. What they share is said once."""
    names: dict[str, list[str]] = {}
    for p in forecast.platforms:
        if p.enclave_evidence:
            names.setdefault(p.enclave_evidence.text, []).append(label(p))
    return [f"{', '.join(who)}: {text}" for text, who in names.items()]


def _notes(p: Prediction) -> list[str]:
    lines = [f"advice: {note.text}" for note in p.advice]
    lines += [f"warning: {note.text}" for note in p.warnings]
    if p.causes and (p.slowdown or 0) >= _NOTICEABLE:
        lines.insert(0, "causes: " + ", ".join(f"{c.share:.0%} {c.text}" for c in p.causes[:3]))
    return lines


def _details(platforms: list[Prediction]) -> str:
    """Return the platforms' notes. What several of them share is said once."""
    notes: dict[str, list[str]] = {}
    for p in platforms:
        for line in _notes(p):
            notes.setdefault(line, []).append(label(p))
    groups: dict[str, list[str]] = {}
    for line, names in sorted(notes.items(), key=lambda note: len(note[1])):
        groups.setdefault(", ".join(names), []).append(line)
    return "\n".join("\n  ".join([who, *lines]) for who, lines in groups.items())
