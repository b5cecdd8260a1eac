import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def refused(laptop):
    """Puts that program in the laptop's root."""
    source = Path(__file__).with_name("refused.c")
    subprocess.run(
        ["cc", "-D_GNU_SOURCE", "-static", "-o", laptop.root / "bin/refused", source], check=True
    )
