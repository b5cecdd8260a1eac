"""Fitting a site's own rows. The rows here are synthetic, with known costs."""

import json

import numpy as np
import pytest

from teesched import training

TRACED = {"platform": "traced", "tee": "custom", "emulated": True}


def traced(count, families, seed=0):
    """Rows of a platform that adds 20 us to each system call and 2 ms to each fork."""
    rng = np.random.default_rng(seed)
    rows = []
    for i in range(count):
        calls, forks, mib = (
            10 ** rng.uniform(1, 6.4),
            10 ** rng.uniform(-1, 2.7),
            rng.uniform(1, 900),
        )
        slowdown = (1 + 20e-6 * calls + 2e-3 * forks) * rng.lognormal(0, 0.03)
        run = {
            "native_s": 1.0,
            "native_syscalls": calls,
            "native_forks": forks,
            "resident_mib": mib,
        }
        rows.append(TRACED | run | {"family": f"f{seed}-{i % families}", "slowdown": slowdown})
    return rows


def slow_sev(count, **columns):
    return [{"tee": "sev", "family": f"f{i % 5}", "slowdown": 3.0, **columns} for i in range(count)]


def predicted(model, **row):
    return training.predict_rows(model, [row])[0, 0]


def test_costs_that_add_up_are_recovered_beyond_the_rows_seen():
    seen = [row for row in traced(80, 6) if row["slowdown"] < 10]
    unseen = traced(200, 6, seed=1)
    point, low, high = training.predict_rows(training.fit(seen), unseen).T
    measured = np.array([row["slowdown"] for row in unseen])
    assert measured.max() > 40 and training.error_factor(point, measured).max() < 1.25
    assert np.mean((low <= measured) & (measured <= high)) > 0.85
    assert np.median(high / low) < 1.5


def test_a_held_out_family_has_no_say_in_its_prediction():
    rows = traced(24, 4)
    changed = [row | {"slowdown": 500.0} if row["family"] == "f0-0" else row for row in rows]
    before, after = training.held_out(rows), training.held_out(changed)
    np.testing.assert_array_equal(before[::4], after[::4])
    assert not np.array_equal(before[1::4], after[1::4])
    assert np.isnan(training.held_out(rows[:1])).all()


def test_site_rows_win_as_they_grow():
    one, few, many = (predicted(training.fit(slow_sev(n)), tee="sev") for n in (1, 3, 100))
    assert one < 1.3 < few < 2.5 and many == pytest.approx(3.0, rel=0.05)


def test_plain_timings_hold_for_a_job_with_a_profile():
    model = training.fit(slow_sev(10, **TRACED))
    evidence = {"native_s": 1.0, "native_syscalls": 10.0, "native_ssbd_slowdown": 1.0}
    assert predicted(model, **TRACED, **evidence) == pytest.approx(3.0, rel=0.02)


def test_emulated_rows_never_reach_a_real_tee():
    model = training.fit(slow_sev(10, platform="sev", emulated=True))
    assert json.loads(model)["tees"] == json.loads(training.SHIPPED.read_text())["tees"]
    assert predicted(model, tee="sev", platform="sev", emulated=True) == pytest.approx(3, rel=0.02)
    assert predicted(model, tee="sev", platform="sev") < 1.1


def test_start_up_is_fitted_apart():
    boots = [
        TRACED | {"family": "startup", "mem_mib": gib * 1024, "startup_s": 2 + 0.5 * gib}
        for gib in (1, 2, 8)
    ]
    assert json.loads(training.fit(boots))["platforms"] == []
    (entry,) = json.loads(training.fit(boots + traced(3, 1)))["platforms"]
    assert entry["fit"]["startup"] == {"fixed_s": 2, "s_per_gib": 0.5, "per_enclave": False}


def test_the_constant_is_the_median_of_the_other_families():
    rows = traced(41, 7) + traced(30, 1, seed=1)
    expected = [
        np.median([r["slowdown"] for r in rows if r["family"] != o["family"]]) for o in rows
    ]
    np.testing.assert_allclose(training.constant(rows), expected)
