"""Memory, time and signals as Slurm writes them."""

import math
import re
import signal

from teesched._core import TeeschedError

_MEMORY = re.compile(r"(\d{1,15}(?:\.\d{1,15})?) ?(?:([KMGT])(?:i?B)?)?", re.IGNORECASE)
_MIB = {"K": 1 / 1024, "M": 1, "G": 1024, "T": 1024**2}
_TIME = re.compile(r"(?:(\d{1,6})-)?(\d{1,9}(?::\d{1,9}){0,2})")
_SIGNAL = re.compile(r"(?:[BR]{1,2}:)?(?:(\d{1,2})|(?:SIG)?([A-Z]\w*))(?:@\d+)?")
MAX_MIB = 1 << 40


def parse_memory(text: str) -> int:
    """Return the MiB of a value for `--mem`. As in Slurm, 0 is the whole node."""
    found = _MEMORY.fullmatch(text.strip())
    mib = math.ceil(float(found[1]) * _MIB[(found[2] or "M").upper()]) if found else -1
    if not 0 <= mib <= MAX_MIB:
        raise TeeschedError(f"{text!r} is not an amount of memory; write it like 500M or 8G")
    return mib


def parse_time(text: str) -> float:
    """Return the seconds of a value for `--time`, which Slurm rounds up to a minute."""
    if text.strip().lower() in ("unlimited", "infinite", "-1"):
        return math.inf
    found = _TIME.fullmatch(text.strip())
    if not found:
        raise TeeschedError(
            f"{text!r} is not a time; write minutes (90), hours:minutes:seconds (1:30:00) "
            "or days-hours (2-12)"
        )
    parts = [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    seconds = int(found[1] or 0) * 86_400 + sum(map(math.prod, zip(parts, units, strict=False)))
    return 60.0 * math.ceil(seconds / 60) or math.inf


def parse_signal(text: str) -> int:
    """Return the signal's number in a value for `--signal`, such as `B:USR1@60`."""
    number = 0
    if found := _SIGNAL.fullmatch(text.strip().upper()):
        number = int(found[1] or signal.Signals.__members__.get(f"SIG{found[2]}", 0))
    if not 0 < number < signal.NSIG:
        raise TeeschedError(f"{text!r} is not a signal; write it like TERM, 10 or B:USR1@60")
    return number


def show_memory(mib: float) -> str:
    """Return `8G` for 8192."""
    return f"{mib / 1024:.4g}G" if mib >= 1024 else f"{mib:.0f}M"


def show_time(seconds: float) -> str:
    """Return a duration in its largest fitting unit."""
    for unit, size, limit in (("s", 1, 120), ("min", 60, 120), ("h", 3600, 48)):
        if seconds < size * limit:
            return f"{seconds / size:.{0 if seconds >= 10 * size else 1}f} {unit}"
    return f"{seconds / 86_400:.1f} days"
