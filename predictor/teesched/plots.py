"""What the figures of `predict` and `evaluate` share."""

import io
import math
from pathlib import Path
from typing import Literal

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import AutoLocator, LogLocator, NullFormatter

from teesched import userfiles
from teesched._core import TeeschedError

FORMATS = (".png", ".svg", ".pdf")
# In every figure of ours, so that no other is overwritten.
MARK = "teesched plot"


def check_path(path: Path) -> None:
    """Raise unless a figure could be saved under this name."""
    if path.suffix.lower() not in FORMATS:
        raise TeeschedError(f"cannot draw {path}; end its name with one of {', '.join(FORMATS)}")
    userfiles.check_replaceable(path, "plot", MARK.encode())


def panels(count: int) -> tuple[Figure, list[Axes]]:
    """Return a figure of `count` panels, three to a row."""
    if not count:
        raise TeeschedError("no platform has a model, so there is nothing to draw; calibrate one")
    columns, rows = min(count, 3), math.ceil(count / 3)
    figure = Figure(figsize=(0.8 + 3.2 * columns, 0.8 + 2.9 * rows), layout="constrained")
    made: list[Axes] = []
    for number in range(count):
        axes = figure.add_subplot(rows, columns, number + 1)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        made.append(axes)
    return figure, made


def log_factors(axes: Axes, which: Literal["x", "y"]) -> None:
    """Make an axis logarithmic, with labels such as 1x, 3x and 10x."""
    axes.set(**{f"{which}scale": "log"})
    axis = axes.xaxis if which == "x" else axes.yaxis
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1, 3)) if high > 4 * low else AutoLocator())
    axis.set_major_formatter("{x:g}x")
    axis.set_minor_formatter(NullFormatter())


def save(figure: Figure, path: Path) -> None:
    """Write the figure, the same from run to run."""
    check_path(path)
    metadata = {
        ".png": {"Software": MARK},
        ".svg": {"Creator": MARK, "Date": None},
        ".pdf": {"Creator": MARK, "CreationDate": None},
    }[path.suffix.lower()]
    picture = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "teesched"}):
        figure.savefig(picture, format=path.suffix[1:].lower(), dpi=100, metadata=metadata)
    userfiles.write(path, picture.getvalue())
