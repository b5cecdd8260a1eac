"""Whose jobs Slurm shows to the caller. `PrivateData` hides the rest without a word."""

import os
import pwd
from contextlib import suppress
from typing import NamedTuple

from teesched.jobs.scope import Scope
from teesched.slurm import sacctmgr
from teesched.slurm.scontrol import Fields

REMEDY = "ask root, an operator or the account's coordinator to run this"


class Viewer(NamedTuple):
    """What accounting says of the caller."""

    is_operator: bool = False
    has_association: bool = False
    coordinates: frozenset[str] = frozenset()
    """With their sub-accounts."""

    def is_privileged(self, daemon: Fields) -> bool:
        """`daemon` holds the settings of the controller or of slurmdbd."""
        uid = os.geteuid()
        return self.is_operator or uid == 0 or daemon["SlurmUser"].endswith(f"({uid})")

    def is_kept_from(self, what: str, daemon: Fields) -> bool:
        return what in daemon["PrivateData"].split(",") and not self.is_privileged(daemon)

    def leads(self, scope: Scope) -> bool:
        return bool(scope.accounts) and self.coordinates >= set(scope.accounts)

    def sees_queue(self, scope: Scope, controller: Fields) -> bool:
        by_label = "privatedata" in controller.get("MCSParameters", "")
        is_open = not self.is_kept_from("jobs", controller)
        return is_open or _is_own(scope) or (self.leads(scope) and not by_label)

    def sees_history(self, scope: Scope, controller: Fields, database: Fields) -> bool:
        """slurmdbd goes by a job's association, which only enforcement ties to its owner."""
        is_tied = "associations" in controller["AccountingStorageEnforce"]
        is_mine = (_is_own(scope) and self.has_association) or self.leads(scope)
        return not self.is_kept_from("jobs", database) or (is_mine and is_tied)


def _is_own(scope: Scope) -> bool:
    return set(scope.users) == {str(os.geteuid())}


def viewer(cluster: str) -> Viewer:
    """Look the caller up in accounting."""
    with suppress(KeyError):
        name = pwd.getpwuid(os.geteuid()).pw_name
        for user in sacctmgr.rows("users", "AdminLevel,Coordinators", name, "withcoord"):
            own = sacctmgr.rows("associations", "Account", f"cluster={cluster}", f"users={name}")
            return Viewer(
                is_operator=user["AdminLevel"] in ("Operator", "Administrator"),
                has_association=bool(own),
                coordinates=frozenset(user["Coordinators"].split(",")) - {""},
            )
    return Viewer()
