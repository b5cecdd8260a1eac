"""The shipped method's held-out errors on the published rows, against their targets."""

from teesched import training


def main() -> int:
    subsets = [subset for subset in training.evaluate().report()["subsets"] if subset["target"]]
    missed = [subset for subset in subsets if subset["median_error"] > subset["target"]]
    for subset in subsets:
        figures = f"{subset['median_error']:.3f} (target {subset['target']:.2f})"
        print(f"{subset['name']}: {figures}{' MISSED' * (subset in missed)}")
    return int(bool(missed))


if __name__ == "__main__":
    raise SystemExit(main())
