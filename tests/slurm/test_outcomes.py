"""The figures that `stats` and `report` take from finished jobs."""

import pytest

from teesched.jobs import outcomes, receipts, records, search


def job(user, state="COMPLETED", elapsed_s=500, mem_mib=2048, startup_s=10, peak_mib=900):
    decision = {"platform": "snp", "emulated": False, "startup_s": 12}
    receipt = {
        "step_id": None,
        "decision": {"mem_mib": mem_mib, "native_mem_mib": 1000},
        "startup_s": startup_s,
        "usage": {"peak_memory_mib": peak_mib, "out_of_memory": peak_mib >= 1000},
    }
    return records.Job("1", "1", user, None, state, 0, 1, elapsed_s, 600, decision, receipt)


@pytest.fixture
def summed(monkeypatch):
    monkeypatch.setattr(receipts, "of_job", lambda job, _: iter([(None, job.name)]))
    return lambda *jobs: outcomes.of(search.Found("c", "accounting", list(jobs)))


def test_limits_that_were_hit_or_hardly_used_are_counted(summed):
    (row,) = summed(
        job("a"),
        job("a", "TIMEOUT", 600),
        job("a", elapsed_s=50, peak_mib=50),
        job("a", "FAILED", elapsed_s=5, peak_mib=1000),
        job("a", "CANCELLED"),
    ).limits
    assert row == {"platform": "snp", "emulated": False, "jobs": 4, "receipts": 4} | dict.fromkeys(
        ("timed_out", "generous_time", "out_of_memory", "generous_memory"), 1
    )


def test_a_job_without_a_time_limit_was_not_given_too_much(summed):
    (row,) = summed(job("a")._replace(limit_s=None)).limits
    assert (row["jobs"], row["generous_time"]) == (1, 0)


def test_one_user_s_receipts_do_not_outweigh_the_others(summed):
    forged = [job("c", startup_s=9999)] * 50
    small, large = summed(job("a"), job("b"), *forged, job("a", mem_mib=2049, startup_s=30)).startup
    assert (small["up_to_gib"], small["median_s"], small["users"]) == (2, 10, 3)
    assert (large["up_to_gib"], large["median_s"]) == (4, 30)
