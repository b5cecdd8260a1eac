"""The case that times the link between two of a platform's nodes. See link.sh."""

import re

from teesched import _core
from teesched.calibration.case import Case, Effort
from teesched.site import Platform, Site
from teesched.slurm import scontrol

NAME = "link"


def case(effort: Effort) -> Case:
    # Two guests and their own Slurm start within the time.
    timeout_s = max(300, effort.timeout_s)
    return Case("link", NAME, f"suite-{NAME}", [], timeout_s, native_s=effort.native_s)


def obstacle(site: Site, platform: Platform) -> str | None:
    """Return why the platform's link cannot be timed."""
    if not _core.links_nodes(platform):
        return "its jobs have only one node"
    if not _core.plain_level(platform["name"], site.path):
        return "it meets no level that an unsealed job can ask for"
    # Slurm judges a constraint that is more than one feature.
    feature = re.fullmatch(r"[\w.-]+", platform["constraint"] or "")
    nodes = scontrol.nodes_in(platform["partition"], scontrol.show("node"), feature and feature[0])
    if len(nodes) < 2:
        return (
            f"that needs two of its nodes, and partition {platform['partition']} has {len(nodes)}"
        )
    return None
