"""Taking names and paths out of a report that will be made public."""

import os
import pwd
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

# A path up to the next space. The kernel's own names say what is wrong, and nothing about a site.
_PATH = re.compile(r"(?<!\w)/(?!dev/(?:kvm|sev|sgx_\w+)\b|sys/)(?:[^\s'\"`]*[^\s'\"`.,:;)])")


def redacted(report: Any, settings: Any) -> Any:
    """Return a copy of `report`. The paths among `settings` go whole, even if they have spaces."""
    known = {path for text in _texts(settings) if text.startswith("/") for path in _upwards(text)}
    spaced = sorted((path for path in known if " " in path), key=len, reverse=True)
    names = re.compile(rf"\b(?:{'|'.join(map(re.escape, _names()))})\b")

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {
                key: item if key in ("status", "check") else clean(item)
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [clean(item) for item in value]
        if not isinstance(value, str):
            return value
        for path in spaced:
            value = value.replace(path, "/path")
        return names.sub("NAME", _PATH.sub("PATH", value))

    return clean(report)


def _upwards(path: str) -> Iterator[str]:
    while path.strip("/"):
        yield path
        path = path.rpartition("/")[0]


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from _texts(list(value.values()))
    elif isinstance(value, list):
        yield from (text for item in value for text in _texts(item))
    else:
        yield str(value)


def _names() -> Iterable[str]:
    host = os.uname().nodename
    names = [host, host.partition(".")[0], *map(os.environ.get, ("USER", "SUDO_USER"))]
    with suppress(KeyError):
        names.append(pwd.getpwuid(os.getuid()).pw_name)
    return filter(None, names)
