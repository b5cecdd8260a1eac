"""The Python interface to prediction. It imports neither numpy nor scikit-learn."""

import math
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NamedTuple

from teesched import _core, units
from teesched._core import TeeschedError
from teesched.site import load_site

File = str | PathLike[str]
MAX_CPUS = 65_536


class Cause(NamedTuple):
    """A cause of the slowdown, and its share of the overhead."""

    cause: str
    text: str
    share: float


class Note(NamedTuple):
    """A warning, advice or evidence. `kind` is for programs and `text` for people."""

    kind: str
    text: str


class AtSampleSize(NamedTuple):
    """The answer if the job uses no more memory than its sample. `differs` if that matters."""

    mem_mib: float
    slowdown: float
    low: float
    high: float
    differs: bool


class Prediction(NamedTuple):
    """One platform's answer. The figures are None for a custom platform with no model.

    `enclave_evidence` is set for an enclave that meets the level. Its kind is `works`, `named` or
    `not-needed` if the job may go there, and `missing` or `lacks` if it may not.
    `at_sample_size` is set if the other figures are for a sample that was stretched to fill `mem`.
    """

    name: str
    tee: str
    emulated: bool
    slowdown: float | None
    low: float | None
    high: float | None
    startup_s: float | None
    total_s: float | None
    tier: Literal["request", "profile", "probe"] | None
    eligible: bool
    reasons: list[str]
    causes: list[Cause]
    advice: list[Note]
    warnings: list[Note]
    enclave: dict[str, int] | None
    wait_s: float | None = None
    enclave_evidence: Note | None = None
    at_sample_size: AtSampleSize | None = None


class Decision(NamedTuple):
    """What the controller would do. `platform` is None on a refusal and for level `none`.

    `nodes` is the most that the job may get, and `mem_mib` is that of the busiest.
    """

    platform: str | None
    level: str
    time_min: int | None
    mem_mib: int | None
    message: str
    why: str | None = None
    nodes: int | None = None


class Forecast(NamedTuple):
    """Every platform's prediction, the decision, and the version of the model behind them."""

    platforms: list[Prediction]
    decision: Decision
    model: str

    def to_json(self) -> dict[str, Any]:
        """Return what `teesched predict --json` prints."""
        lists, optional = ("causes", "advice", "warnings"), ("enclave_evidence", "at_sample_size")
        platforms = [
            p._asdict()
            | {key: [item._asdict() for item in getattr(p, key)] for key in lists}
            | {key: getattr(p, key) and getattr(p, key)._asdict() for key in optional}
            for p in self.platforms
        ]
        return {"platforms": platforms, "decision": self.decision._asdict(), "model": self.model}


class Interval(NamedTuple):
    """A slowdown and the ends of its 90% interval."""

    predicted: float
    low: float
    high: float


def predict(
    profile: File | None = None,
    *,
    mem: str | int | None = None,
    cpus: int | None = None,
    time: str | float | None = None,
    level: str | None = None,
    platform: str | None = None,
    max_slowdown: float | None = None,
    config: File | None = None,
    account: str | None = None,
    partition: str | None = None,
    ports: int | str | None = None,
    bundle: File | None = None,
    signal: int | str | None = None,
    script: File | None = None,
    nodes: int | None = None,
    ntasks_per_node: int | None = None,
) -> Forecast:
    """Predict a job on each of the site's platforms, or on one, and decide as sbatch would.

    `mem` is MiB and `time` is seconds; as text, each is read as Slurm reads it. Without
    `cpus`, the job has as many as its profile used. `ports` is one port, or several with commas.
    `script` is a batch script, whose `#SBATCH` lines give what the other arguments leave out. With
    it, `cpus` is for each task. `bundle` is what `teesched seal` wrote: its lines and sizes count,
    and the job is at level `sealed`. A job that asks for no level is `confidential`.
    With `nodes`, `mem` is for each node. `cpus` is too, or for each of its `ntasks_per_node`.
    `signal` is a number, or a value for sbatch's `--signal`.
    The site's minimum levels and access lists apply as they would to the calling user.
    """
    mem_mib = units.parse_memory(str(mem)) if mem is not None else None
    time_s = units.parse_time(time) if isinstance(time, str) else time
    if time_s is not None and not time_s > 0:
        raise TeeschedError(f"a time of {time_s} s is not possible; give a positive one")
    if cpus is not None and not 1 <= cpus <= MAX_CPUS:
        raise TeeschedError(f"{cpus} CPUs are not possible; give 1 to {MAX_CPUS}")
    for count, what in ((nodes, "nodes"), (ntasks_per_node, "tasks on a node")):
        if count is not None and not 1 <= count <= MAX_CPUS:
            raise TeeschedError(f"{count} {what} are not possible; give 1 to {MAX_CPUS}")
    if max_slowdown is not None and not math.isfinite(max_slowdown):
        raise TeeschedError(f"{max_slowdown} is not a ceiling; give a number such as 1.5")
    question = {
        "level": level,
        "mem_mib": mem_mib,
        "cpus": cpus,
        "nodes": nodes,
        "tasks_per_node": ntasks_per_node,
        "time_s": time_s,
        "max_slowdown": max_slowdown,
        "platform": platform,
        "account": account,
        "partition": partition,
        "ports": None if ports is None else str(ports),
        "bundle": None if bundle is None else str(bundle),
        "signal": None if signal is None else units.printable(str(signal)),
        "script": None if script is None else str(script),
    }
    platforms, decision, model = _core.decide(question, profile, config)
    for entry in platforms:
        entry["causes"] = [Cause(**cause) for cause in entry["causes"]]
        entry |= {key: [Note(*note) for note in entry[key]] for key in ("advice", "warnings")}
        entry["enclave_evidence"] = entry["enclave_evidence"] and Note(*entry["enclave_evidence"])
        entry["at_sample_size"] = (other := entry["at_sample_size"]) and AtSampleSize(**other)
    return Forecast([Prediction(**entry) for entry in platforms], Decision(**decision), model)


def predict_table(
    rows: Iterable[Mapping[str, Any]], config: File | None = None
) -> list[Interval | None]:
    """Predict rows in the measurements schema, such as `{"tee": "sgx1", "resident_mib": 500}`.

    A row gets None if its platform has no model.
    """
    from teesched.table import checked, predictions

    values = predictions(_core.Model.live(config), map(checked, rows))
    found = (Interval(*values[i : i + 3]) for i in range(0, len(values), 3))
    return [None if math.isnan(interval.predicted) else interval for interval in found]


def columns(profile: File, platform: str, config: File | None = None) -> dict[str, Any]:
    """Return the columns of a measurements row that a profile and a site's platform fill."""
    from teesched.table import platform_columns

    settings = load_site(None if config is None else Path(config)).platform(platform)
    # The row stands for this very run, whose time includes any wait for clients.
    signals, _ = _core.signals(_core.load_profile(profile) | {"listens": False}, settings)
    measured = {key: value for key, value in signals.items() if value is not None}
    return {"platform": platform, **platform_columns(settings), **measured}
