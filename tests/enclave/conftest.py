import pytest

import enclaves


@pytest.fixture(scope="module")
def installation(pytestconfig):
    with enclaves.installed(pytestconfig.getoption("gramine")) as installed:
        yield installed


@pytest.fixture
def enclave(installation):
    installation.reset()
    return installation
