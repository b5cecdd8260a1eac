from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Self, final

__all__ = [
    "Model",
    "Rows",
    "TeeschedError",
    "__version__",
    "causes",
    "check_trusted",
    "decide",
    "decode",
    "load_profile",
    "load_site",
    "receipts",
    "signals",
    "user_data_dir",
]
__version__: str

class TeeschedError(ValueError): ...

@final
class Rows:
    """Rows of measurements. Arrays are the bytes of doubles, row by row; tiers count from 0."""

    def __new__(cls) -> Self: ...
    def extend(self, text: str) -> None:
        """Add the rows of a JSON array."""
    def take(self, indices: Sequence[int]) -> Rows: ...
    def tiers(self) -> list[int]: ...
    def features(self, tier: int) -> bytes:
        """Return the strength of each of `causes()`, then the threads and memory features."""
    def paper_features(self) -> bytes:
        """Return the five features of Akram et al., with NaN for what was not measured."""

@final
class Model:
    """A checked model file."""

    def __new__(cls, text: str) -> Self: ...
    @staticmethod
    def live(config: str | PathLike[str] | None = None) -> Model:
        """Return the site's promoted model, else the shipped one."""
    @property
    def version(self) -> str: ...
    def predict_rows(self, rows: Rows, tier: int = 2) -> bytes:
        """Return predicted, low and high from at most `tier`; NaN where there is no fit."""

def causes() -> list[str]: ...
def check_trusted(path: str | PathLike[str], admin: int) -> None: ...
def decide(model: Model, question: str, config: str | PathLike[str] | None = None) -> str: ...
def decode(data: bytes) -> str | None: ...
def receipts(job: str, cluster: str | None = None) -> list[Path]: ...
def load_profile(path: str | PathLike[str]) -> str: ...
def load_site(config: str | PathLike[str] | None = None) -> str: ...
def signals(
    profile: str,
    platform: str,
    mem_mib: float | None = None,
    cpus: int | None = None,
    time_s: float | None = None,
) -> str:
    """Return the measurement columns of a profile, carried to the job if one is described."""

def user_data_dir() -> Path: ...
