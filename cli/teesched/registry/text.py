"""Versions and their scores, as tables for a terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from teesched.output.display import aligned


def columns(lines: Sequence[Sequence[str]]) -> str:
    return aligned(lines, left=range(len(lines[0])))


def row_counts(record: Mapping[str, Any]) -> str:
    counts = record.get("rows", {})
    return ", ".join(f"{name}: {count}" for name, count in counts.items()) or "none"


def comparison(scores: Sequence[Mapping[str, Any]], candidate: str, live: str) -> str:
    if not scores:
        return "No site row has a slowdown to compare it on; run `teesched calibrate`."
    lines = [["PLATFORM", "SOURCE", "ROWS", "FAMILIES", candidate, live, ""]]
    for score in scores:
        counts = [str(score["rows"]), str(score["families"])]
        errors = [_errors(score["candidate"]), _errors(score["live"])]
        lines.append(
            [score["platform"], score["source"], *counts, *errors, "worse" * score["worse"]]
        )
    return f"Error factor on held-out families, median / mean (1 is exact):\n{columns(lines)}"


def _errors(score: Mapping[str, float] | None) -> str:
    return f"{score['median_error']:.2f} / {score['mean_error']:.2f}" if score else "no prediction"
