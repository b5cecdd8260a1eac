"""The sandbox's key broker. It is on loopback, and takes anyone's jobs."""

import re
import subprocess
from urllib.parse import urlsplit

from teesched.sandbox.daemons import Daemons, wait_until
from teesched.system import native

NAME = "broker"


def start(daemons: Daemons, patience_s: float) -> bool:
    """Return whether it serves. If it has served since `up`, it keeps its address."""
    layout, broker = daemons.layout, [str(native.find("teesched-seal")), "broker"]
    if not layout.broker.exists():
        options = ["--anyone", "--allow-emulated", "--keys-on-cluster"]
        subprocess.run([*broker, "init", *options, layout.broker], stdout=subprocess.DEVNULL)
    elif not (layout.broker / "limits").exists():
        # The broker of a sandbox that teesched 0.1 made.
        (layout.broker / "limits").write_text("emulated = yes\n")
    url = layout.broker_url.read_text() if layout.broker_url.exists() else "//127.0.0.1:0"
    output = layout.log / f"{NAME}.out"
    output.write_text("")
    options = ["--keys-on-cluster", f"--listen={urlsplit(url).netloc}"]
    daemons.start(NAME, [*broker, "serve", layout.broker, *options])

    def serving() -> re.Match[str] | None:
        return re.search(r"serving (\S+)\n", output.read_text())

    wait_until(lambda: serving() or not daemons.pid(NAME), patience_s)
    if found := serving():
        layout.broker_url.write_text(found[1])
    return bool(found)
