import pytest

from guests import installed


@pytest.fixture(scope="module")
def launcher():
    with installed() as copy:
        yield copy
