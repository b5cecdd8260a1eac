"""Workflow tools on a sandbox with real guests, set up as the user guide says."""

import re

from cluster import ROOT

PROGRAMS = ROOT / "build/workflows/bin"
# A guest has a boot id of its own.
WHERE = "cat /proc/sys/kernel/random/boot_id"


def from_the_guide(language):
    """The first block in this language under the guide's heading on workflows."""
    section = (ROOT / "docs/user-guide.md").read_text().partition("\n## Workflows\n")[2]
    return re.search(rf"```{language}\n(.*?)```", section, re.DOTALL)[1]


def run(cluster, command, **more):
    """Runs a shell command as the user, or as the administrator if only they reach the tools."""
    is_private = cluster.run(PROGRAMS / "pip", "--version", check=False).returncode != 0
    path = {"PATH": f"{cluster.layout.bin}:{PROGRAMS}:/usr/bin:/bin"} | more
    return cluster.run("bash", "-ec", command, admin=is_private, env=path, timeout=1800)


def assert_all_ran_in_guests(cluster, boot_ids, steps):
    assert len(set(boot_ids) - {cluster.run("sh", "-c", WHERE).stdout.strip()}) == steps
