"""The report's charts, as SVG."""

import numpy as np
from matplotlib.axes import Axes

from teesched.registry.compare import Group
from teesched.report.drawing import MEASURED, MODEL, OTHER, render, span, tick

MAX_POINTS = 600


def accuracy(group: Group) -> bytes:
    """Predicted against measured slowdown, for the model and the one before it."""
    shown = _sample(len(group.rows))
    measured, other = group.measured[shown], group.other[shown, 0]
    predicted, low, high = group.candidate[shown].T

    def draw(axes: Axes) -> None:
        ends = span(np.concatenate([measured, predicted, other]))
        axes.plot(ends, ends, color="#202124", linewidth=0.7)
        axes.vlines(measured, low, high, color=MODEL, alpha=0.25, linewidth=1)
        if np.isfinite(other).any():
            axes.scatter(measured, other, 16, OTHER, marker="x", linewidths=0.8, label="previous")
        axes.scatter(measured, predicted, 16, MODEL, linewidths=0, label="this model, 90% interval")
        axes.set(xscale="log", yscale="log", xlim=ends, ylim=ends)
        axes.set(xlabel="measured slowdown", ylabel="predicted slowdown")
        tick(axes.xaxis, ends, "x")
        tick(axes.yaxis, ends, "x")

    return render(draw)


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
        across, up = span(values), span(np.concatenate([measured, predicted]))
        axes.set(xscale="log", yscale="log", xlim=across, ylim=up, xlabel=label, ylabel="slowdown")
        tick(axes.xaxis, across, "", base)
        tick(axes.yaxis, up, "x")

    return render(draw)


def _sample(count: int) -> "np.typing.NDArray[np.intp]":
    return np.linspace(0, count - 1, min(count, MAX_POINTS)).astype(np.intp)
