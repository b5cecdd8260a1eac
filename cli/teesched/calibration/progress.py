"""Telling the administrator how a calibration is going."""

import os
import sys
import time

from teesched.units import show_time


class Progress:
    """A line on stderr for each finished case, and on a terminal a status line below them."""

    def __init__(self, deadline: float | None) -> None:
        self._deadline = deadline
        self._live = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
        self._total = self._done = self._done_at_start = 0
        self._started = time.time()
        self._reasons: set[str] = set()

    def begin(self, done: int, total: int) -> None:
        self._total, self._done, self._done_at_start = total, done, done
        self._started = time.time()

    def say(self, message: str) -> None:
        self.clear()
        print(message, file=sys.stderr, flush=True)

    def finished(self, message: str) -> None:
        self._done += 1
        count = f"{self._done:{len(str(self._total))}}/{self._total}"
        self.say(f"[{count}] {message}{'' if self._live else self._estimate()}")

    def waiting(self, reason: str | None) -> None:
        """Show that a case is running, or why Slurm has started none."""
        if self._live:
            doing = f"queued ({reason})" if reason else "running"
            self.clear()
            print(f"{doing}{self._estimate()}", end="", file=sys.stderr, flush=True)
        elif reason and reason not in self._reasons:
            self._reasons.add(reason)
            self.say(f"queued ({reason})")

    def clear(self) -> None:
        if self._live:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def _estimate(self) -> str:
        finished, left = self._done - self._done_at_start, self._total - self._done
        if finished < 3 or not left:
            return ""
        seconds = (time.time() - self._started) / finished * left
        if self._deadline:
            seconds = min(seconds, max(0, self._deadline - time.time()))
        return f"; about {show_time(seconds)} left"
