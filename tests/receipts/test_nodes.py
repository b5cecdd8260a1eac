"""`verify`, `audit`, `explain` and `stats` on the receipts of a job on several nodes.

No vendor vouches for the tests' chip, so `chain` always fails, and `peers` with it.
sealing/tests/linked.rs has such receipts verify, under a root of its own.
"""

import json
import os
import pwd
import subprocess
from copy import deepcopy
from pathlib import Path

import pytest

import evidence
from cluster import ROOT, TEESCHED
from teesched import _core
from teesched.commands import explain
from teesched.jobs import history, outcomes, protection, receipts, search
from teesched.jobs.records import Job

VM, NODES = True, 2
SAMPLE = ROOT / "tests/receipts/data/receipt-2.json"
COMMENT = (
    "teesched:1 id=5f0c6d1e9a7b43c28e11d04b6a9f3c77 level=restricted platform=snp slowdown=1 "
    "low=1 high=4 startup_s=3 tier=request model=sample others=sev:level"
)


def launch(step=None, nodes=(1, 2, 3), run=0, job=4021):
    """The receipts of a batch job on three nodes, or of a step from outside on some of them."""
    guests = [{"node": f"node{n}", "key": f"{run}{n}" * 32} for n in nodes]
    made = []
    for own, guest in enumerate(guests):
        receipt = json.loads(SAMPLE.read_text())
        receipt |= {"job_id": job, "task": own, "node": guest["node"]}
        receipt["started_at"] += 100 * run
        receipt["roster"] = {"own": own, "guests": deepcopy(guests)}
        receipt["decision"]["uid"] = os.getuid()
        if step is not None:
            receipt["step_id"], receipt["decision"]["script_sha256"] = step, None
        elif own:
            receipt["step_id"] = run
        made.append(receipt)
    return made


def strip(receipt):
    del receipt["roster"]
    receipt["format"] = 1


def ranged(made, fewest):
    """The same, of a job that asked for `fewest` to three nodes."""
    for receipt in made:
        receipt["decision"]["fewest_nodes"] = fewest
    return made


class Folder:
    def __init__(self, home, chip):
        self.home, self.chip, self.path = home, chip, home / "teesched/receipts"
        self.path.mkdir(parents=True)
        (self.path / "vcek.der").symlink_to(chip / "vcek.der")

    def signed(self, made):
        for receipt in made:
            receipt["decision"]["emulated"] = False
            report = evidence.snp_report(self.chip, evidence.binding(receipt))
            receipt["evidence"] = {"report": report.hex()}
        return made

    def save(self, made, suffix=""):
        for receipt in made:
            step = "" if receipt["step_id"] is None else f".{receipt['step_id']}.{receipt['task']}"
            path = self.path / f"sandbox-{receipt['job_id']}{step}{suffix}.json"
            path.write_text(json.dumps(receipt))

    def verify(self, *words):
        env = {"XDG_DATA_HOME": str(self.home)}
        argv = [TEESCHED, "verify", *words]
        done = subprocess.run(argv, capture_output=True, text=True, cwd=self.path, env=env)
        assert done.returncode == 1 and done.stdout, done.stderr
        return done.stdout.replace(f"{self.path}/", "")

    def checks(self, *targets, name="nodes"):
        """The status and the words of that check, for each receipt."""
        return {
            Path(result["file"]).stem.removeprefix("sandbox-"): "; ".join(
                f"{check['status']}: {check['detail']}"
                for check in result["checks"]
                if check["name"] == name
            )
            for result in json.loads(self.verify("--json", *targets))["results"]
        }


@pytest.fixture
def folder(tmp_path, chip):
    return Folder(tmp_path, chip)


WHOLE = "passed: each of the 3 guests left a receipt with the same keys"
BATCH = ["4021", "4021.0.1", "4021.0.2"]


def test_real_guests_leave_receipts_that_agree_until_one_is_changed_or_lost(cluster):
    job = cluster.batch("--tee=restricted", "--nodes=1-2", "--mem=200", "--time=5", "--wrap=exit 3")
    data = cluster.home / ".local/share"

    def said(command):
        env = {"XDG_DATA_HOME": str(data)}
        return cluster.teesched(command, job.id, env=env, check=False).stdout

    assert said("verify").count("ok      nodes       each of the 2 guests left a receipt") == 2
    assert "; exit 3\n" in said("explain") and "on each of 2 nodes" in said("explain")
    (other,) = data.glob(f"teesched/receipts/sandbox-{job.id}.*.json")
    receipt = json.loads(other.read_text())
    assert (receipt["decision"]["fewest_nodes"], receipt["decision"]["nodes"]) == (1, 2)
    guests(receipt)[0]["key"] = "ee" * 32
    other.write_text(json.dumps(receipt))
    assert f"{other} has another key for snp-node\n" in said("verify")
    other.unlink()
    assert "FAILED  nodes       snp-node2 has no receipt\n" in said("verify")


def test_the_stored_sample_opens_and_is_bound_as_the_manual_says(folder):
    (sample,) = folder.signed([json.loads(SAMPLE.read_text())])
    folder.save([sample])
    assert evidence.binding(sample).hex().startswith("ae53eb7922af08d6")
    assert folder.checks("4021", name="binding")["4021"].startswith("passed")
    assert folder.checks(SAMPLE) == {
        "receipt-2": "failed: node2 has no receipt; node3 has no receipt"
    }


@pytest.mark.parametrize(
    ("target", "shown"),
    [
        ("4021", BATCH),
        ("4021.0", BATCH[1:]),
        ("4021.0.2", BATCH[2:]),
        ("sandbox-4021.json", BATCH[:1]),
    ],
)
def test_the_other_nodes_are_found_however_a_receipt_is_named(folder, target, shown):
    folder.save(launch())
    assert folder.checks(target) == dict.fromkeys(shown, WHOLE)
    (folder.path / "sandbox-4021.0.1.json").unlink()
    assert set(folder.checks(target).values()) == {"failed: node2 has no receipt"}
    assert "FAILED  nodes       node2 has no receipt\n" in folder.verify(target)


def test_receipts_in_other_folders_count_if_they_are_given(folder, tmp_path):
    folder.save(launch())
    moved = (folder.path / "sandbox-4021.0.2.json").rename(tmp_path / "third")
    assert folder.checks("sandbox-4021.json") == {"4021": "failed: node3 has no receipt"}
    assert folder.checks("sandbox-4021.json", moved) == {"4021": WHOLE, "third": WHOLE}


def test_each_task_of_an_array_needs_its_own_nodes(folder):
    for index, job in enumerate((4021, 4022)):
        task = {"array": {"job_id": 4021, "index": index, "count": 2}}
        folder.save([receipt | task for receipt in launch(job=job)][: 3 - index])
    lacking = dict.fromkeys(("4022", "4022.0.1"), "failed: node3 has no receipt")
    assert folder.checks("4021") == dict.fromkeys(BATCH, WHOLE) | lacking


def guests(receipt):
    return receipt["roster"]["guests"]


@pytest.mark.parametrize("step", [None, 0], ids=["batch", "step"])
@pytest.mark.parametrize(
    ("change", "says"),
    [
        (lambda it: guests(it)[2].update(key="ee" * 32), "has another key for node3"),
        (lambda it: guests(it)[1].update(key="ee" * 32), "has another key for node2"),
        (lambda it: guests(it).pop(), "does not list node3"),
        (lambda it: guests(it).append({"node": "x", "key": "ee" * 32}), "also lists x"),
        (lambda it: guests(it).reverse(), "lists the guests in another order"),
        (lambda it: it.update(roster=launch(run=1)[1]["roster"]), "has the keys of another run"),
        (lambda it: it["decision"].update(id="0" * 32), "has another decision"),
        (strip, "has no roster"),
    ],
)
def test_a_node_that_differs_is_named(folder, step, change, says):
    made = launch(step)
    change(made[1])
    folder.save(made)
    found = list(folder.checks("4021").values())
    fault = f"failed: node2 has no receipt that agrees: sandbox-4021.0.1.json {says}"
    assert found[::2] == [fault, fault] and found[1].startswith("failed")


@pytest.mark.parametrize("change", [{"job_id": 4022}, {"roster": launch()[2]["roster"]}])
def test_another_jobs_or_another_guests_receipt_does_not_stand_in(folder, change):
    made = launch()
    folder.save(made)
    (folder.path / "sandbox-4021.0.1.json").write_text(json.dumps(made[1] | change))
    assert folder.checks("4021")["4021"] == "failed: node2 has no receipt"


@pytest.mark.parametrize(
    ("change", "says"),
    [
        (lambda it: guests(it)[2].update(key="02" * 32), "gives node2 and node3 the same key"),
        (lambda it: guests(it)[2].update(node="node2"), "lists node2 twice"),
        (lambda it: guests(it).pop(), "lists 2 (node1, node2), but the job's nodes were 3"),
        (lambda it: it["decision"].pop("nodes"), "but the job's nodes were 1"),
        (lambda it: it["roster"].update(own=3), "of 3 has no place 3"),
        (strip, "has no roster: its guest was never linked, or it was removed"),
    ],
)
def test_a_fault_that_all_nodes_share_fails(folder, change, says):
    made = launch()
    for receipt in made:
        change(receipt)
    folder.save(made)
    found = folder.checks("4021")
    assert found["4021"].startswith("failed: node1's ") and says in found["4021"]
    assert all(check.startswith("failed") for check in found.values())


def test_a_range_of_nodes_allows_a_shorter_roster_but_no_missing_receipt(folder):
    (single,) = ranged(launch(nodes=[1]), fewest=2)
    folder.save([single])
    assert folder.checks("4021")["4021"].endswith("(node1), but the job's nodes were 2 to 3")
    strip(single)
    folder.save([single])
    assert folder.checks("4021")["4021"].startswith("failed: node1's receipt has no roster")
    folder.save(ranged([single], fewest=1))
    assert folder.checks("4021")["4021"] == "passed: it ran on one node, and was linked to no other"

    made = ranged(launch(nodes=[1, 2]), fewest=1)
    folder.save(made[:1])
    assert folder.checks("4021") == {"4021": "failed: node2 has no receipt"}
    folder.save(made)
    assert folder.checks("4021") == dict.fromkeys(BATCH[:2], WHOLE.replace("3", "2"))


def test_a_report_covers_its_roster_and_each_nodes_report_counts(folder):
    def failing(made):
        folder.save(made)
        return folder.checks("sandbox-4021.json", name="peers")["4021"].split("; ")[2]

    made = folder.signed(launch())
    assert failing(made) == "node3's receipt ./sandbox-4021.0.2.json fails chain"
    # The host gave the others a key of its own for node3, and then made the receipts agree.
    for receipt in made:
        guests(receipt)[2]["key"] = "ee" * 32
    folder.signed(made[:2])
    assert failing(made) == "node3's receipt ./sandbox-4021.0.2.json fails binding, chain"
    strip(made[0])
    folder.save(made)
    bound = [check[:6] for check in folder.checks("4021", name="binding").values()]
    assert bound == ["failed", "passed", "failed"]


def test_a_step_that_entered_a_guest_does_not_replace_the_batch_script(folder):
    made = launch()
    folder.save([*made[1:], made[0] | {"step_id": 1}])
    assert set(folder.checks("4021").values()) == {"failed: the batch script has no receipt"}
    folder.save(made)
    assert folder.checks("4021") == dict.fromkeys([*BATCH, "4021.1.0"], WHOLE)


def test_each_run_of_a_requeued_job_stands_alone(folder):
    first, second = launch(), launch(run=1)
    folder.save(first[:1], ".earlier-1")
    folder.save([first[1], *second])
    assert folder.checks("4021") == dict.fromkeys(["4021", "4021.1.1", "4021.1.2"], WHOLE)
    assert "node3 has no receipt that agrees" in folder.checks("4021.0")["4021.0.1"]
    folder.save(first[2:])
    assert folder.checks("4021.0") == dict.fromkeys(BATCH[1:], WHOLE)
    (folder.path / "sandbox-4021.1.2.json").unlink()
    assert folder.checks("4021")["4021"] == (
        "failed: node3 has no receipt that agrees: "
        "sandbox-4021.0.2.json has the keys of another run"
    )


def test_steps_from_outside_have_their_own_guests_and_may_use_fewer_nodes(folder):
    (single,) = launch(step=4, nodes=[3])
    strip(single)
    folder.save(launch(step=0, nodes=[1, 2]))
    assert folder.checks("4021.0.0")["4021.0.0"].startswith(
        "warning: the receipts are from 2 of the job's 3 nodes"
    )
    folder.save([*launch(step=2, nodes=[1, 2], run=1), single])
    assert [check[:6] for check in folder.checks("4021").values()] == ["passed"] * 5
    (folder.path / "sandbox-4021.2.1.json").unlink()
    assert folder.checks("4021.2") == {"4021.2.0": "failed: node2 has no receipt"}


def test_a_step_cannot_shed_its_rosters_or_be_split(folder):
    made = launch(step=0)
    for receipt in made:
        del receipt["roster"]
    folder.save(made[:1])
    assert "node1's receipt has no roster" in folder.checks("4021")["4021.0.0"]
    folder.save([receipt | {"format": 1} for receipt in made])
    assert folder.checks("4021")["4021.0.0"] == (
        "failed: the step ran on node1 and node2, but their receipts have no roster"
    )
    others = [receipt | {"task": receipt["task"] + 3} for receipt in launch(step=0, run=1)]
    folder.save([*launch(step=0), *others])
    assert folder.checks("4021.0.0")["4021.0.0"] == (
        "failed: node1's receipt sandbox-4021.0.3.json has the keys of another run"
    )


@pytest.fixture
def found(folder, monkeypatch):
    """Slurm's record of the job, whose receipts are in `folder`."""
    monkeypatch.setenv("XDG_DATA_HOME", str(folder.home))
    monkeypatch.setattr(receipts, "_folder", lambda _: _core.Receipts(folder.path))
    user, decision = pwd.getpwuid(os.getuid()), _core.read_comment(COMMENT)
    job = Job("4021", "4021", user.pw_name, None, "COMPLETED", 1, 2, 1, 9, decision, "n")
    job = job._replace(uid=str(user.pw_uid), nodes="node[1-3]")
    monkeypatch.setattr(history, "in_slurm", lambda _: [job])
    monkeypatch.setattr(history, "read_conf", dict)
    return search.Found("sandbox", "accounting", [job])


@pytest.fixture
def audit(folder, found, monkeypatch):
    """The real verifier judges, but for the two checks that the tests' chip cannot pass."""
    verify = protection._verify

    def trusting(paths, options):
        results = verify(paths, options)
        for result in results.values():
            result["checks"] = [c for c in result["checks"] if c["name"] not in ("chain", "peers")]
            result["verified"] = all(check["status"] != "failed" for check in result["checks"])
        return results

    def run(made, nodes="node[1-3]"):
        folder.save(folder.signed(made))
        found.jobs[0] = found.jobs[0]._replace(nodes=nodes)
        (finding,) = protection.assess(found, [])
        assert (finding.standing == "verified") == (finding.receipt == "verifies")
        return finding.receipt.removeprefix("does not verify: ")

    monkeypatch.setattr(protection, "_verify", trusting)
    return run


def test_the_audit_needs_every_node_of_a_batch_job(audit):
    assert audit(launch()[1:]) == "node1 has no receipt"
    assert audit(launch()) == "verifies"
    assert audit([], "node[1-2,4]") == "its roster lists node3, which is not in Slurm's record"
    assert audit([], "node[1-5]") == (
        "Slurm's record has the node node4 and 1 more, which left no receipt"
    )


def test_the_audit_finds_the_node_that_no_receipt_speaks_of(audit):
    missing = "Slurm's record has the node node3, which left no receipt"
    assert audit(launch(step=0, nodes=[1, 2])) == missing
    (single,) = launch(step=2, nodes=[3])
    strip(single)
    assert audit([single | {"node": "node3.example.org"}]) == "verifies"


@pytest.mark.parametrize(("step", "steps"), [(None, [None, 0, 1]), (0, [0, 1, 1])])
def test_an_unlinked_script_or_step_counts_as_one_node_whatever_it_names(found, step, steps):
    made = launch(step=step)
    for receipt, step_id in zip(made, steps, strict=True):
        strip(receipt)
        receipt["step_id"] = step_id
    assert "left no receipt" in receipts.node_fault(found.jobs[0], made)


def test_the_audit_names_the_missing_node_of_an_emulated_job_too(folder, found):
    found.jobs[0].decision["emulated"] = True
    for count, says in [(2, "cannot verify, and node3 has no receipt"), (3, "cannot verify")]:
        folder.save(launch()[:count])
        (finding,) = protection.assess(found, [])
        assert (finding.standing, finding.receipt) == ("emulated", says)


def test_the_audit_knows_how_many_of_a_range_of_nodes_the_job_got(audit):
    made = ranged(launch(nodes=[1, 2]), fewest=2)
    assert audit(made, "node[1-2]") == "verifies"
    assert audit([]) == "Slurm's record has the node node3, which left no receipt"
    assert (
        audit([], "node[1-") == "Slurm's record lists its nodes as 'node[1-', which cannot be read"
    )


def test_the_result_is_the_scripts_and_the_memory_the_fullest_nodes(folder, found):
    made = launch(run=1)
    made[0]["exit_code"] = 3
    made[2]["usage"] |= {"peak_memory_mib": 1000, "out_of_memory": True}
    stale = launch()[1] | {"usage": made[0]["usage"] | {"peak_memory_mib": 5000}}
    folder.save([stale, *made[1:]])
    assert history.explain("4021")["receipt"] is None
    assert outcomes.of(found).limits[0]["receipts"] == 0

    folder.save([made[0], made[1] | {"step_id": 2}])
    said = "\n".join(explain._lines(history.explain("4021")))
    assert "; exit 3\n" in said and "it ran out of memory" in said
    assert "150.0 s of CPU time, and at most 1000 of 1024 MiB of memory on each of 3 nodes" in said
    assert "leaves out" not in said
    (row,) = outcomes.of(found).limits
    assert (row["receipts"], row["out_of_memory"], row["generous_memory"]) == (1, 1, 0)

    (folder.path / "sandbox-4021.1.2.json").unlink()
    said = "\n".join(explain._lines(history.explain("4021")))
    assert "100.0 s of CPU time" in said and "that leaves out node3, whose use is in no" in said


def test_the_shell_of_an_salloc_stands_for_its_job_as_a_script_does(folder, found):
    made = launch(step=0)
    made[0] |= {"step_id": 0xFFFF_FFFA, "exit_code": 3}
    folder.save(made)
    assert set(folder.checks("4021").values()) == {WHOLE}
    receipt = history.explain("4021")["receipt"]
    assert (receipt["exit_code"], receipt["usage"]["cpu_s"]) == (3, 150)
