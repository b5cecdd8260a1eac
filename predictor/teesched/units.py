"""Memory and time as Slurm writes them."""

import math

from teesched._core import mib, minutes


def parse_memory(text: str) -> int:
    """Return the MiB of a value for `--mem`. As in Slurm, 0 is the whole node."""
    return mib(printable(text))


def parse_time(text: str) -> float:
    """Return the seconds of a value for `--time`, which Slurm rounds up to a minute."""
    return 60.0 * minutes(printable(text)) or math.inf


def printable(text: str) -> str:
    """Rust takes no surrogates, which stand for an argument's bytes that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def show_memory(mib: float) -> str:
    """Return `8G` for 8192."""
    return f"{mib / 1024:.4g}G" if mib >= 1024 else f"{mib:.0f}M"


def show_time(seconds: float) -> str:
    """Return a duration in its largest fitting unit."""
    for unit, size, limit in (("s", 1, 120), ("min", 60, 120), ("h", 3600, 48)):
        if seconds < size * limit:
            return f"{seconds / size:.{0 if seconds >= 10 * size else 1}f} {unit}"
    return f"{seconds / 86_400:.1f} days"
