import pytest

from sealing import Laptop


@pytest.fixture(scope="module")
def laptop(module_cluster):
    """It deposits with the sandbox's broker."""
    made = Laptop(module_cluster)
    with made.scratch:
        yield made
