"""Whether munge works, and keeps its key."""

import gzip
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from teesched import slurm
from teesched._core import TeeschedError, munge_socket
from teesched.doctor import Finding
from teesched.site import Site

# It lets a local user read the key, and so forge a decision.
FLAW, MENDED_IN = "CVE-2026-25506", (0, 5, 18)
CHANGELOG = Path("/usr/share/doc/munge/changelog.Debian.gz")


def check(site: Site, conf: Mapping[str, str]) -> Iterator[Finding]:
    """Sign and verify, as the plugins do."""
    socket = site.munge_socket or munge_socket(conf.get("authinfo", ""))
    where = [f"--socket={socket}"] if socket else []
    remedy = "start munged, and check AuthInfo and munge_socket"
    try:
        credential = slurm.ask("munge", "--no-input", *where, remedy=remedy)
        slurm.ask("unmunge", *where, stdin=credential, remedy=remedy)
    except TeeschedError as error:
        yield Finding("fail", "munge", str(error))
    else:
        yield Finding("ok", "munge", "signs and verifies")
        yield from check_release(slurm.ask("munge", "--version"), _changelog())


def check_release(version: str, changelog: str | None) -> Iterator[Finding]:
    """Distributions mend a flaw and keep the version, so their list of changes counts too."""
    release = tuple(map(int, re.findall(r"\d+", version)[:3]))
    if release < MENDED_IN and FLAW not in (changelog or ""):
        has = "has" if changelog else "may have"
        remedy = "install 0.5.18 or a patched package, and make a new key"
        message = f"{version.split()[0]} {has} {FLAW}, which lets users forge decisions; {remedy}"
        yield Finding("fail" if changelog else "warn", "munge", message)


def _changelog() -> str | None:
    if CHANGELOG.exists():
        return gzip.decompress(CHANGELOG.read_bytes()).decode(errors="replace")
    try:
        return slurm.ask("rpm", "--query", "--changelog", "munge")
    except TeeschedError:
        return None
