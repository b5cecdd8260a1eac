"""The snapshot of the queue and of Slurm's limits. docs/formats.md describes it."""

import json
import os
import pwd
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from teesched import _core, slurm
from teesched._core import TeeschedError
from teesched.site import Site
from teesched.slurm import scontrol
from teesched.slurm.scontrol import Fields
from teesched.snapshot import accounting, queue


class Snapshot(NamedTuple):
    """`fault` says why accounting's limits are missing. Only `reader` may read it, if given."""

    text: str
    fault: str | None
    reader: str | None


def take(site: Site) -> Snapshot:
    """Ask the running cluster."""
    config, partitions, all_nodes = (
        scontrol.config(),
        scontrol.show("partition"),
        scontrol.show("node"),
    )
    own = {
        name: scontrol.nodes_in(keys["partition"], all_nodes, keys["constraint"])
        for name, keys in site.platforms.items()
    }
    nodes = {name: fields for members in own.values() for name, fields in members.items()}
    places = {name: at for at, name in enumerate(nodes)}
    platforms = {
        name: _partition(partitions[keys["partition"]], config)
        | {"nodes": [places[node] for node in own[name]]}
        for name, keys in site.platforms.items()
        if keys["partition"] in partitions
    }
    kinds = {keys[k] for keys in site.platforms.values() for k in ("key_slot_gres", "epc_gres")}
    resources = ["cpus", "mem_mib", *sorted(filter(None, kinds))]
    content: dict[str, Any] = {
        "default_partition": next(
            (n for n, p in partitions.items() if p["Default"] == "YES"), None
        ),
        "resources": resources,
        "platforms": platforms,
        "reservations": _reservations(places),
    }
    fault = None
    try:
        content |= accounting.limits(config, platforms.values(), site)
    except TeeschedError as error:
        fault = str(error)
        # Without default accounts, these lists would keep out everyone who names no account.
        for platform in platforms.values():
            platform["allow_accounts"] = []
    counts_memory = "MEMORY" in config.get("SelectTypeParameters", "").upper()
    content["nodes"] = queue.stock(nodes, all_nodes, resources, counts_memory=counts_memory)
    is_private = config["PrivateData"] != "none"
    reader = config["SlurmUser"].partition("(")[0] if is_private else None
    return Snapshot(_core.stamp_load(json.dumps(content)), fault, reader)


def _partition(fields: Fields, config: Fields) -> dict[str, Any]:
    def names(key: str) -> list[str]:
        return [] if fields.get(key, "ALL") == "ALL" else fields[key].split(",")

    # Slurm takes a group that is gone as empty. If all seem gone, the directory may be down.
    groups = list(filter(_core.group_exists, names("AllowGroups"))) or names("AllowGroups")
    return {
        "name": fields["PartitionName"],
        "state": fields["State"],
        "allow_groups": groups,
        "allow_accounts": names("AllowAccounts"),
        "deny_accounts": names("DenyAccounts"),
        "allow_qos": names("AllowQos"),
        "deny_qos": names("DenyQos"),
        "allow_hosts": _hosts(fields["AllocNodes"]) if names("AllocNodes") else [],
        "root_only": fields["RootOnly"] == "YES",
        "needs_reservation": fields["ReqResv"] == "YES",
        "qos": None if fields["QoS"] == "N/A" else fields["QoS"],
        "max_time_min": scontrol.minutes(fields["MaxTime"]),
        "min_nodes": int(fields["MinNodes"]),
        "max_nodes": int(fields["MaxNodes"]) if fields["MaxNodes"].isdigit() else None,
        "memory": scontrol.memory_rules(fields, config),
    }


def _hosts(hostlist: str) -> list[str]:
    return slurm.ask("scontrol", "show", "hostnames", hostlist).split()


def _reservations(places: Mapping[str, int]) -> dict[str, dict[str, Any]]:
    found = {}
    for name, fields in scontrol.show("reservation").items():
        flags, has_nodes = set(fields["Flags"].split(",")), fields["Nodes"] != "(null)"
        hosts = _hosts(fields["Nodes"]) if has_nodes else []
        found[name] = {
            "start": int(fields["StartTime"]),
            "end": int(fields["EndTime"]),
            "nodes": sorted(places[host] for host in hosts if host in places),
            "confines": has_nodes and not flags & {"FLEX", "ANY_NODES"},
            "whole_nodes": "CoreIDs" not in fields and "MAGNETIC" not in flags,
        }
    return found


def write(snapshot: Snapshot, path: Path) -> None:
    """Replace the file in one step, with one that routing can read."""
    try:
        path.parent.mkdir(mode=0o755, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".teesched-", dir=path.parent) as folder:
            staged = Path(folder, path.name)
            staged.write_text(snapshot.text)
            staged.chmod(0o600 if snapshot.reader else 0o644)
            if snapshot.reader:
                os.chown(staged, pwd.getpwnam(snapshot.reader).pw_uid, -1)
            _core.check_load(staged)
            staged.replace(path)
    except OSError as error:
        raise TeeschedError(
            f"cannot write {path}: {error.strerror}; run this on the controller, as root"
        ) from error
