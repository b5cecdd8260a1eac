"""Joining our profiles to published rows. models/profiles/README.md describes the method."""

import csv
import math
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np

from teesched import _core
from teesched.table import SCALE, Row

Pair = dict[str, str]

# No file's heading reads as this key.
FITTED_AS = "fitted as"

# A profile this much over a whole number of busy CPUs still counts as using that many.
_SPARE_CPU = 0.1
_CURVES = ("page_misses", "line_misses")
# The whole numbers of a profile that do not add up over a run.
_NOT_TOTALS = ("format", "exit_code", "peak_threads", "peak_processes")


class References:
    """The profiles of a folder, and its list of the rows that each stands for."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pairs: dict[tuple[str, str, str], list[Pair]] = defaultdict(list)
        with (folder / "pairs.csv").open(newline="") as file:
            for pair in csv.DictReader(file):
                self._pairs[pair["study"], pair["workload"], pair["variant"]].append(pair)

    def join(self, row: Row) -> Row:
        """Return the row with the signals and the name of its profile, if it has one.

        The signals have the profile's own rates, as a user's do. `FITTED_AS` holds the row that
        costs are fitted to.
        """
        threads = str(int(row.get("threads", 1)))
        for pair in self._pairs[row["study"], row["workload"], row.get("variant", "")]:
            if pair["tee"] in ("", row["tee"]) and pair["threads"] in ("", threads):
                profile = _timed_region(self._folder, pair["profile"], pair["setup"])
                own = _with_signals(row, profile, pair)
                times = float(pair["times"] or 0)
                fitted = _with_signals(row, profile, pair, times) if times else own
                # The cost of a page miss cannot be told from the count of another input.
                stand_in = bool(pair["stand_in"])
                if stand_in and row["tee"] == "sgx1":
                    fitted = row | {"resident_mib": own["resident_mib"]}
                return own | {"reference": pair["profile"], "stand_in": stand_in, FITTED_AS: fitted}
        return row


@cache
def _timed_region(folder: Path, name: str, setup_name: str) -> Row:
    profile = _core.load_profile(folder / f"{name}.json")
    if not setup_name:
        return profile
    return without_setup(profile, _core.load_profile(folder / f"{setup_name}.json"))


def without_setup(profile: Row, setup: Row) -> Row:
    """Subtract a run that stopped where the study starts its clock."""
    totals = [key for key, value in profile.items() if type(value) is int]
    region = dict(profile)
    for key in set(totals).difference(_NOT_TOTALS):
        region[key] = max(profile[key] - setup[key], 0)
    for key in filter(profile.get, _CURVES):
        sizes, misses = np.transpose(profile[key])
        setup_sizes, setup_misses = np.transpose(setup[key])
        before = np.interp(sizes, setup_sizes, setup_misses, right=0)
        region[key] = np.column_stack([sizes, np.maximum(misses - before, 0)]).tolist()
    # The time of the set-up's page faults varies between runs by more than a short region takes.
    # So the region gets its share of the run's time in the kernel, by how often it entered it.
    entries = [run["syscalls"] + run["minor_faults"] for run in (region, profile)]
    system_s = profile["system_s"] * entries[0] / entries[1]
    user_s = [run["cpu_s"] - run["system_s"] for run in (profile, setup)]
    idle_s = [run["unloaded_s"] - run["cpu_s"] for run in (profile, setup)]
    cpu_s = user_s[0] - user_s[1] + system_s
    unloaded_s = cpu_s + idle_s[0] - idle_s[1]
    if min(cpu_s, unloaded_s) <= 0:
        raise ValueError(
            f"the set-up of {profile['program']} took all of its run; profile it again"
        )
    return region | {"system_s": system_s, "cpu_s": cpu_s, "unloaded_s": unloaded_s}


def _with_signals(row: Row, profile: Row, pair: Pair, times: float = 0) -> Row:
    """Scale the profile to the row's size, threads and time, as a user's would be.

    With `times`, the study's work over the profile's, the counts are spread over the study's own
    native time. That takes the speed of our machine, and the guess at scaling, out of a unit cost.
    """
    threads = int(row.get("threads", 1))
    busy = profile["cpu_s"] / profile["unloaded_s"]
    at_once = min(threads, max(1, math.ceil(busy - _SPARE_CPU)))
    busy_share = row.get("native_cpu_util_pct", 100 * min(1.0, busy / at_once)) / 100
    native_s = float(pair["native_s"]) if pair["native_s"] else row.get("native_s")
    cpu_s, own_threads = profile["cpu_s"], threads if pair["shows_waits"] else 1
    if times and native_s:
        cpu_s, own_threads = native_s * threads * busy_share / times, threads
    on_their_machine = profile | {
        "unloaded_s": cpu_s / busy_share / own_threads,
        "cpu_s": cpu_s,
        "system_s": profile["system_s"] * cpu_s / profile["cpu_s"],
        "machine": {"cpus": own_threads},
        "peak_threads": own_threads + profile["peak_processes"],
        "listens": False,
    }
    platform = {"epc_mib": int(row["epc_mib"])} if "epc_mib" in row else {}
    platform |= {"llc_mib": row["llc_mib"]} if "llc_mib" in row else {}
    mem_mib = float(pair["mem_mib"]) if pair["mem_mib"] else None
    scaled, scale = _core.signals(
        on_their_machine, {"tee": _kind(row), **platform}, mem_mib, threads, native_s
    )
    scaled["native_threads"] = threads if pair["shows_waits"] else 1
    joined = {key: value for key, value in scaled.items() if value is not None} | row
    joined[SCALE] = scale
    if row.get("resident_basis") == "derived-from-input-size":
        joined["resident_mib"] = max(row["resident_mib"], scaled["resident_mib"])
    return joined


def _kind(row: Row) -> str:
    """Return the row's TEE as a site file names it. An ordinary VM has no name there."""
    return "custom" if row["tee"] == "vm" else str(row["tee"])
