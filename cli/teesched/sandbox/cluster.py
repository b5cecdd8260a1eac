"""Bringing a sandbox up and down."""

import ipaddress
import os
import random
import re
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from teesched import _core, slurm
from teesched._core import TeeschedError
from teesched.sandbox import accounting, broker, settings
from teesched.sandbox.daemons import NAMESPACE, Daemons, end, wait_until
from teesched.sandbox.layout import Layout
from teesched.site import Site, load_site
from teesched.system import native

INSTALLED = ("spank_tee.so", "job_submit_tee.so", "teesched-launch", "teesched-profile")
PATIENCE_S = 60
# Below those that Linux hands out, which it could give away before a daemon has bound its own.
PORTS = range(10000, 32768)


class Sandbox:
    """The cluster in one directory, running or not."""

    def __init__(self, directory: Path, sockets: Path = Path("/tmp")) -> None:
        """`sockets` is a directory with a short path, which jobs and all users can reach."""
        self.sockets = sockets
        self.layout = Layout(directory.resolve())
        self.daemons = Daemons(self.layout)

    def up(
        self,
        *,
        vm: bool = True,
        additions: Path | None = None,
        accounts: bool = False,
        nodes: int = 1,
    ) -> Site:
        """Configure and start it. Models, measurements and logs of an earlier run are kept."""
        if not 1 <= nodes <= settings.MAX_NODES:
            raise TeeschedError(
                f"a sandbox cannot have --nodes {nodes}; give 1 to {settings.MAX_NODES}"
            )
        umask = os.umask(0o022)
        try:
            self.claim_directory()
            try:
                site = self.configure(vm=vm, additions=additions, accounts=accounts, nodes=nodes)
                self.start(settings.node_names(site, nodes))
            except BaseException:
                self.down()
                raise
        finally:
            os.umask(umask)
        return site

    def claim_directory(self) -> None:
        """Make the directory a sandbox, unless that would overwrite anything else."""
        root = self.layout.root
        if not re.fullmatch(r"[^\s:,#%\"'\\]+", str(root)):
            raise TeeschedError(
                f"Slurm cannot be configured under {str(root)!r}; "
                "choose a path without spaces, quotes or any of : , # % \\"
            )
        if self.daemons.names():
            raise TeeschedError(f"{root} is already up; run `teesched sandbox down {root}` first")
        root.mkdir(parents=True, exist_ok=True)
        ours = {"slurm.conf", "teesched.toml", "gres.conf", "plugstack.conf", "cgroup.conf"}
        ours |= {"slurmdbd.conf", "lib", "log", "run", "state"}
        taken = sorted(ours & {entry.name for entry in root.iterdir()})
        if taken and not self.layout.marker.exists():
            raise TeeschedError(f"{root} already holds {taken[0]}; choose an empty directory")
        _core.check_trusted(root, os.geteuid())
        self.layout.marker.touch()
        end(self.daemons.descendants)

    def configure(
        self, *, vm: bool, additions: Path | None, accounts: bool = False, nodes: int = 1
    ) -> Site:
        """Write the configuration, and copy in the plugins and programs."""
        layout = self.layout
        self._remove_scratch()
        for folder in (layout.run, layout.lib):
            shutil.rmtree(folder, ignore_errors=True)
        for folder in (layout.run / "controller", layout.lib, layout.log, layout.root / "state"):
            folder.mkdir(parents=True, exist_ok=True)
        settings.write_site(layout, vm=vm, additions=additions)
        site = load_site(layout.site_file)
        for name in INSTALLED:
            shutil.copyfile(native.find(name), layout.lib / name)
            (layout.lib / name).chmod(0o755)
        if vm:
            shutil.copytree(_guest_image(), layout.lib / "guest", copy_function=shutil.copyfile)
            (layout.lib / "guest").chmod(0o755)

        scratch = Path(tempfile.mkdtemp(prefix="teesched-", dir=self.sockets))
        scratch.chmod(0o755)
        layout.munge.symlink_to(scratch)
        (scratch / "spool").mkdir()
        for node in settings.node_names(site, nodes):
            (scratch / "tmp" / node).mkdir(parents=True)
            (scratch / "tmp" / node).chmod(0o1777)
        (scratch / "key").touch(0o600)
        (scratch / "key").write_bytes(os.urandom(128))
        ports = _free_ports()
        settings.write_slurm(layout, site, nodes, ports)
        settings.write_commands(layout)
        for stale in (layout.slurmdbd_conf, site.load_path):
            stale.unlink(missing_ok=True)
        if accounts:
            accounting.configure(layout, next(ports))
        return site

    def start(self, nodes: list[str]) -> None:
        """Start munged, slurmctld and a slurmd for each node, and wait until all are idle."""
        if not (_host_name_is_loopback() or self.daemons.pid(NAMESPACE)):
            self._start_namespace()
        self.start_munged()
        if not broker.start(self.daemons, PATIENCE_S):
            raise self._failure("the key broker")
        if self.layout.slurmdbd_conf.exists():
            self._start_accounting()
        self.start_controller()
        for node in nodes:
            self.daemons.start(node, [slurm.program("slurmd"), "-D", "-N", node])

        def all_idle() -> bool:
            return set(self._ask("sinfo", "-hN", "-o%N:%t").split()) == {f"{n}:idle" for n in nodes}

        self._await("the nodes", all_idle, *nodes)

    def start_munged(self, *options: str) -> None:
        folder = self.layout.munge.resolve()
        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        paths = [f"--{option}={folder / name}" for option, name in files.items()]
        self.daemons.start("munged", [slurm.program("munged"), "--foreground", *paths, *options])
        self._await("munged", self.layout.munge_socket.exists)

    def start_controller(self) -> None:
        self.daemons.start("slurmctld", [slurm.program("slurmctld"), "-D"])
        self._await("slurmctld", lambda: "UP" in self._ask("scontrol", "ping"), "slurmctld")

    def _start_accounting(self) -> None:
        accounting.start_database(self.daemons)
        self._await("MariaDB", (self.layout.database / "socket").exists)
        accounting.start_slurmdbd(self.daemons)
        self._await("slurmdbd", lambda: self._ask("sacctmgr", "list", "clusters"))
        # Otherwise the controller registers by itself, and has no associations until it restarts.
        self._ask("sacctmgr", "--immediate", "add", "cluster", "sandbox")

    def _start_namespace(self) -> None:
        # getaddrinfo ignores 127.0.0.1 when it looks for a configured address, hence a second one.
        setup = (
            "ip link set lo up && ip addr add 127.0.0.2/8 dev lo && hostname localhost "
            '&& : > "$0" && exec sleep infinity'
        )
        user = [] if os.geteuid() == 0 else ["--map-current-user", "--keep-caps"]
        ready = self.layout.run / "namespace-ready"
        self.daemons.start(
            NAMESPACE, ["unshare", *user, "--net", "--uts", "sh", "-c", setup, ready]
        )
        what = "a private network (needed as the host name is not on loopback)"
        self._await(what, ready.exists, NAMESPACE)

    def _await(self, what: str, is_ready: Callable[[], object], *daemons: str) -> None:
        """Wait for it to start, but give up once one of `daemons` has ended."""
        wait_until(lambda: not all(map(self.daemons.pid, daemons)) or is_ready(), PATIENCE_S)
        if not is_ready():
            raise self._failure(what)

    def _failure(self, what: str) -> TeeschedError:
        return TeeschedError(f"{what} did not start; see the logs in {self.layout.log}")

    def _ask(self, *command: str) -> str:
        """Return a Slurm command's output, or nothing if the controller does not answer."""
        argv = [*self.daemons.entry(), slurm.program(command[0]), *command[1:]]
        try:
            return slurm.ask(*argv, env=os.environ | self.layout.environment(), timeout_s=10)
        except TeeschedError:
            return ""

    def down(self) -> None:
        """End its jobs and daemons, whichever of them are left."""
        if not self.layout.marker.exists():
            raise TeeschedError(f"{self.layout.root} is not a sandbox; check the path")
        if all(map(self.daemons.pid, ("slurmctld", "munged"))):
            for partition in set(self._ask("sinfo", "-ah", "-o%R").splitlines()):
                self._ask("scancel", f"--partition={partition}")
            wait_until(lambda: not self._ask("squeue", "-ah", "-o%i"), settings.KILL_WAIT_S + 2)
        last = ("slurmdbd", "mariadb", "munged", NAMESPACE)
        self.daemons.stop(*(name for name in self.daemons.names() if name not in last))
        self.daemons.stop(*last)
        ended = end(self.daemons.descendants)
        self._remove_scratch()
        if not ended:
            left = " ".join(map(str, self.daemons.descendants()))
            raise TeeschedError(f"processes {left} of the sandbox did not end; kill them as root")

    def _remove_scratch(self) -> None:
        if self.layout.munge.is_symlink():
            shutil.rmtree(self.layout.munge.resolve(), ignore_errors=True)
            self.layout.munge.unlink()

    def entry(self) -> list[str]:
        """Return the words that go before a command that should run in this sandbox."""
        if not self.daemons.names():
            root = self.layout.root
            raise TeeschedError(f"no sandbox is up in {root}; run `teesched sandbox up {root}`")
        return self.daemons.entry()


def _guest_image() -> Path:
    argv = [str(native.find("teesched-image")), "path"]
    done = subprocess.run(argv, capture_output=True, text=True, check=False)
    if done.returncode:
        raise TeeschedError(f"{done.stderr.strip().removeprefix('teesched: ')}, or add --no-vm")
    return Path(done.stdout.removesuffix("\n"))


def _free_ports() -> Iterator[int]:
    for port in random.SystemRandom().sample(PORTS, len(PORTS)):
        with suppress(OSError):
            socket.create_server(("127.0.0.1", port)).close()
            yield port
    raise TeeschedError(f"no port from {PORTS[0]} to {PORTS[-1]} is free; stop a server")


def _host_name_is_loopback() -> bool:
    """Slurm can only be told to listen on the host name's address, so that must be loopback."""
    try:
        socket.getaddrinfo("127.0.0.1", None, socket.AF_INET, flags=socket.AI_ADDRCONFIG)
        return ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback
    except OSError:
        return False
