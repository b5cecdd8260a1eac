"""Predicting from a profile that was recorded in a guest."""

import json
from pathlib import Path

import pytest
from pytest import approx

import teesched

SAMPLE = Path(__file__).parents[1] / "profiler/data/profile-v1-guest.json"


@pytest.fixture
def profile(tmp_path):
    """Writes the sample as an hour of 4 GiB and many waits, with these changes."""

    def write(**changes):
        hour = {"elapsed_s": 3600, "cpu_s": 2000, "system_s": 900, "peak_resident_mib": 4096}
        busy = {"syscalls": 3e8, "voluntary_switches": 6e7}
        guest = {"guest": {"platform": "sev-snp", "tee": "sev-snp", "emulated": False}}
        content = json.loads(SAMPLE.read_text()) | hour | busy | guest | changes
        (tmp_path / "p.json").write_text(json.dumps(content))
        return tmp_path / "p.json"

    return write


def on(platform, profile, **request):
    forecast = teesched.predict(profile, platform=platform, **request)
    return forecast.platforms[0], forecast.decision


def test_the_guest_s_own_slowdown_is_not_counted_twice(profile):
    prediction, decision = on("sev-snp", profile())
    assert prediction.slowdown > 1.1
    assert prediction.total_s - prediction.startup_s == approx(3600, rel=0.005)
    assert 3600 < decision.time_min * 60 - prediction.startup_s < 1.5 * 3600
    other, _ = on("tdx", profile())
    native_s = 3600 / prediction.slowdown
    assert other.total_s - other.startup_s == approx(native_s * other.slowdown, rel=0.005)


def test_a_generous_request_scales_nothing_and_is_kept(profile):
    plain, _ = on("sgx1", profile())
    generous, _ = on("sgx1", profile(), mem="64G", time="24:00:00")
    assert (generous.slowdown, generous.high) == (plain.slowdown, plain.high)
    assert on("sev-snp", profile(), time="24:00:00")[1].time_min > 24 * 60


def test_fewer_cpus_take_longer(profile):
    parallel = profile(cpu_s=8 * 3600, peak_threads=8, machine={"cpus": 8})
    assert on("sev-snp", parallel, cpus=8)[1].time_min < 90
    assert on("sev-snp", parallel, cpus=2)[1].time_min > 4 * 60


@pytest.mark.parametrize("platform", ["sev-snp", "tdx"])
def test_an_array_gets_its_longest_time_whichever_task_had_the_counts(profile, platform):
    busy = {"syscalls": 3e9, "voluntary_switches": 6e8}
    prediction, decision = on(platform, profile(array={"tasks": 2, "succeeded": "1-2"}, **busy))
    assert prediction.total_s - prediction.startup_s == approx(3600 * prediction.slowdown)
    assert decision.time_min >= 1.25 * 60 * prediction.slowdown
