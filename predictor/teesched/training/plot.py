"""Predicted against measured, for the model card."""

from pathlib import Path

import numpy as np

from teesched import plots
from teesched.training.design import TIERS
from teesched.training.scores import TEES, Evaluation


def draw(evaluation: Evaluation, path: Path) -> None:
    """Draw each TEE's held-out predictions and intervals, marked by tier of evidence."""
    figure, panels = plots.panels(len(TEES))
    handles = {}
    for axes, tee in zip(panels, TEES, strict=True):
        own = np.array([row["tee"] == tee for row in evaluation.rows])
        for tier, (name, marker) in enumerate(zip(TIERS, "os^", strict=True)):
            chosen = own & (evaluation.tier == tier)
            measured, (point, low, high) = (
                evaluation.measured[chosen],
                evaluation.predicted[-1][chosen].T,
            )
            axes.vlines(measured, low, high, color=f"C{tier}", alpha=0.15, linewidth=0.8)
            handles[name] = axes.scatter(measured, point, 12, f"C{tier}", marker=marker, alpha=0.8)
        limits = (0.55, max(3.3, 1.6 * float(evaluation.measured[own].max())))
        axes.plot(limits, limits, color="0.3", linewidth=0.8)
        axes.set(title=f"{tee}, {own.sum()} rows", xlim=limits, ylim=limits)
        plots.log_factors(axes, "x")
        plots.log_factors(axes, "y")
    figure.legend(
        handles.values(), handles, title="evidence", loc="center", bbox_to_anchor=(0.85, 0.28)
    )
    figure.supxlabel("measured slowdown")
    figure.supylabel("predicted with its family held out, and 90% interval")
    plots.save(figure, path)
