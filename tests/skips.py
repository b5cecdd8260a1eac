"""With --strict-skips a test that skips fails, unless no package could make it run."""

from pathlib import Path

import pytest

SAMPLES = Path(__file__).resolve().parents[2] / "shared/samples"
NO_SAMPLES = f"the third-party samples are not in {SAMPLES}"
ALLOWED = {
    "it needs root",
    "it needs two CPUs",
    "this Slurm was built without PMIx",
    "TEESCHED_TEST_RANKS names no prefix with this program",
    "this kernel has no such control",
    "this kernel runs no 32-bit programs",
    "this node has SEV-SNP",
}

# A sample that is missing from the folder is a failure.
needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason=NO_SAMPLES)


def pytest_addoption(parser):
    parser.addoption("--strict-skips", action="store_true", help="fail a skip that is not listed")


def judged(report, config):
    if report.skipped and not hasattr(report, "wasxfail") and config.getoption("strict_skips"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if reason not in ALLOWED and (reason != NO_SAMPLES or SAMPLES.is_dir()):
            report.outcome = "failed"
            report.longrepr = f"skipped: {reason}; supply that, or list it in tests/skips.py"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return judged((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return judged((yield), collector.config)
