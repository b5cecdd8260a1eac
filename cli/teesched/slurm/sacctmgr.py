"""slurmdbd's settings and tables, as sacctmgr shows them."""

import re
from collections.abc import Iterable, Mapping

from teesched._core import TeeschedError
from teesched.slurm import ask
from teesched.slurm.scontrol import Fields

REMEDY = "check that slurmdbd is up"


def config() -> dict[str, str]:
    """Return slurmdbd.conf's settings. sacctmgr prints slurm.conf's first, or only those."""
    shown = ask("sacctmgr", "show", "config", remedy=REMEDY)
    if not (own := shown.partition("SlurmDBD configuration")[2]):
        raise TeeschedError(f"sacctmgr got no answer; {REMEDY}")
    return dict(re.findall(r"(?m)^(\w+) += (.*)", own))


def rows(entity: str, columns: str, *conditions: str) -> list[Fields]:
    options = ("--noheader", "--parsable2", "list", entity, *conditions, f"format={columns}")
    table = ask("sacctmgr", *options, remedy=REMEDY)
    names = columns.split(",")
    return [dict(zip(names, line.split("|"), strict=True)) for line in table.splitlines()]


def parents(associations: Iterable[Fields]) -> dict[str, str]:
    """Return each account's parent, from rows that have User, Account and ParentName."""
    return {a["Account"].lower(): a["ParentName"].lower() for a in associations if not a["User"]}


def with_descendants(accounts: Iterable[str], parents: Mapping[str, str]) -> list[str]:
    found = {name.lower() for name in accounts}
    while children := {child for child, parent in parents.items() if parent in found} - found:
        found |= children
    return sorted(found)
