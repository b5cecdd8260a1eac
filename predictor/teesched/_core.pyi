from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Self, TypeAlias, final

_File: TypeAlias = str | PathLike[str]

__version__: str
LEVEL_VARIABLES: list[str]
SURVEY_COLUMNS: str

class TeeschedError(ValueError): ...

@final
class Rows:
    """Rows of measurements. Arrays are the bytes of doubles, row by row; tiers count from 0."""

    def __new__(cls) -> Self: ...
    def extend(self, rows: Sequence[Mapping[str, Any]]) -> None: ...
    def take(self, indices: Sequence[int]) -> Rows: ...
    def have(self, tier: int) -> list[bool]: ...
    def features(self, tier: int) -> bytes:
        """Return the strength of each of `causes()`, then the threads and memory features."""
    def hidden(self, tier: int) -> bytes:
        """Return, for each of `doubts()`, how far a row may have a cost that no cause shows."""
    def counted(self) -> list[bool]:
        """Return whether each row has any of the probe's counts."""
    def paper_features(self) -> bytes:
        """Return the five features of Akram et al., with NaN for what was not measured."""

@final
class Model:
    """A checked model file."""

    def __new__(cls, text: str) -> Self: ...
    @staticmethod
    def live(config: _File | None = None) -> Model:
        """Return the site's promoted model, else the shipped one."""
    @property
    def version(self) -> str: ...
    def predict_rows(self, rows: Rows, tier: int = 2) -> bytes:
        """Return predicted, low and high from at most `tier`; NaN where there is no fit."""

@final
class Receipts:
    """The receipts that are now in a folder: by default, the caller's own."""

    def __new__(cls, folder: _File | None = None) -> Self: ...
    def of_job(self, job: str, cluster: str | None = None) -> list[Path]:
        """Return those of `JOBID[.STEP[.TASK]]`, the batch script's first."""

@final
class Survey:
    """What each TEE would cost the jobs in sacct's output, which is read a piece at a time."""

    def __new__(cls, selection: Mapping[str, object], config: _File | None) -> Self: ...
    def read(self, piece: bytes) -> None: ...
    def finish(self) -> Any: ...

def array_indices(text: str) -> list[int] | None: ...
def causes() -> list[str]: ...
def check_load(path: _File) -> bool:
    """Return whether a snapshot of the queue is fresh, or raise if routing cannot read it."""

def check_trusted(path: _File, admin: int) -> None:
    """Raise unless only root and `admin` can change `path`."""

def choose(predictions: Sequence[tuple[str, Sequence[float]]]) -> str | None:
    """Return the TEE that routing takes, by each one's slowdown and interval alone."""

def decide(
    question: Mapping[str, object], profile: _File | None, config: _File | None
) -> tuple[list[dict[str, Any]], dict[str, Any], str]:
    """Return each platform's answer, the decision, and the model's version."""

def doubts() -> list[tuple[str, list[str]]]:
    """Return each part of an interval's width, with the causes that it is for."""

def gres_total(listed: str, name: str) -> int: ...
def group_exists(name: str) -> bool: ...
def hostnames(list: str) -> list[str] | None: ...
def label(name: str, emulated: bool) -> str:
    """Return a platform's name as messages give it: an emulated one always says so."""

def load_profile(path: _File) -> dict[str, Any]: ...
def load_site(config: _File | None) -> tuple[str | None, str, str, bool, dict[str, Any]]:
    """Return the site file's, live model's and snapshot's paths, then what else `Site` holds."""

def mib(text: str) -> int: ...
def minutes(text: str) -> int: ...
def munge_socket(auth_info: str) -> str | None: ...
def needed_features(constraint: str) -> list[str]: ...
def platform_columns(platform: Mapping[str, object]) -> dict[str, Any]: ...
def read_comment(text: str) -> Any:
    """Return the summary of a decision that is in an AdminComment, or None."""

def has_refusal(text: str, job_id: int, submitted: int) -> bool:
    """Whether an AdminComment says that a node refused this run of the job."""

def read_receipt(path: _File) -> dict[str, Any]: ...
def signal_names() -> Iterable[str]: ...
def signals(
    profile: Mapping[str, object],
    platform: Mapping[str, object],
    mem_mib: float | None = None,
    cpus: int | None = None,
    time_s: float | None = None,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a profile's measurement columns, scaled to the job if one is given, and the scale."""

def slurm_conf() -> Path: ...
def stamp_load(json: str) -> str:
    """Return a new snapshot with its format and time, or raise for a key that Rust lacks."""

def table_text(bytes: bytes, path: _File) -> str: ...
def links_nodes(platform: Mapping[str, object]) -> bool: ...
def plain_level(platform: str, config: _File | None) -> str | None: ...
def tees() -> list[tuple[str, str | None]]:
    """Return each TEE, with the GRES that counts its key slots."""

def toml_text(bytes: bytes, path: _File) -> str: ...
