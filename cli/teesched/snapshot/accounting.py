"""The QOS and association limits on one job, and who has which account."""

import pwd
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from teesched import slurm
from teesched.site import Site
from teesched.slurm import sacctmgr, scontrol
from teesched.slurm.scontrol import Fields

_LISTS = ("allow_accounts", "deny_accounts", "allow_qos", "deny_qos")
_QOS_RULES = (
    "limits",
    "over_partition_time",
    "over_partition_min_nodes",
    "over_partition_max_nodes",
)
# From this release, a partition's lists of accounts take in sub-accounts, and need associations.
_HIERARCHICAL = (23, 2)


def limits(config: Fields, partitions: Collection[dict[str, Any]], site: Site) -> dict[str, Any]:
    """Return the snapshot's keys from accounting, and complete the partitions' lists."""
    enforced = config["AccountingStorageEnforce"]
    has_database = "slurmdbd" in config["AccountingStorageType"]
    columns = "User,Account,ParentName,Partition,DefaultQOS,QOS,MaxWall,MaxTRESMins,MaxTRES"
    rows = (
        sacctmgr.rows("associations", columns, f"cluster={config['ClusterName']}")
        if has_database
        else []
    )
    parents = sacctmgr.parents(rows)
    if slurm.release() >= _HIERARCHICAL:
        for partition in partitions:
            for key in ("allow_accounts", "deny_accounts"):
                named = partition[key] if "associations" in enforced else []
                partition[key] = sacctmgr.with_descendants(named, parents)
    if not has_database:
        return {}

    def job_limits(row: Fields) -> dict[str, int]:
        most = scontrol.tres(row["MaxTRES"])
        found = {
            "wall_min": scontrol.minutes(row["MaxWall"]),
            "cpu_min": scontrol.tres(row["MaxTRESMins"]).get("cpu"),
            "nodes": most.get("node"),
            "cpus": most.get("cpu"),
            "mem_mib": most.get("mem"),
        }
        return {key: n for key, n in found.items() if isinstance(n, int) and "limits" in enforced}

    qos = {
        row["Name"]: {
            "limits": job_limits(row),
            "over_partition_qos": "OverPartQOS" in row["Flags"],
            "over_partition_time": "PartitionTimeLimit" in row["Flags"],
            "over_partition_min_nodes": "PartitionMinNodes" in row["Flags"],
            "over_partition_max_nodes": "PartitionMaxNodes" in row["Flags"],
        }
        for row in sacctmgr.rows("qos", "Name,Flags,MaxWall,MaxTRESMins,MaxTRES")
    }
    # A site may have many thousands of associations, so they are left out where they do nothing.
    if not (
        site.has_rules_by_account
        or any(partition[key] for partition in partitions for key in _LISTS)
        or any(own[key] for own in qos.values() for key in _QOS_RULES)
        or any(job_limits(row) or row["Partition"] for row in rows)
    ):
        return {"qos": qos}
    defaults = {
        row["User"]: row["DefaultAccount"] for row in sacctmgr.rows("users", "User,DefaultAccount")
    }
    associations = defaultdict(list)
    for row in rows:
        only_qos = row["QOS"] if row["QOS"] and "," not in row["QOS"] else "normal"
        with suppress(KeyError):
            associations[pwd.getpwnam(row["User"]).pw_uid].append(
                {
                    "account": row["Account"],
                    "partition": row["Partition"] or None,
                    "is_default": defaults.get(row["User"]) == row["Account"],
                    "default_qos": row["DefaultQOS"] or only_qos,
                    "limits": job_limits(row),
                }
            )
    needed = "associations" in enforced
    return {
        "qos": qos,
        "associations": associations,
        "needs_association": needed,
        "parents": parents,
    }
