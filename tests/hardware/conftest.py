import tempfile
from pathlib import Path

import pytest

from cluster import TMP
from hardware import host
from hardware.platforms import Platforms


@pytest.fixture(scope="module")
def platforms():
    """Inside the emulated host."""
    with tempfile.TemporaryDirectory(dir=TMP) as folder:
        Path(folder).chmod(0o1777)
        yield Platforms(Path(folder), host.NEWER)
