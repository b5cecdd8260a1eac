"""Memory, time and signals as Slurm writes them."""

import math
import re
import signal

from teesched._core import TeeschedError, mib, minutes

_SIGNAL = re.compile(r"(?:[BR]{1,2}:)?(?:(\d{1,2})|(?:SIG)?([A-Z]\w*))(?:@\d+)?")


def parse_memory(text: str) -> int:
    """Return the MiB of a value for `--mem`. As in Slurm, 0 is the whole node."""
    return mib(_printable(text))


def parse_time(text: str) -> float:
    """Return the seconds of a value for `--time`, which Slurm rounds up to a minute."""
    return 60.0 * minutes(_printable(text)) or math.inf


def _printable(text: str) -> str:
    """Rust takes no surrogates, which stand for an argument's bytes that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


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
