"""The options that `audit` and `survey` share."""

import argparse
from contextlib import suppress
from datetime import date, datetime, time
from pathlib import Path


def names(text: str) -> list[str]:
    given = [name.strip() for name in text.split(",")]
    if not all(given):
        raise argparse.ArgumentTypeError(f"{text!r} has an empty name; give names joined by commas")
    return given


def moment(text: str, hour: time = time.min) -> int:
    """As for Slurm, a time is local unless it names a zone. A bare date gets the `hour`."""
    with suppress(ValueError, OverflowError):
        return int(datetime.combine(date.fromisoformat(text.strip()), hour).timestamp())
    with suppress(ValueError, OverflowError):
        return int(datetime.fromisoformat(text.strip().upper()).timestamp())
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a date; give one such as 2026-01-31 or 2026-01-31T14:00"
    )


def add_forms(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", action="store_true", help="print JSON")
    add("--html", type=Path, metavar="FILE", help="also write one self-contained page")
