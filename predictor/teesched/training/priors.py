"""What each cause costs before any row is seen. models/measurements/UNIT-COSTS.md has the sources.

A cost is extra seconds per unit of the cause. One that is absent is zero and is never fitted.
Round figures such as 0.05 claim only that a cause is small; the fit moves them freely.
"""

from typing import Any

Costs = dict[str, float]

_ENCLAVE: Costs = {
    "base": 0.02,
    "paging": 256 * 40_000 / 3e9,  # per MiB: 40,000 cycles for each page, at 3 GHz
    "paging-assumed": 5.0,
    "calls": 4e-6,  # 2 to 7 us to leave the enclave and return
    "contended-calls": 2e-7,
    "calls-assumed": 0.1,
    "switches": 8e-6,  # a futex call on each side
    "growth": 12e-6,  # per page added by EDMM
    "growth-assumed": 0.2,  # Gramine runs up to 58% longer with EDMM
    "forks": 0.25,  # about 1,000 times a native fork
    "io": 3e-4,  # per MiB: half the cost of a sealed write
    "store-bypass": 1.0,  # the probe measures the same mitigation
    "serial-loads": 5 / 3e9,  # a load from the first-level cache takes 5 cycles
    "store-bypass-assumed": 0.05,
    "random-access": 1e-8,
    "tlb-misses": 1e-9,
    "memory-assumed": 0.05,
    "remote": 0.1,
}

_VM: Costs = {
    "base": 0.01,
    "virtualisation": 0.02,  # a plain VM against bare metal
    "calls": 2e-8,  # UnixBench's call of about 100 ns takes 1.17 times as long under SNP
    "switches": 5e-6,
    "contended-switches": 5e-7,
    "polled-switches": 1e-6,
    "idle-threads": 0.05,
    "faults": 3e-7,
    "forks": 1e-4,  # UnixBench's process creation takes 1.36 times as long under SNP
    "io": 1e-4,  # per MiB: one more copy, through the buffer that the host can read
    "random-access": 1e-9,
    "tlb-misses": 1e-9,
    "memory-assumed": 0.02,
    "numa": 0.5,
    "numa-assumed": 0.5,
}

PUBLISHED: dict[str, Costs] = {
    "sgx1": _ENCLAVE | {"calls-assumed": 0.0},  # held-out rows are predicted better without it
    "sgx2": _ENCLAVE,
    "sev": _VM,
    "sev-snp": _VM | {"switches": 16e-6},  # the extra latency of a local ping
    "tdx": _VM | {"switches": 31e-6},
    "vm": _VM,
}

# The standard deviation of the log of a cost. Published unit costs differ by about a factor of
# two, and the probe is the cost itself. A figure that is not listed is a guess.
# Only one machine's rows show the cost of paging, so its citation is held more firmly.
_MEASURED = ("calls", "switches", "growth", "forks", "io", "serial-loads", "virtualisation")
PUBLISHED_UNCERTAINTY: Costs = dict.fromkeys(_MEASURED, 0.7) | {"paging": 0.2, "store-bypass": 0.03}
GUESS_UNCERTAINTY = 2.5

# For a custom or emulated platform, of which nothing is known: any cause may matter.
UNKNOWN: Costs = (
    dict.fromkeys(["base", "calls-assumed", "store-bypass", "store-bypass-assumed"], 0.05)
    | dict.fromkeys(["waits-assumed", "memory-assumed", "paging-assumed", "idle-threads"], 0.01)
    | {"calls": 1e-6, "contended-calls": 1e-7, "switches": 1e-6, "faults": 1e-7, "forks": 1e-4}
    | {"io": 1e-5, "paging": 1e-6, "random-access": 1e-10, "tlb-misses": 1e-10}
    | {"serial-loads": 1e-10, "polled-switches": 1e-6}
)

# Causes that no row of one TEE shows take their cost from the nearest TEE that has rows.
BORROWED_CAUSES = {
    "sgx2": ("sgx1", ("paging", "paging-assumed")),
    "sev-snp": ("sev", ("numa", "numa-assumed")),
    "tdx": ("sev", ("numa", "numa-assumed")),
}
BORROWED_TEES = {"sev-es": "sev"}
BORROWED_WIDENING = 2.0

# The ends of an interval before any error is seen. A counted cause may cost three times what is
# predicted, or a third, and a cause that is only assumed five times. Paging that is assumed from a
# size spans ten times either way in Akram et al. Hidden costs are shares of the native time.
_CAUSES = dict.fromkeys(["steady", "paging", "memory", "numa", "kernel"], 2.0) | {
    "store-bypass": 0.3,
    "indirect": 4.0,
    "assumed": 4.0,
    "paging-assumed": 9.0,
}
_HIDDEN = {
    "always": (0.05, 0.1),
    "unmeasured": (0.025, 0.1),
    "uncounted": (0.025, 0.1),
    "runtime": (0.025, 0.3),  # libsvm loses nothing under Gramine, and 1.4 to 2.1x under SCONE
    "unknown-calls": (0.025, 2.0),
    "waiting": (0.05, 0.3),
    "threads": (0.1, 0.3),
    "crowding": (0.2, 1.0),
}
SPREAD = {
    end: _CAUSES | {doubt: figures[i] for doubt, figures in _HIDDEN.items()}
    for i, end in enumerate(("below", "above"))
}


def _startup(fixed_s: float, s_per_gib: float, per_enclave: bool = False) -> dict[str, Any]:
    return {"fixed_s": fixed_s, "s_per_gib": s_per_gib, "per_enclave": per_enclave}


STARTUP = {
    "sgx1": _startup(0.5, 8.9, per_enclave=True),  # Gramine's start; building 8 GB in 70.9 s
    "sgx2": _startup(0.5, 2.0, per_enclave=True),  # building 10 GB in 18.64 s
    "sev": _startup(9.2, 0.55),  # one SNP boot; 22 s more for 40 GB more under SEV
    "sev-snp": _startup(9.2, 0.55),
    "tdx": _startup(9.2, 1.3),  # about 50 s for 32 GiB
    "vm": _startup(9.2, 0.0),
    "custom": _startup(0.0, 0.0),
}
