"""Where a sandbox keeps its files."""

from pathlib import Path


class Layout:
    """The paths under one sandbox directory."""

    def __init__(self, root: Path) -> None:
        self.root = root
        # Says that this directory is a sandbox, so it may be cleared.
        self.marker = root / ".teesched-sandbox"
        self.slurm_conf = root / "slurm.conf"
        self.site_file = root / "teesched.toml"
        # Copies of the plugins and programs, which every user of the sandbox can reach.
        self.lib = root / "lib"
        self.log = root / "log"
        # State that lasts from `up` to `down`.
        self.run = root / "run"
        # A link to munged's directory, whose path must be short and open to all users.
        self.munge = self.run / "munge"

    @property
    def munge_socket(self) -> Path:
        return self.munge.resolve() / "socket"

    def environment(self) -> dict[str, str]:
        """Return the variables that point Slurm's commands and teesched at the sandbox."""
        return {"SLURM_CONF": str(self.slurm_conf), "TEESCHED_CONFIG": str(self.site_file)}
