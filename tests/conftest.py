import pytest

pytest.register_assert_rewrite("cluster")
pytest_plugins = ["skips"]

import evidence  # noqa: E402
from cluster import started, wait_for  # noqa: E402
from sealing import Laptop  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--gramine", action="store_true", help="run enclaves under gramine-direct")


@pytest.fixture(scope="session")
def shared_cluster():
    with started() as running:
        yield running


@pytest.fixture(scope="module")
def module_cluster(request):
    """One cluster for a test file, which may set SITE, VM, ACCOUNTING, CONF and NODES.

    A file that only submits jobs, and needs no settings, sets SHARED instead.
    """
    names = {"config": "SITE", "vm": "VM", "accounting": "ACCOUNTING", "conf": "CONF"}
    names["nodes"] = "NODES"
    given = vars(request.module)
    if given.get("SHARED"):
        shared = request.getfixturevalue("shared_cluster")
        # What another file left there may belong to root.
        shared.home = shared.folder("home")
        yield shared
        return
    with started(**{key: given[name] for key, name in names.items() if name in given}) as running:
        yield running


@pytest.fixture
def cluster(module_cluster):
    """The file's cluster, at rest, with a new empty working directory."""
    module_cluster.settle()
    # Otherwise each job for that node would be waited for in vain.
    assert module_cluster.drained() == ""
    module_cluster.work = module_cluster.folder("work")
    return module_cluster


@pytest.fixture
def snapshot(cluster):
    """The path of the queue's snapshot, for a test that starts with none and leaves no job."""
    path = cluster.root / "state/load.json"
    path.unlink(missing_ok=True)
    yield path
    cluster.run("scancel", "--me")
    wait_for(lambda: not cluster.run("squeue", "-h").stdout)


@pytest.fixture(scope="module")
def laptop(request):
    """It deposits with the sandbox's broker, or with its own if the test file sets OWN_BROKER."""
    if vars(request.module).get("OWN_BROKER"):
        made = Laptop()
        with made.scratch, made.broker() as made.url:
            yield made
        return
    made = Laptop(request.getfixturevalue("module_cluster"))
    with made.scratch:
        yield made


@pytest.fixture(scope="module")
def chip(tmp_path_factory):
    """A folder with a key that signs SEV-SNP reports, and its certificate."""
    folder = tmp_path_factory.mktemp("chip")
    evidence.make_chip(folder)
    return folder
