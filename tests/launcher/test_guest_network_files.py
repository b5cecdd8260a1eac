"""A guest's files against the node's, on a file system with the habits of NFS."""

import re
from contextlib import ExitStack

import pytest

from launcher.test_guest_files import observe
from network_fs import CAN_MOUNT, mounted

pytestmark = pytest.mark.skipif(not CAN_MOUNT, reason="needs root and FUSE")

SNAPSHOT = [(True, "snap\n", "live\n"), 1, "live written"]
REUSED_NUMBER = [("new\n", True), ("ESTALE", False)]
HOLDS_UP_NOTHING = [("free", 0), True]
RIGHT = {
    "snapshot": SNAPSHOT,
    "snapshot_without_handles": SNAPSHOT,
    "reused_number": REUSED_NUMBER,
    "reused_number_without_handles": REUSED_NUMBER,
    "one_number_on_two_mounts": [False, True],
    "quota": [(4, "EDQUOT"), (4, "EDQUOT"), 1],
    "replaced_while_closed": ["1", "2", "3", ["stat"]],
    "replaced_while_open": [("old", "new", [".nfs", "stat"]), "status"],
    "removed_while_closed": [[]],
    "read_into_a_mapping": [True],
    "slow_lookup": HOLDS_UP_NOTHING,
    "slow_open": HOLDS_UP_NOTHING,
    "slow_read": HOLDS_UP_NOTHING,
    "slow_write": HOLDS_UP_NOTHING,
    "slow_flush": HOLDS_UP_NOTHING,
    "slow_fsync": HOLDS_UP_NOTHING,
    "many_slow_opens": HOLDS_UP_NOTHING,
}


def mount(launcher, name, **options):
    return mounted(launcher.folder(f"{name}.backing"), launcher.folder(name), **options)


@pytest.mark.slow
def test_files_and_locks_behave_as_on_the_node(launcher):
    def seen(name, way):
        with mount(launcher, name) as network:
            results = observe(launcher, network.path, way)
        return {case: re.sub(r"\.nfs\w+", ".nfs", result) for case, result in results.items()}

    native = seen("native-files", [])
    assert native["deleted_while_open"].endswith("['.nfs']]")
    assert all(result.startswith("[") for result in native.values())
    # On FUSE the node itself gets these wrong.
    native["what_follows_a_store_comes_after_it"] = "['5', True, True, 'new']"
    assert seen("guest-files", launcher.on("bounced")) == native


def meet_habits(launcher, name, way):
    """Each case's result, and the files that were moved to a `.nfs` name."""
    with ExitStack() as stack:
        usual = stack.enter_context(mount(launcher, f"{name}-handles"))
        bare = stack.enter_context(mount(launcher, f"{name}-bare", handles=False))
        results = observe(launcher, usual.path, way, "network_files.py", usual.path, bare.path)
        return results, usual.set_aside()


@pytest.fixture(scope="module")
def habits(launcher):
    """What the node met, and what a guest did."""
    return meet_habits(launcher, "native", []), meet_habits(
        launcher, "guest", launcher.on("bounced")
    )


@pytest.mark.parametrize("case", RIGHT)
def test_a_guest_gets_the_nodes_result(habits, case):
    (native, _), (guest, _) = habits
    assert native.keys() == RIGHT.keys()
    assert native[case] == str(RIGHT[case])
    assert guest[case] == native[case]


@pytest.mark.parametrize(
    ("case", "names"),
    [
        ("replaced_while_open", ["status"]),
        ("replaced_while_closed", []),
        ("removed_while_closed", []),
    ],
)
def test_only_an_open_file_loses_its_name_in_two_steps(habits, case, names):
    native, guest = ([path for path in moved if path.startswith(case)] for _, moved in habits)
    assert native == [f"{case}/{name}" for name in names]
    assert guest == native
