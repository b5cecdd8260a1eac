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
    ended, node = work.stamp(task)
    result: Row = {"study": "site", "platform": platform["name"]}
    result |= {"workload": case.workload, "family": case.family, "variant": case.variant}
    pairs = [] if case.kind == "link" else work.pairs(task)
    result["repeats"] = len(pairs)
    if case.kind == "link":
        result |= _link(work, task)
    elif case.kind == "startup":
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
    result |= {"baseline": "bare-metal", "node": node, "measured_at": state.timestamp(ended)}
    return result | versions(platform, work.detected(task))


def _link(work: WorkDir, task: int) -> Row:
    result: Row = {"native_rdma": work.has_rdma(task)}
    for side, prefix in (("inside", "link"), ("native", "native")):
        trips, gbits = zip(*work.link(task, side), strict=True)
        result |= {f"{prefix}_round_trip_s": median(trips), f"{prefix}_gbit": median(gbits)}
    return result | {"repeats": len(trips)}


def summary(result: Row) -> str:
    if "link_gbit" in result:
        inside, native = (
            f"{result[f'{side}_round_trip_s'] * 1e3:.3g} ms and {result[f'{side}_gbit']:.3g} Gbit/s"
            for side in ("link", "native")
        )
        return f"{inside}{' (emulated)' * bool(result.get('emulated'))}; native TCP {native}"
    if "slowdown" in result:
        return f"{result['slowdown']:.2f}x"
    return f"starts in {result['startup_s']:.3g} s"
