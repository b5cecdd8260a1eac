"""The two people of a sealed study, and their cluster."""

import os
import pwd
import shutil
from contextlib import contextmanager
from dataclasses import dataclass

from cluster import USER, Cluster
from sealing import HEADER, Laptop

OWNER = pwd.getpwnam("daemon") if os.geteuid() == 0 else USER
DISKS = shutil.ignore_patterns("data.img", "kept.img")


def copy(source, target, user, ignore=None):
    """Adds the directory `study` of one place to that of another."""
    shutil.copytree(source / "study", target / "study", dirs_exist_ok=True, ignore=ignore)
    for path in [target / "study", *(target / "study").rglob("*")]:
        os.chown(path, user.pw_uid, user.pw_gid)


@dataclass
class Study:
    owner: Laptop
    analyst: Laptop
    cluster: Cluster | None

    def seal_data(self, name, files, *options):
        for path, content in files.items():
            self.owner.write(f"plain/{name}/{path}", content)
        trial = ["--allow-emulated"] * ("--public" not in options)
        self.owner.teesched(
            "data", "seal", f"plain/{name}", "-o", f"study/{name}", *trial, *options
        )
        copy(self.owner.folder, self.analyst.folder, USER, DISKS)

    def seal(self, name, script, *options, code=0):
        self.analyst.write("job.sh", HEADER + script)
        words = ["seal", "job.sh", "--root=root", "--allow-emulated", "-o", f"study/{name}"]
        said = self.analyst.teesched(*words, *options, code=code)
        copy(self.analyst.folder, self.owner.folder, OWNER)
        return said

    def broker(self, verb, *words, code=0):
        return self.owner.teesched("broker", verb, "keys", *words, code=code)

    def approve(self, name, *options, code=0):
        return self.broker("approve", f"study/{name}", "--yes", *options, code=code)

    def upload(self):
        """Returns the cluster's copy."""
        copy(self.owner.folder, self.cluster.work, USER)
        return self.cluster.work / "study"

    def download(self):
        copy(self.cluster.work, self.analyst.folder, USER, DISKS)
        copy(self.cluster.work, self.owner.folder, OWNER, DISKS)


@contextmanager
def started(cluster=None):
    owner, analyst = Laptop(cluster, OWNER), Laptop(cluster)
    with owner.scratch, analyst.scratch, owner.broker("keys") as url:
        owner.url = analyst.url = url
        analyst.write("job.sh", HEADER)
        said = analyst.teesched("seal", "job.sh", "--root=root", "-o", "none", code=1)
        study = Study(owner, analyst, cluster)
        study.broker("allow", said.split("allow DIR ")[1][:64], "--name=analyst")
        (analyst.folder / "study").mkdir()
        os.chown(analyst.folder / "study", USER.pw_uid, USER.pw_gid)
        yield study
