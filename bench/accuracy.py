"""The shipped method's held-out errors on the published rows, against their targets."""

from collections.abc import Iterator
from typing import Any

from teesched import training

# The share of the request's log error that a profile is to remove in an enclave.
ENCLAVE_GAIN = 1 / 3


def targets(report: dict[str, Any]) -> Iterator[tuple[str, float, float]]:
    """Yield a name, a median error and the most that it should be."""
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
