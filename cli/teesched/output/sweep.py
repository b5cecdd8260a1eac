"""How a prediction changes with a job's CPUs or memory."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from teesched.api import Decision, Forecast
from teesched.output.display import aligned, factor, label
from teesched.units import show_memory

STEPS = {"cpus": [1 << n for n in range(8)], "mem": [32 << n for n in range(14)]}


class Sweep(NamedTuple):
    """Forecasts by the number of CPUs, or by memory in MiB."""

    axis: str
    forecasts: dict[int, Forecast]

    @classmethod
    def over(cls, axis: str, own: int | None, forecast: Callable[[int], Forecast]) -> "Sweep":
        """Forecast at powers of two, and at the job's `own` value."""
        values = sorted({*STEPS[axis], *([own] if own else [])})
        return cls(axis, {value: forecast(value) for value in values})

    def tick(self, value: int) -> str:
        return show_memory(value) if self.axis == "mem" else str(value)

    def text(self) -> str:
        first = next(iter(self.forecasts.values()))
        rows = [(self.axis, *map(label, first.platforms), "decision")]
        for value, (platforms, decision, _) in self.forecasts.items():
            slowdowns = (factor(p.slowdown) for p in platforms)
            rows.append((self.tick(value), *slowdowns, _verdict(decision)))
        return aligned(rows, left=(len(rows[0]) - 1,))

    def plot(self, path: Path, own: float, job: Forecast) -> None:
        """Draw every platform on one chart, and mark the `job`, which lies at `own`."""
        from teesched import plots

        values, chosen = list(self.forecasts), job.decision.platform
        modelled = [(i, p) for i, p in enumerate(job.platforms) if p.slowdown is not None]
        figure, (axes,) = plots.panels(min(1, len(modelled)))
        figure.set_size_inches(9, 4.8)
        for i, p in sorted(modelled, key=lambda each: -(each[1].slowdown or 0)):
            low, point, high = (
                [getattr(forecast.platforms[i], key) for forecast in self.forecasts.values()]
                for key in ("low", "slowdown", "high")
            )
            verdict = ", chosen" if p.name == chosen else "" if p.eligible else ", ruled out"
            name = f"{label(p)}: {factor(p.slowdown)}x{verdict}".replace("$", r"\$")
            line, width = "-" if p.eligible else ":", 3 if p.name == chosen else 1.3
            axes.plot(values, point, line, color=f"C{i}", linewidth=width, label=name)
            size = 110 if p.name == chosen else 20
            axes.scatter([own], [p.slowdown or 1], size, f"C{i}", edgecolors="black", zorder=3)
            if p.name == chosen or len(modelled) == 1:
                band: dict[str, Any] = {"color": f"C{i}", "alpha": 0.15, "linewidth": 0}
                axes.fill_between(values, low, high, label="its 90% interval", **band)
        axes.axvline(own, color="0.3", linewidth=0.8, linestyle="--")
        axes.set_xscale("log", base=2)
        ticks = STEPS[self.axis][:: 2 if self.axis == "mem" else 1]
        axes.set_xticks(ticks, [self.tick(value) for value in ticks])
        plots.log_factors(axes, "y")
        axes.set(xlabel="memory" if self.axis == "mem" else "CPUs", ylabel="predicted slowdown")
        size_text = self.tick(round(own)) + ("" if self.axis == "mem" else " CPU" + "s" * (own > 1))
        outcome = f"goes to {chosen}" if chosen else _verdict(job.decision)
        axes.set_title(f"This job, at {size_text}: {outcome}", parse_math=False)
        figure.legend(loc="outside right upper", title="at the dashed line", frameon=False)
        plots.save(figure, path)


def _verdict(decision: Decision) -> str:
    return decision.platform or ("none" if decision.level == "none" else "refused")
