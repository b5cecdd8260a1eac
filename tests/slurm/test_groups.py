"""A rule by group that cannot be evaluated fails the job."""

import grp
import os
from pathlib import Path

import pytest

from cluster import USER, assert_refused, edited
from teesched import slurm

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can replace nsswitch.conf")
SHOW = 'echo "ran ${TEESCHED_PLATFORM-bare}"'
LOCAL = "passwd: files\ngroup: files\nhosts: files\n"
# No such module is installed, so it answers as a directory service that is down.
OUTAGES = ["absent", "files absent", "absent files"]


@pytest.fixture(scope="module")
def files(module_cluster):
    """Restarts the daemons with an nsswitch.conf and a group file of their own."""
    sandbox, base = module_cluster.sandbox, module_cluster.base
    (base / "nsswitch.conf").write_text(LOCAL)
    (base / "group").write_text(Path("/etc/group").read_text())
    mounts = "".join(f"mount --bind {base}/{n} /etc/{n} && " for n in ("nsswitch.conf", "group"))
    private = ["unshare", "--mount", "sh", "-c", mounts + 'exec "$@"', "-"]
    start, nodes = sandbox.daemons.start, ["plain", "snp-node"]
    sandbox.daemons.stop("slurmctld", *nodes)
    sandbox.daemons.start = lambda name, command: start(name, [*private, *command])
    sandbox.start_controller()
    for node in nodes:
        sandbox.daemons.start(node, [slurm.program("slurmd"), "-D", "-N", node])
    return base


def rule(group):
    return lambda text: f'{text}\n[[minimum]]\nlevel = "restricted"\ngroups = ["{group}"]\n'


@pytest.mark.parametrize("sources", OUTAGES)
def test_a_failed_look_up_fails_the_job_and_is_not_remembered(cluster, files, sources):
    name, settings = f"patients{OUTAGES.index(sources)}", files / "nsswitch.conf"
    queued = cluster.submit("--hold", "--wrap", SHOW)
    with edited(cluster.layout.site_file, rule(name)):
        settings.write_text(LOCAL.replace("group: files", f"group: {sources}"))
        assert "cannot be looked up" in cluster.refusal("--wrap", SHOW)
        assert_refused(cluster.release(queued), "cannot be looked up")
        assert cluster.batch("--tee=restricted", "--wrap", SHOW).output == "ran snp\n"
        settings.write_text(LOCAL)
        with (files / "group").open("a") as groups:
            groups.write(f"{name}:x:{4240 + OUTAGES.index(sources)}:{USER.pw_name}\n")
        assert cluster.batch("--wrap", SHOW).output == "ran snp\n"


def test_a_group_that_surely_does_not_exist_fails_nobody(cluster, files):
    with edited(cluster.layout.site_file, rule("disbanded")):
        assert cluster.batch("--wrap", SHOW).output == "ran bare\n"
    assert "group disbanded is not found" in (cluster.layout.log / "slurmctld.log").read_text()


def test_a_group_may_be_given_by_its_number(cluster, files):
    for group, output in [(USER.pw_gid, "snp"), (grp.getgrnam("daemon").gr_gid, "bare")]:
        with edited(cluster.layout.site_file, rule(group)):
            assert cluster.batch("--wrap", SHOW).output == f"ran {output}\n"
