"""`data seal`, `seal --data` and the owner's commands, with no cluster."""

import hashlib
import json
import re
import shutil
import subprocess

import pytest

import study as people
from cluster import ROOT
from sealing import HEADER, OTHER_FIRMWARE, Laptop, flip

HOSTILE = "\x1b]0;x\x07\x1b[2J\x9b\u202e\x08\x7f\r"


@pytest.fixture(scope="module")
def study():
    with people.started() as made:
        made.seal_data("cohort", {"a": "secret"})
        made.seal("plain", "true")
        yield made


def states(study):
    listed = json.loads(study.broker("list", "--json"))
    return {entry["name"]: entry["state"] for entry in listed["data_sets"] + listed["jobs"]}


def test_approve_shows_all_of_a_job_and_no_byte_of_it_acts(study):
    study.analyst.write(f"table{HOSTILE}", "rows")
    options = ["--data=study/cohort", f"--input=table{HOSTILE}", f"--env=MIN=7{HOSTILE}"]
    script = f"echo one{HOSTILE}two\n\nResult  for nobody"
    assert "broker approve" in study.seal("shown", script, *options, "--", f"a\nb{HOSTILE}")
    words = ["broker", "approve", "keys", "study/shown"]
    for answer, code, state in [
        ("", 1, "unapproved"),
        ("n\n", 1, "unapproved"),
        ("Yes\n", 0, "ready"),
    ]:
        with study.owner.start(*words, stdin=subprocess.PIPE, stderr=subprocess.STDOUT) as asking:
            said = asking.communicate(answer)[0]
        assert (asking.returncode, states(study)["shown"]) == (code, state)
    assert re.fullmatch(r"[ -~\n]*", said)
    escaped = "<U+001B>]0;x<U+0007><U+001B>[2J<U+009B><U+202E><U+0008><U+007F><U+000D>"
    for text in (f"| echo one{escaped}two\n", f"| a<U+000A>b{escaped}\n", f"| MIN=7{escaped}\n"):
        assert text in said
    assert f"| /input/table{escaped}, 4 bytes" in said
    assert len(re.findall(r"(?m)^Result", said)) == 1
    assert re.search(r"/data/cohort is the data set cohort .*sealed by the broker's owner", said)
    study.approve("shown", "--unpack=read")
    assert (study.owner.folder / f"read/input/table{HOSTILE}").read_text() == "rows"


@pytest.mark.parametrize(
    ("name", "at"), [("manifest.json", 99), ("job.age", -9), ("root.img", 5000), ("vmlinuz", 9)]
)
def test_a_changed_bundle_is_not_approved(study, name, at):
    bundle = f"changed-{name}"
    study.seal(bundle, "true", "--data=study/cohort")
    flip(study.owner.folder / "study" / bundle / name, at)
    assert "was changed" in study.approve(bundle, code=1)
    assert states(study)[bundle] == "unapproved"


def test_a_guest_of_the_analyst_s_making_is_not_approved(study):
    image = shutil.copytree(ROOT / "build/guest", study.analyst.folder / "image")
    flip(image / "sealed.cpio", 5000)
    listed = json.loads((image / "image.json").read_text())
    listed["sha256"]["sealed.cpio"] = hashlib.sha256(
        (image / "sealed.cpio").read_bytes()
    ).hexdigest()
    (image / "image.json").write_text(json.dumps(listed))
    study.seal("own-init", "true", "--data=study/cohort", "--image=image")
    assert "another guest than yours" in study.approve("own-init", code=1)

    study.analyst.teesched(
        "data", "seal", "job.sh", "-o", "study/junk", "--allow-emulated", OTHER_FIRMWARE
    )
    study.seal("vouched", "true", "--data", "study/junk", "study/cohort", "--image=image")
    assert "another guest than yours" in study.approve("vouched", code=1)

    trusted = shutil.copytree(image, study.owner.folder / "image")
    study.seal_data("pinned", {"a": ""}, f"--image={trusted}", "--vcpu-type=25,17,1")
    study.seal("usual", "true", "--data=study/pinned")
    assert "that its data set was sealed with" in study.approve("usual", code=1)
    study.seal("agreed", "#SBATCH -c 2\ntrue", "--data=study/pinned", "--image=image")
    study.approve("agreed")
    lines = study.owner.teesched(
        "broker", "measure", "--cpus=2", "--image=image", "--vcpu-type=25,17,1"
    )
    records = (
        json.loads(path.read_text()) for path in (study.owner.folder / "keys/jobs").iterdir()
    )
    [record] = (it for it in records if it["subject"].get("job", {}).get("name") == "agreed")
    expected = [line.split()[0].replace(",", "") for line in lines.splitlines()]
    assert record["approval"]["measurements"] == expected


def test_revoking_a_set_ends_all_that_comes_from_it(study):
    study.seal_data("withdrawn", {"a": "b"})
    study.seal("step", "true", "--data=study/withdrawn", "--keep")
    study.seal("next", "true", "--data=study/step")
    assert "you have NOT approved that job" in study.approve("next")
    assert states(study)["next"] == "incomplete"
    assert "revoked the data set withdrawn" in study.broker("revoke", "withdrawn/")
    found = states(study)
    assert [found[name] for name in ("withdrawn", "step", "next", "cohort")] == [
        *["revoked"] * 3,
        "ready",
    ]
    assert "revoked" in study.approve("step", code=1)
    assert "revoked" in study.seal("later", "true", "--data=study/step", code=1)
    assert re.search(r"(?m)^next +\w{16} +analyst \(\w+\) +revoked \(trial\)", study.broker("list"))


def test_a_name_that_is_unknown_or_shared_revokes_nothing(study):
    study.seal("one/twin", "true")
    said = study.seal("two/twin", "true")
    assert "broker list" in study.broker("revoke", "twim", code=1)
    assert "revoke each by its id" in study.broker("revoke", "twin", code=1)
    assert states(study)["twin"] == "ready"
    study.broker("revoke", said.split()[2].upper())
    study.broker("revoke", "twin")
    assert "ready" not in re.findall(r"(?m)^twin .*", study.broker("list"))[0]


def test_a_job_goes_by_the_name_that_the_owner_approved_it_under(study):
    study.seal("disguise", "true", "--data=study/cohort")
    study.seal("decoy/honest", "true")
    (study.owner.folder / "study/disguise").rename(study.owner.folder / "study/honest")
    study.approve("honest")
    assert len(re.findall(r"id is \w{64}", study.broker("revoke", "honest", code=1))) == 2


def test_what_a_job_keeps_of_its_user_s_own_files_is_theirs_alone(study):
    study.owner.write("job.sh", HEADER)
    study.owner.teesched(
        "seal", "job.sh", "--root=root", "--keep", "--allow-emulated", "-o", "study/prepared"
    )
    people.copy(study.owner.folder, study.analyst.folder, people.USER)
    assert "another person's own files" in study.seal(
        "prying", "true", "--data=study/prepared", code=1
    )


def test_the_owner_can_read_what_an_analyst_kept_of_their_data(study):
    study.seal("derived", "true", "--data=study/cohort", "--keep")
    study.owner.write("job.sh", HEADER)
    words = ["--root=root", "--data=study/derived", "--allow-emulated", "-o", "study/checking"]
    study.owner.teesched("seal", "job.sh", *words)
    assert "approved the job checking" in study.approve("checking")


def test_a_revoked_depositor_s_jobs_stay_revoked():
    with people.started() as study:
        study.seal_data("cohort", {"a": "b"})
        study.seal("job", "true", "--data=study/cohort")
        study.owner.write("keys/limits", "no limit at all")
        study.broker("revoke", "job")
        study.owner.write("keys/limits", "emulated = yes")
        study.seal("other", "true")
        study.broker("revoke", "analyst")
        said = study.seal("new", "true", code=1)
        study.broker("allow", said.split("allow DIR ")[1][:64])
        study.seal("new", "true")
        assert states(study) == {
            "cohort": "ready",
            "job": "revoked",
            "other": "revoked",
            "new": "ready",
        }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--data=root"], "no data set and no bundle"),
        (["--data=study/plain"], "seal it again with --keep"),
        (["--data", "study/cohort", "study/../study/cohort/"], "two data sets are called cohort"),
        (["--root=study/cohort"], "data seal --root"),
        (["--data=study/cohort", "--try"], "give a directory of test data"),
        (["--try", "--tasks=1"], "no array"),
        (["-o", "a\nb"], "cannot name a job"),
    ],
)
def test_bad_data_for_a_job_is_named(study, options, message):
    assert message in study.seal("bad", "true", *options, code=1)
    assert not (study.analyst.folder / "study/bad").exists()


def test_a_job_cannot_loosen_the_rules_of_its_data(study):
    study.owner.teesched("data", "seal", "plain/cohort", "-o", "study/real")
    people.copy(study.owner.folder, study.analyst.folder, people.USER)
    assert "not sealed with --allow-emulated" in study.seal(
        "loose", "true", "--data=study/real", code=1
    )
    study.seal("forgeable", "true", "--keep")
    real = ["seal", "job.sh", "--root=root", "--data=study/forgeable", "-o", "new"]
    assert "anyone could have written" in study.analyst.teesched(*real, code=1)
    with study.analyst.broker("other") as url:
        said = study.seal("away", "true", "--data=study/cohort", f"--broker={url}", code=1)
    assert "one --broker" in said


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["plain/cohort", "-o", "plain/cohort"], "such as -o study/cohort"),
        (["absent", "-o", "new"], "cannot seal absent"),
        (["keys/refused", "-o", "new"], "it is empty"),
        (["data", "-o", "new"], "holds the keys"),
        (["data", "--public", "-o", "new"], "holds the keys"),
        (["--root=.", "-o", "new"], "inside the root"),
        (["/dev/null", "-o", "new"], "a pipe, a socket or a device"),
        (["plain/cohort", "--expires=91-0", "-o", "new"], "--expires 90-00:00 or less"),
    ],
)
def test_bad_input_to_data_seal_is_named_and_leaves_nothing(study, words, message):
    before = set(study.owner.folder.rglob("*"))
    assert message in study.owner.teesched("data", "seal", *words, code=1)
    assert set(study.owner.folder.rglob("*")) == before


def test_a_bundle_finds_its_sets_by_the_way_that_leads_there(study):
    def way(bundle, data):
        study.analyst.teesched("seal", "job.sh", "--root=root", "--data", data, "-o", bundle)
        return json.loads((study.analyst.folder / bundle / "manifest.json").read_text())["data"][0][
            "path"
        ]

    study.analyst.write("job.sh", HEADER)
    (study.analyst.folder / "sets").symlink_to("study")
    (study.analyst.folder / "deep").symlink_to(study.analyst.folder / "study/plain")
    assert way("jobs/a", "sets/cohort/") == "../../sets/cohort"
    assert way("deep/b", "study/cohort") == "../../cohort"


def test_a_stranger_opens_no_result_of_a_study(study):
    stranger = Laptop()
    with stranger.scratch:
        stranger.teesched("broker", "init", "broker")
        study.seal("closed", "true", "--data=study/cohort")
        bundle = shutil.copytree(study.owner.folder / "study/closed", stranger.folder / "closed")
        assert "not signed with the keys in" in stranger.rejection(bundle)
