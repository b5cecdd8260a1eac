"""Turning a finished case into a row of the measurements schema."""

from pathlib import Path
from statistics import median

import teesched
from teesched.calibration.case import Case
from teesched.calibration.workdir import WorkDir
from teesched.registry.drift import versions
from teesched.site import Platform
from teesched.system import state
from teesched.table import Row, platform_columns

TIMES = {"native_cpu_s", "native_system_s", "native_ssbd_s"}


def row(config: Path | None, platform: Platform, case: Case, work: WorkDir, task: int) -> Row:
    """Return the case's row. `platform` is as it was when the run began."""
    pairs, (ended, node) = work.pairs(task), work.stamp(task)
    result: Row = {"study": "site", "platform": platform["name"]}
    result |= {"workload": case.workload, "family": case.family, "variant": case.variant}
    if case.kind == "startup":
        startup_s = median(pair.launch_s for pair in pairs)
        result |= {"threads": case.threads, "mem_mib": case.mem_mib, "startup_s": startup_s}
    else:
        native_s = median(pair.native_s for pair in pairs)
        tee_s = median(pair.platform_s - pair.overhead_s for pair in pairs)
        if min(native_s, tee_s) <= 0:
            raise ValueError("the run is too short to tell from start-up; give it more work")
        result |= teesched.columns(work.profile(task), platform["name"], config)
        # The profile is one more run of the same work. Its shares of the time carry over.
        for key in result.keys() & TIMES:
            result[key] *= native_s / result["native_s"]
        result |= {"native_s": native_s, "tee_s": tee_s, "slowdown": tee_s / native_s}
        # A short run can end before the profiler has seen its threads.
        result["threads"] = result["native_threads"] = max(case.threads, result.get("threads", 1))
    result |= platform_columns(platform)
    result |= {"repeats": len(pairs), "baseline": "bare-metal"}
    result |= {"node": node, "measured_at": state.timestamp(ended)}
    return result | versions(platform, work.detected(task))


def summary(result: Row) -> str:
    if "slowdown" in result:
        return f"{result['slowdown']:.2f}x"
    return f"starts in {result['startup_s']:.3g} s"
