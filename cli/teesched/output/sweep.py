"""How a prediction changes with a job's CPUs or memory."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from teesched.api import Forecast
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
            verdict = decision.platform or ("none" if decision.level == "none" else "refused")
            rows.append((self.tick(value), *(factor(p.slowdown) for p in platforms), verdict))
        return aligned(rows, left=(len(rows[0]) - 1,))

    def plot(self, path: Path) -> None:
        """Draw each platform's slowdown and interval in a panel of its own."""
        from teesched import plots

        values = list(self.forecasts)
        series = zip(*(forecast.platforms for forecast in self.forecasts.values()), strict=True)
        modelled = [each for each in series if each[0].slowdown is not None]
        figure, panels = plots.panels(len(modelled), share=True)
        for axes, each in zip(panels, modelled, strict=True):
            low, point, high = (
                [getattr(p, key) for p in each] for key in ("low", "slowdown", "high")
            )
            axes.fill_between(values, low, high, alpha=0.2, linewidth=0)
            axes.plot(values, point, marker="o", markersize=3)
            axes.set_title(label(each[0]), parse_math=False)
            axes.set_xscale("log", base=2)
            ticks = STEPS[self.axis][:: 3 if self.axis == "mem" else 1]
            axes.set_xticks(ticks, [self.tick(value) for value in ticks])
            plots.log_factors(axes, "y")
        figure.supxlabel("memory" if self.axis == "mem" else "CPUs")
        figure.supylabel("predicted slowdown and 90% interval")
        plots.save(figure, path)
