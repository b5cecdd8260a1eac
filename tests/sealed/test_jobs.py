"""Sealed jobs through real sbatch and real guests, on an honest host and on one that is not."""

import json
import os
import re
import shutil

import pytest

from cluster import assert_refused, edited
from sealing import OTHER_FIRMWARE, address_of, broker_events, flip, holders, upload, with_qemu

VM = True
SITE = '[[minimum]]\nlevel = "sealed"\naccounts = ["clinic"]\n'
MARKERS = {name: os.urandom(12).hex() for name in ("script", "name", "input", "word", "variable")}
SCRIPT = f"""
echo {MARKERS["script"]} "$1" "$SECRET"
tr a-f A-F <"/input/cohort/a b/{MARKERS["name"]}" | tee /output/upper >&2
cp /input/large .
(env; id -u; ls /sys/class/net; cat /proc/consoles /proc/mounts; ls /sys/firmware) >/output/guest
sleep 999 &
exit 3
"""


def run(cluster, bundle, *options, **keywords):
    return cluster.batch(*options, bundle / "job.sbatch", **keywords)


@pytest.fixture(scope="module")
def finished(module_cluster, laptop):
    """A job that has had its one release: the cluster's bundle, the job, and the relay's log."""
    laptop.write(f"cohort/a b/{MARKERS['name']}", MARKERS["input"])
    laptop.write("large", os.urandom(3 << 20))
    options = ["--input", "cohort/", "large", f"--env=SECRET={MARKERS['variable']}", "--releases=1"]
    bundle = upload(module_cluster, laptop.seal(SCRIPT, *options, "--", MARKERS["word"]))
    relay = module_cluster.work / "relay"
    # QEMU copies all that the guest says to its launcher.
    tap = f'#!/bin/bash\nexec qemu-system-x86_64 "${{@/id=job,/id=job,logfile={relay},}}"\n'
    with with_qemu(module_cluster, "binary", module_cluster.write("tapped-qemu", tap)):
        return bundle, run(module_cluster, bundle, env={"FROM_THE_HOST": "1"}), relay


def test_the_result_comes_back_and_the_cluster_holds_no_secret(cluster, laptop, finished):
    bundle, job, relay = finished
    assert (job.state, job.exit_code, job.fields["Partition"]) == ("FAILED", 1, "snp")
    assert "emulated: no protection" in job.output
    result, upper = laptop.unseal(bundle, code=3), MARKERS["input"].upper()
    said = [MARKERS[name] for name in ("script", "word", "variable")]
    assert (result / "stdout").read_text().split() == said
    assert (result / "stderr").read_text() == (result / "output/upper").read_text() == upper
    assert (result / "output/large").read_bytes() == (laptop.folder / "large").read_bytes()

    markers = [*MARKERS.values(), upper]
    assert relay.stat().st_size > 3 << 20
    assert all(any(holders([laptop.folder], [marker])) for marker in markers)
    assert list(holders([cluster.base, cluster.layout.munge.resolve()], markers)) == []


def test_the_guest_has_nothing_of_the_hosts(laptop, finished):
    seen = (laptop.unseal(finished[0], code=3) / "output/guest").read_text()
    assert "\n65534\n" in seen
    assert re.findall(r"FROM_THE_HOST|SLURM_JOB_ID|ttyS|hvc|eth0|virtiofs| 9p |\nacpi", seen) == []


@pytest.mark.slow
def test_a_job_has_two_cpus_and_a_scratch_disk_larger_than_its_memory(cluster, laptop):
    content = os.urandom(2 << 20)
    script = """#SBATCH -c 2
        dd if=/input/noise of=/tmp/kept bs=1M conv=fsync
        dd if=/tmp/kept of=/output/back bs=1M iflag=direct
        nproc; df -Pm /tmp | awk 'END { print $4 }'; awk '/MemTotal/ { print $2 }' /proc/meminfo
    """
    options = ["--scratch=1G", "--input", laptop.write("noise", content)]
    bundle = upload(cluster, laptop.seal(script, *options))
    assert run(cluster, bundle).state == "COMPLETED"
    result = laptop.unseal(bundle)
    cpus, free_mib, memory_kib = map(int, (result / "stdout").read_text().split())
    assert cpus == 2
    assert free_mib > 800 > memory_kib >> 10
    assert (result / "output/back").read_bytes() == content


def test_a_spent_job_gets_no_key_and_keeps_its_result(cluster, laptop, finished):
    assert_refused(run(cluster, finished[0]), "spent: it has had its 1 releases")
    laptop.unseal(finished[0], code=3)


def test_a_changed_result_or_another_jobs_is_rejected(cluster, laptop, finished):
    changed, other = upload(cluster, finished[0]), laptop.seal("true")
    for name in ("result.age", "result.json"):
        shutil.copy(changed / name, other)
    assert "it is another job's" in laptop.rejection(other)
    claim = json.loads((other / "result.json").read_text())
    claim["manifest"] = re.search(r"[0-9a-f]{64}", (other / "job.sbatch").read_text())[0]
    (other / "result.json").write_text(json.dumps(claim))
    assert "guest did not sign it" in laptop.rejection(other)
    shutil.copytree(changed, other, dirs_exist_ok=True)
    assert "another of your jobs" in laptop.rejection(other)
    flip(changed / "result.age", 2 << 20)
    assert "result.age was changed" in laptop.rejection(changed)


@pytest.mark.parametrize(
    ("name", "at", "reason", "events"),
    [
        ("root.img", 300_000, "the root was changed", []),
        ("job.age", -5000, "the script or the inputs were changed", ["released"]),
        ("manifest.json", 200, "is missing, changed or another job's", []),
        ("sealed.cpio", 5000, "sealed.cpio was changed", []),
    ],
)
def test_a_changed_bundle_gives_no_result(cluster, laptop, name, at, reason, events):
    bundle = upload(cluster, laptop.seal("true", "--input", laptop.write("zeros", bytes(200_000))))
    flip(bundle / name, at)
    assert_refused(run(cluster, bundle), reason)
    assert broker_events(cluster.layout.broker, bundle) == ["deposited", *events]
    assert "missing" in laptop.rejection(bundle) or name == "manifest.json"


def test_the_guest_checks_its_manifest_against_its_launch_data(cluster, laptop):
    """The host launches the guest for one job, to earn its key, and hands it its own manifest."""
    victim, own = (upload(cluster, laptop.seal("true", OTHER_FIRMWARE)) for _ in range(2))
    digests = [re.search(r"[0-9a-f]{64}", (b / "job.sbatch").read_text())[0] for b in (own, victim)]
    swap = '#!/bin/bash\nexec qemu-system-x86_64 "${{@//{}/{}}}"\n'.format(*digests)
    with with_qemu(cluster, "binary", cluster.write("qemu", swap)):
        assert_refused(run(cluster, own), "the manifest is not the one that was sealed")
    assert broker_events(cluster.layout.broker, victim) == ["deposited"]


def test_an_emulated_guest_gets_no_key_without_consent(cluster, laptop):
    bundle = upload(cluster, laptop.seal("true", emulated=False))
    assert_refused(run(cluster, bundle), "not sealed with --allow-emulated")
    assert broker_events(cluster.layout.broker, bundle) == ["deposited", "refused"]


def test_a_missing_broker_requeues_and_an_impostor_fails(cluster, laptop):
    with laptop.broker() as url:
        patient, hasty = (
            upload(cluster, laptop.seal("true", f"--broker={url}", f"--requeues={count}"))
            for count in (1, 0)
        )
    assert_refused(run(cluster, hasty), f"cannot reach the job's broker at {address_of(url)}")
    job = cluster.submit(patient / "job.sbatch")
    cluster.hurry(job)
    assert_refused(cluster.wait(job), "giving up after 1 requeues")
    with laptop.broker("impostor", address_of(url)):
        assert_refused(run(cluster, patient), "it is an impostor")
    assert broker_events(laptop.folder / "impostor", patient) == []


def test_decryption_is_predicted_and_inputs_get_memory(cluster, laptop):
    laptop.write("large", bytes(100 << 20))
    bundle = upload(cluster, laptop.seal("true", "--input=large"))

    def predicted(*options):
        answer = cluster.teesched("predict", "--json", "--mem=64M", "--time=5", "-c1", *options)
        answer = json.loads(answer.stdout)
        snp = next(platform for platform in answer["platforms"] if platform["name"] == "snp")
        assert [p["name"] for p in answer["platforms"] if p["eligible"]] == ["snp"]
        return snp["startup_s"], answer["decision"]

    plain_s, plain = predicted("--level=restricted", "--platform=snp")
    (guessed_s, _), (sealed_s, sealed) = predicted("--level=sealed"), predicted("--bundle", bundle)
    assert plain_s < guessed_s < sealed_s
    assert sealed["mem_mib"] > plain["mem_mib"] + 100
    assert sealed["message"] in cluster.run("sbatch", "--test-only", bundle / "job.sbatch").stderr


def test_only_a_bundle_runs_at_the_level_and_only_as_it_was_sealed(cluster, finished):
    script, remedy = finished[0] / "job.sbatch", "run `teesched seal` on your own machine"
    assert remedy in cluster.refusal("--tee=sealed", "--wrap=true")
    assert remedy in cluster.refusal("--account=clinic", "--tee=restricted", "--wrap=true")
    assert remedy in cluster.run("srun", "--tee=sealed", "true", check=False).stderr
    assert "remove --array" in cluster.refusal("--array=1-2", script)
    assert "remove --tee-port" in cluster.refusal("--tee-port=8888", script)
    assert "sealed-jobs" in cluster.refusal("--tee-platform=sev", script)
    newer = cluster.write("newer", script.read_text().replace('"format":1', '"format":2'))
    assert "bundle format 2 is unknown" in cluster.refusal(newer)


def test_an_ordinary_job_does_not_meet_a_sealed_minimum_on_its_node(cluster):
    job = cluster.submit("--hold", "--tee=restricted", "--tee-platform=snp", "--wrap=echo ran x")
    rule = '\n[[minimum]]\nlevel = "sealed"\npartitions = ["snp"]\n'
    with edited(cluster.layout.site_file, lambda text: text + rule):
        assert_refused(cluster.release(job), "seal it with `teesched seal`")
