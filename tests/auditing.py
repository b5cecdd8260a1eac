"""Running `teesched audit` on a test cluster."""

import json
from contextlib import ExitStack, contextmanager
from functools import partial
from html.parser import HTMLParser

from cluster import TEESCHED, USER, edited, with_settings

# A platform that claims to be real. Its jobs leave no hardware report.
SITE = """
[platform.sev]
emulated = false
launcher = "command"
command = ["env"]

[[minimum]]
level = "confidential"
partitions = ["snp"]
"""
ON_HARDWARE = ("--tee=confidential", "--tee-platform=sev")
# Slurm sees USER, who can still read a checkout that is closed to other users.
AS_USER = (
    *("setpriv", f"--reuid={USER.pw_uid}", f"--regid={USER.pw_gid}", "--clear-groups"),
    *("--securebits=+no_setuid_fixup", "--inh-caps=+dac_override", "--ambient-caps=+dac_override"),
)


def manage(cluster, words):
    cluster.run("sacctmgr", "--immediate", *words.split(), admin=True)


@contextmanager
def configured(cluster, controller="", database=""):
    """With these lines in slurm.conf and in slurmdbd.conf."""

    def reread():
        if controller:
            cluster.run("scontrol", "reconfigure", admin=True)
        if database:
            manage(cluster, "reconfigure")

    files = {cluster.layout.slurm_conf: controller, cluster.layout.slurmdbd_conf: database}
    with ExitStack() as stack:
        stack.callback(reread)
        for path, lines in files.items():
            if lines:
                stack.enter_context(edited(path, partial(with_settings, lines=lines)))
        reread()
        yield


class Audit:
    def __init__(self, cluster, *options, as_user=False, env=None):
        argv = (*AS_USER * as_user, TEESCHED, "audit", "--json", *options)
        result = cluster.run(*argv, admin=True, check=False, env=env)
        self.code, self.json = result.returncode, json.loads(result.stdout)
        self.gaps = [gap["kind"] for gap in self.json["gaps"]]
        self.said = result.stderr
        self.runs = [(job["job_id"], job["standing"]) for job in self.json["jobs"]]
        self.jobs = {job["job_id"]: job for job in self.json["jobs"]}
        assert self.json["complete"] == (not self.gaps)

    @property
    def verdict(self):
        return self.code, self.gaps


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(path.read_text())

    def handle_starttag(self, tag, _):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)
