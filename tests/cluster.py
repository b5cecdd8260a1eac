"""A sandbox for tests, driven through real Slurm commands."""

import json
import os
import pwd
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from teesched.sandbox.cluster import Sandbox
from teesched.sandbox.settings import node_names

ROOT = Path(__file__).resolve().parents[1]
TEESCHED = Path(sys.executable).with_name("teesched")
PATIENCE_S = int(os.environ.get("TEESCHED_TEST_PATIENCE", "240"))
ENDED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "NODE_FAIL"}
# The second, unprivileged user. Without root there is only one user to be had.
# From 25.11 Slurm does not know `nobody`, and holds jobs with --export=NONE for want of a shell.
USER = (
    pwd.getpwnam(os.environ.get("TEESCHED_TEST_USER", "nobody"))
    if os.geteuid() == 0
    else pwd.getpwuid(os.geteuid())
)

# hardware/host.py sets this, on a machine of its own.
IN_CGROUPS = "TEESCHED_TEST_CGROUPS" in os.environ
# There each job has a /tmp of its own.
TMP = Path("/var/tmp" if IN_CGROUPS else "/tmp")
CGROUP_SETTINGS = """ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup,task/affinity
JobAcctGatherType=jobacct_gather/cgroup
JobContainerType=job_container/tmpfs
PrologFlags=Alloc,Contain
MessageTimeout=100
BatchStartTimeout=300
"""
CGROUP_CONF = """CgroupPlugin=cgroup/v2
IgnoreSystemd=yes
ConstrainCores=yes
ConstrainDevices=yes
ConstrainRAMSpace=yes
"""


def with_settings(conf, lines):
    """A slurm.conf with these lines, in place of any that set the same keys."""
    for line in lines.split():
        conf = re.sub(rf"(?m)^{line.partition('=')[0]}=.*\n", "", conf)
        conf = f"{line}\n{conf}"
    return conf


def wait_for(condition, seconds=PATIENCE_S):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.1)
    return result


def rewrite(path, text):
    """In one step, since a prolog or epilog that reads half a slurm.conf drains its node."""
    draft = path.with_name(f"{path.name}.new")
    draft.write_text(text)
    shutil.copymode(path, draft)
    draft.replace(path)


@contextmanager
def edited(path, change):
    original = path.read_text()
    rewrite(path, change(original))
    try:
        yield
    finally:
        rewrite(path, original)


@dataclass
class Job:
    id: str
    fields: dict
    output: str

    @property
    def state(self):
        return self.fields["JobState"]

    @property
    def exit_code(self):
        return int(self.fields["ExitCode"].split(":")[0])


def assert_refused(job, reason):
    assert (job.state, job.exit_code) == ("FAILED", 78)
    assert reason in job.output
    assert "ran " not in job.output


class Cluster:
    """Commands run as the unprivileged USER in `work`, unless `admin=True`."""

    def __init__(self, base):
        self.base = base
        self.root = base / "sandbox"
        self.sandbox = Sandbox(self.root, TMP)
        self.layout = self.sandbox.layout
        self.home = self.folder("home")
        self.work = self.folder("work")

    def start(self, vm, accounting, conf, nodes):
        umask = os.umask(0o022)
        self.sandbox.claim_directory()
        site = self.sandbox.configure(
            vm=vm, additions=self.base / "extra.toml", accounts=accounting, nodes=nodes
        )
        if IN_CGROUPS:
            (self.root / "cgroup.conf").write_text(CGROUP_CONF)
            (self.base / "jobs").mkdir()
            (self.root / "job_container.conf").write_text(
                "".join(
                    f"NodeName={node} AutoBasePath=true BasePath={self.base}/jobs/{node}\n"
                    for node in node_names(site, nodes)
                )
            )
        self.layout.slurm_conf.write_text(
            with_settings(self.layout.slurm_conf.read_text(), IN_CGROUPS * CGROUP_SETTINGS + conf)
        )
        self.sandbox.start(node_names(site, nodes))
        os.umask(umask)

    def folder(self, name):
        path = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=self.base))
        path.chmod(0o755)
        os.chown(path, USER.pw_uid, USER.pw_gid)
        return path

    def command(self, *argv, admin=False):
        drop = ["setpriv", f"--reuid={USER.pw_uid}", f"--regid={USER.pw_gid}", "--init-groups"]
        as_user = [] if admin or os.geteuid() != 0 else drop
        return [*self.sandbox.entry(), *as_user, *map(str, argv)]

    def environment(self, extra=None):
        own = {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": str(self.home), "LANG": "C.UTF-8"}
        return own | self.layout.environment() | (extra or {})

    def run(self, *argv, admin=False, check=True, env=None, stdin="", timeout=PATIENCE_S):
        result = subprocess.run(
            self.command(*argv, admin=admin),
            cwd=self.work,
            env=self.environment(env),
            input=stdin,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
        )
        print(f"$ {shlex.join(map(str, argv))[:2000]} -> {result.returncode}")
        print((result.stdout + result.stderr)[:4000], end="")
        assert result.returncode == 0 or not check, result.stderr
        return result

    def teesched(self, *argv, **options):
        """The CLI runs as the administrator: other users may be unable to reach the checkout."""
        return self.run(TEESCHED, *argv, admin=True, **options)

    def write(self, name, content):
        path = self.work / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        path.chmod(0o755)
        return path

    def submit(self, *argv, **options):
        return self.run("sbatch", "--parsable", *argv, **options).stdout.strip()

    def refusal(self, *argv, **options):
        """Returns the message of a submission that must fail."""
        result = self.run("sbatch", *argv, check=False, **options)
        assert result.returncode != 0
        assert result.stdout == ""
        return result.stderr

    def records(self, job_id):
        """The fields of the job, or of each task of an array."""
        shown = subprocess.check_output(
            self.command("scontrol", "--oneliner", "show", "job", job_id, admin=True),
            env=self.environment(),
            text=True,
        )
        field = r"(?:^| )([A-Z][\w/:]*)=(.*?)(?= +[A-Z][\w/:]*=| *$)"
        jobs = re.split(r"\n(?=JobId=)", shown.strip())
        return [dict(re.findall(field, job.replace("\n", " "))) for job in jobs]

    def show(self, job_id):
        return self.records(job_id)[0]

    def wait(self, job_id, seconds=PATIENCE_S):
        wait_for(lambda: all(r["JobState"] in ENDED for r in self.records(job_id)), seconds)
        fields = self.show(job_id)
        out = Path(fields.get("StdOut", "/nonexistent"))
        job = Job(job_id, fields, out.read_text(errors="replace") if out.is_file() else "")
        print(f"job {job_id}: {job.state} {fields['ExitCode']}\n{job.output[:4000]}")
        return job

    def batch(self, *argv, **options):
        """Submits a job and waits for its end."""
        return self.wait(self.submit(*argv, **options))

    def release(self, job_id):
        """Releases a held job and waits for its end."""
        self.run("scontrol", "release", job_id)
        return self.wait(job_id)

    def hurry(self, job_id):
        """Spares a requeued job its two minutes of waiting."""
        wait_for(lambda: self.show(job_id)["Restarts"] != "0")
        wait_for(lambda: self.show(job_id)["JobState"] == "PENDING")
        # slurmd fails a job that starts in the second in which its last run was revoked.
        self.run("scontrol", "update", f"JobId={job_id}", "StartTime=now+2", admin=True)

    def audit(self):
        log = self.layout.log / "audit.jsonl"
        return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []

    def audited(self, job_id):
        """The job's line of the audit log, which a thread writes."""
        comment = self.show(job_id)["AdminComment"]
        return wait_for(lambda: [entry for entry in self.audit() if entry["id"] in comment])[0]

    def load(self):
        self.teesched("load")

    def route(self, *argv, **options):
        """Returns the platform that a dry run is sent to."""
        said = self.run("sbatch", "--test-only", *argv, "--wrap=true", check=False, **options)
        return re.search(r"job goes to (\w+)", said.stderr)[1]

    @contextmanager
    def changed(self, entity, change, back):
        """With a partition or a node changed, and a snapshot of that."""
        self.run("scontrol", "update", entity, *change.split(), admin=True)
        try:
            self.load()
            yield
        finally:
            self.run("scontrol", "update", entity, *back.split(), admin=True)

    def drained(self):
        return self.run("sinfo", "-h", "--list-reasons", admin=True).stdout

    def settle(self):
        """Waits for the epilogs of the jobs that have ended."""
        completing = self.command("squeue", "-h", "--states=CG", admin=True)
        wait_for(lambda: not subprocess.check_output(completing, env=self.environment()))

    @contextmanager
    def keeping_no_verdicts(self):
        """Puts a file where the prologs want their folder."""
        jobs = self.layout.run / "node" / "jobs"
        shutil.rmtree(jobs, ignore_errors=True)
        jobs.touch()
        try:
            yield
        finally:
            jobs.unlink()

    def restart_controller(self):
        self.sandbox.daemons.stop("slurmctld")
        self.sandbox.start_controller()


@contextmanager
def started(config="", vm=False, accounting=False, conf="", nodes=1):
    """A running cluster. `config` is TOML to add, and `conf` lines for slurm.conf."""
    base = Path(tempfile.mkdtemp(prefix="teesched-test-", dir=TMP))
    base.chmod(0o755)
    cluster = Cluster(base)
    (base / "extra.toml").write_text(config)
    try:
        cluster.start(vm, accounting, conf, nodes)
        yield cluster
        assert cluster.drained() == ""
    finally:
        subprocess.run([TEESCHED, "sandbox", "down", cluster.root], check=False)
        for log in sorted(cluster.layout.log.glob("*.out")):
            print(f"--- {log.name}", *log.read_text(errors="replace").splitlines()[-15:], sep="\n")
        shutil.rmtree(base, ignore_errors=True)
