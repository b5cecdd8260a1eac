"""Where a sandbox keeps its files."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Layout:
    """The paths under one sandbox directory."""

    root: Path

    @property
    def marker(self) -> Path:
        """The file that says that this directory is a sandbox, so it may be cleared."""
        return self.root / ".teesched-sandbox"

    @property
    def slurm_conf(self) -> Path:
        return self.root / "slurm.conf"

    @property
    def site_file(self) -> Path:
        return self.root / "teesched.toml"

    @property
    def lib(self) -> Path:
        """Copies of the plugins and programs, which every user of the sandbox can reach."""
        return self.root / "lib"

    @property
    def log(self) -> Path:
        return self.root / "log"

    @property
    def run(self) -> Path:
        """State that lasts from `up` to `down`."""
        return self.root / "run"

    @property
    def munge(self) -> Path:
        """A link to munged's directory, whose path must be short and open to all users."""
        return self.run / "munge"

    @property
    def munge_socket(self) -> Path:
        return self.munge.resolve() / "socket"

    def environment(self) -> dict[str, str]:
        """Return the variables that point Slurm's commands and teesched at the sandbox."""
        return {"SLURM_CONF": str(self.slurm_conf), "TEESCHED_CONFIG": str(self.site_file)}
