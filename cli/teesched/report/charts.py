"""The report's charts, as SVG."""

import io
from collections.abc import Callable

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from teesched.registry.compare import Group
from teesched.report.html import ACCENT
from teesched.training.design import Floats

# Blue and orange stay apart under the common kinds of colour blindness.
MODEL, MEASURED, OTHER = ACCENT, "#c8600a", "#80868f"
MAX_POINTS = 600
STYLE = {
    "axes.edgecolor": OTHER,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "grid.color": "#e8eaed",
    "legend.frameon": False,
    "svg.hashsalt": "teesched",
}


def accuracy(group: Group) -> bytes:
    """Predicted against measured slowdown, for the model and the one before it."""
    shown = _sample(len(group.rows))
    measured, other = group.measured[shown], group.other[shown, 0]
    predicted, low, high = group.candidate[shown].T

    def draw(axes: Axes) -> None:
        ends = _span(np.concatenate([measured, predicted, other]))
        axes.plot(ends, ends, color="#202124", linewidth=0.7)
        axes.vlines(measured, low, high, color=MODEL, alpha=0.25, linewidth=1)
        if np.isfinite(other).any():
            axes.scatter(measured, other, 16, OTHER, marker="x", linewidths=0.8, label="previous")
        axes.scatter(measured, predicted, 16, MODEL, linewidths=0, label="this model, 90% interval")
        axes.set(xscale="log", yscale="log", xlim=ends, ylim=ends)
        axes.set(xlabel="measured slowdown", ylabel="predicted slowdown")
        _tick(axes.xaxis, ends, "x")
        _tick(axes.yaxis, ends, "x")

    return _render(draw)


def against(group: Group, column: str, label: str, base: int) -> bytes | None:
    """Slowdown against a column of the rows, or None if no row has it."""
    having = np.array([i for i, row in enumerate(group.rows) if row.get(column, 0) > 0], dtype=int)
    if not having.size:
        return None
    shown = having[_sample(having.size)]
    values = np.array([group.rows[i][column] for i in shown], dtype=float)
    measured, predicted = group.measured[shown], group.candidate[shown, 0]

    def draw(axes: Axes) -> None:
        hollow = {"facecolors": "none", "edgecolors": MEASURED, "linewidths": 1}
        axes.scatter(values, measured, 30, label="measured", **hollow)  # type: ignore[arg-type]
        axes.scatter(values, predicted, 10, MODEL, linewidths=0, label="predicted")
        across, up = _span(values), _span(np.concatenate([measured, predicted]))
        axes.set(xscale="log", yscale="log", xlim=across, ylim=up, xlabel=label, ylabel="slowdown")
        _tick(axes.xaxis, across, "", base)
        _tick(axes.yaxis, up, "x")

    return _render(draw)


def _sample(count: int) -> "np.typing.NDArray[np.intp]":
    return np.linspace(0, count - 1, min(count, MAX_POINTS)).astype(np.intp)


def _span(values: Floats) -> tuple[float, float]:
    positive = values[np.isfinite(values) & (values > 0)]
    low, high = float(positive.min()), float(positive.max())
    margin = max(1.05, (high / low) ** 0.05)
    return low / margin, high * margin


def _tick(axis: Axis, ends: tuple[float, float], unit: str, base: int = 10) -> None:
    ratio = ends[1] / ends[0]
    if base == 10 and ratio < 5:
        axis.set_major_locator(MaxNLocator(5))
    else:
        steps = (1, 2, 5) if base == 10 and ratio < 300 else (1,)
        axis.set_major_locator(LogLocator(base, steps, numticks=10))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}{unit}"))


def _render(draw: Callable[[Axes], None]) -> bytes:
    with mpl.rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(3.7, 3.4), layout="constrained")
        axes = figure.subplots()
        draw(axes)
        axes.legend(loc="lower left", bbox_to_anchor=(-0.05, 1), ncols=2, handletextpad=0.1)
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return svg.getvalue()
