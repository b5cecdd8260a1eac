"""The shipped method's held-out scores on the published rows, against their targets."""

from collections.abc import Iterator
from typing import Any

from teesched import training

# The share of the request's log error that a profile is to remove in an enclave.
ENCLAVE_GAIN = 1 / 3


def targets(report: dict[str, Any]) -> Iterator[tuple[str, float, float]]:
    """Yield a name, a score and the most that it should be."""
    yield "share of rows outside their interval", 1 - report["all"]["coverage"], 0.13
    yield "median width", report["all"]["median_width"], 2.2
    yield "the same, paging with no profile", report["paging_without_profile"]["median_width"], 200
    yield "share of time limits that are too short", report["limits"]["too_short"], 0.05
    yield "median excess of the others", report["limits"]["median_excess"], 1.8
    choice = report["choice"]
    yield "mean cost of the choice", choice["mean_cost"], choice["fixed_order_mean_cost"]
    for subset in report["subsets"]:
        if subset["target"]:
            yield subset["name"], subset["median_error"], subset["target"]
    for score in report["tiers"]:
        if score["tier"] == "profile":
            if score["tee"].startswith("sgx"):
                most = score["request_only"] ** (1 - ENCLAVE_GAIN)
            else:
                most = min(score["request_only"], score["constant"])
            yield f"{score['tee']} with a profile", score["median_error"], most


def main() -> int:
    scores = list(targets(training.evaluate().report()))
    for name, error, most in scores:
        print(f"{name}: {error:.3f} (target {most:.3f}){' MISSED' * (error > most)}")
    return int(any(error > most for _, error, most in scores))


if __name__ == "__main__":
    raise SystemExit(main())
