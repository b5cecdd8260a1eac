"""A cluster and a user of the last release, upgraded in place as the administrator guide says.

`make test-upgrade` builds that release, and names its tree in TEESCHED_RELEASED.
"""

import json
import os
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

import evidence
import measuring
from cluster import ROOT, TEESCHED, TMP, Cluster, Job, rewrite, wait_for, with_settings
from sealing import Laptop, address_of, broker_events, upload
from teesched import slurm
from teesched.sandbox.cluster import INSTALLED
from teesched.sandbox.settings import node_names
from teesched.site import load_site

# The first test also waits for all that happens before and during the upgrade.
pytestmark = pytest.mark.timeout(3600)

RELEASED = Path(os.environ["TEESCHED_RELEASED"])
OLD = RELEASED / ".venv/bin/teesched"
PLAIN = """#!/bin/sh
#SBATCH --tee=confidential --mem=64M --time=30
touch "started-$1"
until [ -e "go-$1" ]; do sleep 2; done
echo "$TEESCHED_PLATFORM $(tr a-z A-Z <words)" | tee "result-$1"
uname -r
"""
SEALED = 'tr a-z A-Z </input/words >upper; echo "$1 $(nproc)"; df /output >&2\n'
WORDS = "written before the upgrade"
PREDICT = ("predict", "--json", "--mem=1G", "--time=60")


@dataclass
class Before:
    """What the last release left, and what it said of that."""

    finished: Job
    running: str
    held: str
    bundles: dict[str, Path]
    """The cluster's copies. `finished` has its result."""
    sealed_jobs: dict[str, str]
    said: dict[tuple, dict]
    """The JSON that each of some commands printed."""
    url: str


def answer(cluster, program, *argv):
    return json.loads(cluster.run(program, *argv, admin=True, check=False).stdout)


def image_faults(cluster):
    checks = answer(cluster, TEESCHED, "doctor", "--json")["checks"]
    return [c for c in checks if c["status"] == "fail" and "teesched image build" in c["message"]]


@pytest.fixture(scope="module")
def site():
    """A sandbox that the last release set up and started."""
    base = Path(tempfile.mkdtemp(prefix="teesched-test-", dir=TMP))
    base.chmod(0o755)
    cluster = Cluster(base)
    try:
        subprocess.run([OLD, "sandbox", "up", cluster.root], check=True)
        conf = cluster.layout.slurm_conf
        rewrite(conf, with_settings(conf.read_text(), "MinJobAge=7200"))
        cluster.restart_controller()
        yield cluster
        assert cluster.drained() == ""
    finally:
        subprocess.run([TEESCHED, "sandbox", "down", cluster.root], check=False)
        shutil.rmtree(base, ignore_errors=True)


@pytest.fixture(scope="module")
def laptop(site):
    made = Laptop(site)
    with made.scratch:
        yield made


def train(site):
    """Promotes a model by which `sev` takes half as long again."""
    rows = [f"sev,program{n},1,{50 * n},{10 * n},{15 * n}\n" for n in range(1, 7)]
    site.write(
        "ours.csv", "".join(["platform,workload,threads,resident_mib,native_s,tee_s\n", *rows])
    )
    site.run(OLD, "train", "ours.csv", "--promote", "--force", admin=True)


@pytest.fixture(scope="module")
def before(site, laptop):
    train(site)
    site.write("words", WORDS)
    site.write("job.sh", PLAIN)
    site.write("go-finished", "")
    site.write("go-held", "")
    finished = site.batch("--tee-platform=snp", "job.sh", "finished")
    assert finished.state == "COMPLETED"

    laptop.program = [OLD]
    laptop.write("words", WORDS)
    laptop.teesched("broker", "init", "broker")
    with laptop.broker() as laptop.url:
        jobs = {
            "finished": (SEALED, "--releases=1"),
            "small": (SEALED,),
            "large": ("#SBATCH -c 2\n" + SEALED, "--scratch=64M"),
        }
        bundles = {
            name: upload(site, laptop.seal(*job, "--input=words", "--", name))
            for name, job in jobs.items()
        }
        sealed = {name: site.submit("--hold", at / "job.sbatch") for name, at in bundles.items()}
        assert site.release(sealed["finished"]).state == "COMPLETED"

    held = site.submit("--hold", "--tee-platform=snp", "job.sh", "held")
    running = site.submit("--tee-platform=sev", "job.sh", "running")
    wait_for((site.work / "started-running").exists)
    questions = [
        PREDICT,
        ("model", "list", "--json"),
        ("explain", "--json", finished.id),
        ("verify", "--json", finished.id, "--script=job.sh"),
        ("verify", "--json", sealed["finished"]),
    ]
    said = {argv: answer(site, OLD, *argv) for argv in questions}
    return Before(finished, running, held, bundles, sealed, said, laptop.url)


@pytest.fixture(scope="module")
def installed(site, before):
    """Replaces the plugins and programs as a package does, and gives what `doctor` then fails."""
    for name in INSTALLED:
        draft = site.layout.lib / f"{name}.new"
        shutil.copyfile(ROOT / "build" / name, draft)
        draft.chmod(0o755)
        draft.replace(site.layout.lib / name)
    return image_faults(site)


@pytest.fixture(scope="module", autouse=True)
def upgraded(site, laptop, before, installed):
    """The rest of the upgrade: the image, the daemons, the broker, and last the user's client."""
    site.teesched(
        "image", "build", "-o", site.layout.lib / "guest", "--cache", ROOT / "build/kernel"
    )
    site.restart_controller()
    for node in node_names(load_site(site.layout.site_file)):
        site.sandbox.daemons.stop(node)
        site.sandbox.daemons.start(node, [slurm.program("slurmd"), "-D", "-N", node])
    laptop.program = [TEESCHED]
    with laptop.broker(address=address_of(before.url)) as laptop.url:
        yield


def assert_ran_in_a_guest(site, job, name, platform):
    assert (job.state, job.exit_code) == ("COMPLETED", 0)
    assert (site.work / f"result-{name}").read_text() == f"{platform} {WORDS.upper()}\n"
    assert job.output.split()[-1] != os.uname().release


def assert_sealed_result(laptop, bundle, name, cpus=1):
    result = laptop.unseal(bundle)
    assert (result / "stdout").read_text() == f"{name} {cpus}\n"
    assert (result / "output/upper").read_text() == WORDS.upper()
    return result


def test_doctor_fails_the_old_image_until_it_is_rebuilt(site, installed):
    assert {fault["check"] for fault in installed} == {"platform sev", "platform snp"}
    assert image_faults(site) == []


def test_a_running_job_carries_on(site, before):
    assert site.show(before.running)["JobState"] == "RUNNING"
    site.write("go-running", "")
    assert_ran_in_a_guest(site, site.wait(before.running), "running", "sev")


def test_a_queued_job_runs(site, before):
    assert_ran_in_a_guest(site, site.release(before.held), "held", "snp")


@pytest.mark.parametrize(("name", "cpus", "on_disk"), [("small", 1, False), ("large", 2, True)])
def test_a_queued_sealed_job_runs(site, laptop, before, name, cpus, on_disk):
    assert site.release(before.sealed_jobs[name]).state == "COMPLETED"
    result = assert_sealed_result(laptop, before.bundles[name], name, cpus)
    assert ("/dev/" in (result / "stderr").read_text()) == on_disk
    assert broker_events(laptop.folder / "broker", before.bundles[name]) == [
        "deposited",
        "released",
    ]


def test_an_old_result_opens_and_its_release_stays_spent(site, laptop, before):
    bundle = before.bundles["finished"]
    again = site.batch(bundle / "job.sbatch")
    assert (again.state, again.exit_code) == ("FAILED", 78)
    assert "spent:" in again.output
    assert_sealed_result(laptop, bundle, "finished")


def test_the_old_keys_and_broker_serve_a_new_job(site, laptop, before):
    assert laptop.url == before.url
    trial = ("seal", "job.sh", "--root=root", "-o", "never", "--allow-emulated")
    assert "takes no job that allows an emulated guest" in laptop.teesched(*trial, code=1)
    limits = laptop.folder / "broker/limits"
    limits.write_text(limits.read_text().replace("emulated = earlier", "emulated = yes"))
    # Without the broker's key in the URL, `seal` must know it from the user's own folder.
    options = [f"--broker={address_of(laptop.url)}", "--input=words", "--", "new"]
    bundle = upload(site, laptop.seal(SEALED, *options))
    assert site.batch(bundle / "job.sbatch").state == "COMPLETED"
    assert_sealed_result(laptop, bundle, "new")


def test_receipts_say_what_they_said(site, before):
    def checks(said):
        return [{c["name"]: c["status"] for c in result["checks"]} for result in said["results"]]

    plain = ("verify", "--json", before.finished.id, "--script=job.sh")
    sealed = ("verify", "--json", before.sealed_jobs["finished"])
    # An emulated platform never verifies.
    assert checks(before.said[plain]) == [{"platform": "failed", "script": "passed"}]
    for argv in (plain, sealed):
        assert checks(answer(site, TEESCHED, *argv)) == checks(before.said[argv])
    explain = ("explain", "--json", before.finished.id)
    now = answer(site, TEESCHED, *explain)
    assert now["receipt"]["exit_code"] == 0
    for key in ("decision", "receipt"):
        assert before.said[explain][key].items() <= now[key].items()


def test_the_old_image_still_gives_an_old_receipt_s_measurement(chip, tmp_path):
    image, firmware = RELEASED / "build/guest", tmp_path / "OVMF.fd"
    firmware.write_bytes(evidence.firmware())
    options = "console=ttyS0 quiet loglevel=3 panic=-1 no_timer_check 8250.nr_uarts=1 "
    options += "i8042.nopnp i8042.nokbd i8042.noaux pci=lastbus=0"
    receipt = measuring.receipt(chip, image, firmware, options=options)
    receipt["settings"]["image"] = json.loads((image / "image.json").read_text())
    assert measuring.statuses(chip, [receipt], image, firmware) == [{"measurement": "passed"}]


def test_the_audit_knows_the_old_jobs(site, before):
    audit = answer(site, TEESCHED, "audit", "--json")
    found = {job["job_id"]: (job["standing"], job["level"]) for job in audit["jobs"]}
    assert audit["complete"]
    assert found[before.finished.id] == found[before.held] == ("emulated", "confidential")
    assert {found[job] for job in before.sealed_jobs.values()} == {("emulated", "sealed")}


def test_the_old_model_is_live_predicts_alike_and_rolls_back(site, before):
    def slowdowns(said):
        return {platform["name"]: platform["slowdown"] for platform in said["platforms"]}

    versions = before.said["model", "list", "--json"]
    assert answer(site, TEESCHED, "model", "list", "--json") == versions
    trained = slowdowns(before.said[PREDICT])
    assert trained["sev"] == pytest.approx(1.5, rel=0.1)
    assert slowdowns(answer(site, TEESCHED, *PREDICT)) == pytest.approx(trained)
    job = site.submit("--hold", "job.sh")
    assert site.audited(job)["decision"]["model"] == versions["live"]
    site.teesched("model", "rollback")
    assert slowdowns(answer(site, TEESCHED, *PREDICT))["sev"] < 1.3
    site.teesched("model", "promote", "--force", versions["live"])
    assert slowdowns(answer(site, TEESCHED, *PREDICT)) == pytest.approx(trained)
