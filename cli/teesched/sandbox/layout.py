"""Where a sandbox keeps its files."""

from pathlib import Path


class Layout:
    """The paths under one sandbox directory."""

    def __init__(self, root: Path) -> None:
        self.root = root
        # Says that this directory is a sandbox, so it may be cleared.
        self.marker = root / ".teesched-sandbox"
        self.slurm_conf = root / "slurm.conf"
        # Exists only with accounting.
        self.slurmdbd_conf = root / "slurmdbd.conf"
        self.site_file = root / "teesched.toml"
        # Copies of the plugins and programs, which every user of the sandbox can reach.
        self.lib = root / "lib"
        # Slurm's commands, for tools that clear every SLURM_ variable before they run one.
        self.bin = self.lib / "bin"
        self.log = root / "log"
        # The key broker's directory, and a file with its URL.
        self.broker = root / "state" / "broker"
        self.broker_url = root / "run" / "broker-url"
        # State that lasts from `up` to `down`.
        self.run = root / "run"
        # A link to munged's directory, whose path must be short and open to all users.
        self.munge = self.run / "munge"

    @property
    def munge_socket(self) -> Path:
        return self.munge.resolve() / "socket"

    @property
    def database(self) -> Path:
        return self.munge.resolve() / "database"

    def environment(self) -> dict[str, str]:
        """Return the variables that point Slurm's commands and teesched at the sandbox."""
        variables = {"SLURM_CONF": str(self.slurm_conf), "TEESCHED_CONFIG": str(self.site_file)}
        if self.broker_url.exists():
            variables["TEESCHED_BROKER"] = self.broker_url.read_text()
        return variables
