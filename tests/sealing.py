"""The machine of a user who seals jobs, and brokers of their own."""

import json
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from cluster import TEESCHED, USER, edited

HEADER = "#!/bin/sh\n#SBATCH --mem=64M --time=5\n"
# A bundle that names another measurement does not have our firmware.
OTHER_FIRMWARE = f"--measurement={'ab' * 48}"


def busybox_root(folder):
    (folder / "bin").mkdir(parents=True)
    shutil.copy(shutil.which("busybox"), folder / "bin")
    for name in subprocess.check_output(["busybox", "--list"], text=True).split():
        if name != "busybox":
            (folder / "bin" / name).symlink_to("busybox")
    return folder


def flip(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


def holders(folders, markers):
    files = {p for folder in folders for p in folder.rglob("*") if p.is_file()}
    pattern = [marker.encode() for marker in markers]
    for path in files:
        try:
            content = os.fsencode(path) + path.read_bytes()
        except FileNotFoundError:
            continue
        if any(marker in content for marker in pattern):
            yield path


class Laptop:
    """Its files are outside the cluster. With one, it shares only that cluster's network."""

    def __init__(self, cluster=None, user=USER):
        self.scratch = tempfile.TemporaryDirectory(prefix="teesched-laptop-")
        self.folder = Path(self.scratch.name)
        self.root = busybox_root(self.folder / "root")
        self.keys = self.folder / "data/teesched/sealing"
        self.program, self.cwd = [TEESCHED], self.folder
        self.entry = cluster.sandbox.entry() if cluster else []
        self.url = cluster and cluster.layout.environment()["TEESCHED_BROKER"]
        if os.geteuid() == 0:
            os.chown(self.folder, user.pw_uid, user.pw_gid)
            drop = ["setpriv", f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}", "--clear-groups"]
            # The checkout may be closed to other users.
            if subprocess.run([*drop, TEESCHED, "--help"], capture_output=True).returncode == 0:
                self.entry += drop

    def start(self, *argv, **options):
        env = {"PATH": "/usr/bin:/bin", "XDG_DATA_HOME": str(self.folder / "data")}
        env |= {"HOME": str(self.folder), "TEESCHED_BROKER": self.url or ""}
        env["PWD"] = str(self.cwd)
        argv = [*self.entry, *self.program, *map(str, argv)]
        return subprocess.Popen(
            argv, cwd=self.cwd, env=env, text=True, stdout=subprocess.PIPE, **options
        )

    def teesched(self, *argv, code=0):
        """Returns all that the command said."""
        with self.start(*argv, stderr=subprocess.STDOUT) as process:
            said = process.stdout.read()
        print(argv, said, end="")
        assert process.returncode == code, said
        return said

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def new_name(self):
        return self.folder / os.urandom(4).hex()

    def seal(self, script, *options, emulated=True, header=HEADER):
        """Returns the bundle, and leaves what `seal` said in `self.said`."""
        self.write("job.sh", header + script)
        bundle, consent = self.new_name(), ["--allow-emulated"] * emulated
        self.said = self.teesched("seal", "job.sh", "--root=root", "-o", bundle, *consent, *options)
        return bundle

    def unseal(self, bundle, code=0):
        result = self.new_name()
        self.said = self.teesched("unseal", bundle, "-o", result, code=code)
        return result

    def rejection(self, bundle):
        """Returns the reason, once it is sure that nothing was written."""
        before = set(self.folder.iterdir())
        self.unseal(bundle, code=78)
        assert set(self.folder.iterdir()) == before
        return self.said

    @contextmanager
    def broker(self, name="broker", address="127.0.0.1:0"):
        """Yields its URL."""
        if not (self.folder / name).exists():
            self.teesched("broker", "init", name, "--allow-emulated")
        with self.start("broker", "serve", name, "--listen", address) as server:
            try:
                yield server.stdout.readline().split()[1]
            finally:
                server.kill()


def address_of(url):
    return url.split("/")[2]


def upload(cluster, bundle):
    """Returns the cluster's copy."""
    copy = cluster.folder("bundle")
    for path in bundle.iterdir():
        os.chown(shutil.copy(path, copy), USER.pw_uid, USER.pw_gid)
    return copy


def scratch_disk(bundle):
    """The launcher's nameless file."""
    for folder in Path("/proc").glob("[0-9]*/fd"):
        try:
            links = {link: str(link.readlink()) for link in folder.iterdir()}
        except OSError:
            continue
        if str(bundle / "root.img") in links.values():
            for link, target in links.items():
                if "/#" in target:
                    return link
    return None


def with_qemu(cluster, key, value):
    """A context in which the sealed platform has one more setting."""
    table = "[platform.snp.qemu]\n"
    line = f'{key} = "{value}"\n'
    return edited(cluster.layout.site_file, lambda text: text.replace(table, table + line))


def broker_events(folder, bundle):
    """What a broker has logged of this bundle's job."""
    header = (bundle / "job.sbatch").read_text().splitlines()[1].removeprefix("#SEALED ")
    entries = map(json.loads, (folder / "log.jsonl").read_text().splitlines())
    return [e["event"] for e in entries if e.get("manifest") == json.loads(header)["manifest"]]
