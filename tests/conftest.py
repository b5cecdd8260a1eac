import pytest

pytest.register_assert_rewrite("cluster")

from cluster import started  # noqa: E402


@pytest.fixture(scope="module")
def module_cluster(request):
    """One cluster for a test file, which may set SITE (TOML to add) and VM (boot real guests)."""
    site, vm = getattr(request.module, "SITE", ""), getattr(request.module, "VM", False)
    with started(site, vm) as running:
        yield running


@pytest.fixture
def cluster(module_cluster):
    """The file's cluster, at rest, with a new empty working directory."""
    module_cluster.settle()
    # Otherwise each job for that node would be waited for in vain.
    assert module_cluster.drained() == ""
    module_cluster.work = module_cluster.folder("work")
    return module_cluster
