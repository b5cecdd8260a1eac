"""What every chart has: its colours, its logarithmic axes, and SVG."""

import io
from collections.abc import Callable

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator
from numpy.typing import NDArray

from teesched.report.html import ACCENT

# Blue and orange stay apart under the common kinds of colour blindness.
MODEL, MEASURED, OTHER = ACCENT, "#c8600a", "#80868f"
STYLE = {
    "axes.edgecolor": OTHER,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "grid.color": "#e8eaed",
    "legend.frameon": False,
    "lines.solid_capstyle": "butt",
    "svg.hashsalt": "teesched",
}


def span(values: NDArray[np.float64]) -> tuple[float, float]:
    positive = values[np.isfinite(values) & (values > 0)]
    low, high = float(positive.min()), float(positive.max())
    margin = max(1.05, (high / low) ** 0.05)
    return low / margin, high * margin


def tick(axis: Axis, ends: tuple[float, float], unit: str, base: int = 10) -> None:
    ratio = ends[1] / ends[0]
    if base == 10 and ratio < 5:
        axis.set_major_locator(MaxNLocator(5))
    else:
        steps = (1, 2, 5) if base == 10 and ratio < 300 else (1,)
        axis.set_major_locator(LogLocator(base, steps, numticks=10))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.12g}{unit}"))


def render(draw: Callable[[Axes], None], inches: tuple[float, float] = (3.7, 3.4)) -> bytes:
    with mpl.rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=inches, layout="constrained")
        axes = figure.subplots()
        draw(axes)
        axes.legend(loc="lower left", bbox_to_anchor=(-0.05, 1), ncols=2, handletextpad=0.1)
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return svg.getvalue()
