"""Reading a TOML file that a person saved."""

import codecs
import tomllib
from pathlib import Path
from typing import Any

from teesched._core import TeeschedError

MAX_BYTES = 256 << 10


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise TeeschedError(f"cannot read {path}: {error.strerror}; check the path") from error
    if len(data) > MAX_BYTES:
        raise TeeschedError(f"{path} is over {MAX_BYTES >> 10} KiB; is it the right file?")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return tomllib.loads(data.decode("utf-16" if wide else "utf-8-sig"))
    except UnicodeDecodeError as error:
        raise TeeschedError(f"{path} is not text; save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        raise TeeschedError(f"{path} is not valid TOML: {error}; correct that line") from error
