"""The study of docs/studies.md, hosts that tamper with one, and `seal --try`."""

import json
import os
import random
import re
import shlex
import shutil
import subprocess
import time
from pathlib import Path

import pytest

import study as people
from cluster import ROOT, USER, assert_refused, wait_for
from sealing import (
    HEADER,
    Laptop,
    address_of,
    broker_events,
    flip,
    holders,
    scratch_disk,
    with_qemu,
)

VM = True
BLOCKS = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/studies.md").read_text(), re.S)
ALIGN, CALL, COMMANDS = BLOCKS[:3]
MARKER = os.urandom(12).hex()


@pytest.fixture
def study(cluster):
    with people.started(cluster) as made:
        yield made


def tools(root):
    # bwa loads it as a thread ends.
    library = Path("/lib/x86_64-linux-gnu/libgcc_s.so.1")
    (root / library.parent.relative_to("/")).mkdir(parents=True)
    shutil.copy(library, root / library.relative_to("/"))
    for name in ("bash", "bwa", "samtools", "bcftools"):
        program = shutil.which(name)
        libraries = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", program], text=True))
        for source, path in [(program, f"/bin/{name}"), *zip(libraries, libraries, strict=True)]:
            (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
            (root / path[1:]).unlink(missing_ok=True)
            shutil.copy(source, root / path[1:])


def simulate(owner, analyst):
    """Each sample has variants of its own, some in few reads. Every read's name has the marker."""
    rng = random.Random(1)
    genome = rng.choices("ACGT", k=6000)
    reference = analyst.write("ref/genome.fa", f">chr\n{''.join(genome)}\n")
    for command in (["bwa", "index"], ["samtools", "faidx"]):
        subprocess.run([*command, reference], check=True, capture_output=True)
    for sample in (1, 2, 3):
        own = genome.copy()
        for at in rng.sample(range(len(own)), 12):
            own[at] = rng.choice([base for base in "ACGT" if base != own[at]])
        starts = rng.choices(range(len(own) - 100), k=120 * sample)
        reads = ("".join(own[at : at + 100]) for at in starts)
        lines = (f"@{MARKER}.{n}\n{read}\n+\n{'I' * 100}\n" for n, read in enumerate(reads))
        owner.write(f"samples/{sample}.fq", "".join(lines))


def records(vcf):
    return [line for line in vcf.read_text().splitlines() if not line.startswith("##")]


def native(study, threshold):
    """The same scripts through the same Slurm, on plain files."""
    folder = study.cluster.folder("native")
    shutil.copytree(study.owner.folder / "samples", folder / "data/cohort")
    shutil.copytree(study.analyst.folder / "ref", folder / "input/ref")

    def moved(script, output):
        script = re.sub(r"/(input|data)/", rf"{folder}/\1/", script)
        return script.replace("pipefail\n", f"pipefail\nmkdir -p {output}; cd {output}\n")

    os.chown(folder / "data", USER.pw_uid, USER.pw_gid)
    align = moved(ALIGN, f"{folder}/data/align/$SLURM_ARRAY_TASK_ID")
    assert study.cluster.batch(f"--chdir={folder}", stdin=align).state == "COMPLETED"
    (folder / "call.sh").write_text(moved(CALL, folder))
    study.cluster.batch(f"--chdir={folder}", folder / "call.sh", threshold)
    found = records(folder / "variants.vcf")
    shutil.rmtree(folder)
    return found


def test_the_manual_s_study_gives_the_native_variants(cluster, study):
    owner, analyst = study.owner, study.analyst
    simulate(owner, analyst)
    tools(analyst.root)
    for name, script in (("align.sh", ALIGN), ("call.sh", CALL)):
        analyst.write(name, script)

    def follow(commands):
        """Returns how many commands that took."""
        for line in commands.replace("tools.sif", "root").splitlines():
            if line.startswith("#"):
                person = {"# The owner": owner, "# The analyst": analyst}.get(line)
            elif person is None:
                cluster.wait(cluster.run("bash", "-ec", line).stdout.split()[-1], 600)
                study.download()
            else:
                words = shlex.split(line)[1:] + ["--yes"] * ("approve" in line)
                at = words.index("-o") if "seal" in words else 0
                person.teesched(*words[:at], *["--allow-emulated"] * bool(at), *words[at:])
                if person is owner:
                    people.copy(owner.folder, analyst.folder, USER, people.DISKS)
                    study.upload()
                else:
                    people.copy(analyst.folder, owner.folder, people.OWNER)
        return len(re.findall(r"(?<![\w.])(teesched|sbatch) ", commands))

    assert follow(COMMANDS) == 8
    loose = records(analyst.folder / "result/output/variants.vcf")
    assert loose == native(study, 20)
    assert records(owner.unseal("study/call") / "output/variants.vcf") == loose

    disks = {path: path.read_bytes() for path in cluster.work.rglob("[dk]*.img")}
    again = [line for line in COMMANDS.splitlines() if line.startswith("#") or "call" in line]
    again = re.sub(r"--dependency.*\) ", "", "\n".join(again)).replace("-- 20", "-- 120")
    assert follow(again.replace("study/call", "study/strict").replace("result", "fewer")) == 4
    strict = records(analyst.folder / "fewer/output/variants.vcf")
    assert strict == native(study, 120)
    assert 1 < len(strict) < len(loose)
    assert len(disks) == 4
    assert {path: path.read_bytes() for path in cluster.work.rglob("[dk]*.img")} == disks
    assert any(holders([owner.folder], [MARKER]))
    assert list(holders([cluster.base, analyst.folder], [MARKER])) == []


def events(study, bundle):
    return broker_events(study.owner.folder / "keys", bundle)


def test_a_job_runs_only_between_its_approval_and_its_revocation(cluster, study):
    study.seal_data("cohort", {"a": "b"})
    study.seal("job", "cat /data/cohort/a", "--data=study/cohort")
    bundle = study.upload() / "job"
    assert_refused(cluster.batch(bundle / "job.sbatch"), "unapproved: ")
    study.approve("job")
    assert cluster.batch(bundle / "job.sbatch").state == "COMPLETED"
    study.broker("revoke", "cohort")
    assert_refused(cluster.batch(bundle / "job.sbatch"), "has revoked the data set cohort")
    assert events(study, bundle) == ["deposited", "refused", "approved", "released", "refused"]


def set_with_a_link(laptop, name, target):
    """A public set that `data seal` would not make."""
    tree, disk = laptop.new_name(), laptop.write(f"{name}/data.img", "")
    tree.mkdir()
    (tree / "version").symlink_to(target)
    subprocess.run(["mkfs.erofs", "--quiet", disk, tree], check=True)
    blocks = max(2, disk.stat().st_size // 4096)
    os.truncate(disk, blocks * 4096)
    options = ["--no-superblock", "--salt=-", f"--data-blocks={blocks}"]
    tool = ["/sbin/veritysetup", "format", disk, disk, f"--hash-offset={blocks * 4096}", *options]
    said = subprocess.check_output(tool, text=True)
    found = {"blocks": blocks, "hash": said.split()[-1]}
    laptop.write(f"{name}/data.json", json.dumps({"format": 1, "disk": found, "kind": "public"}))


def test_only_a_script_that_ends_well_returns_files_and_no_link_brings_data(cluster, study):
    study.seal_data("cohort", {"a": MARKER})
    script = """#SBATCH --array=1-2
        ln -s /data/cohort/a link; cp link copy; touch "/tmp/$(cat link)"
        [ "$SLURM_ARRAY_TASK_ID" = 1 ] || {
            dd if=/dev/zero of=/tmp/mark bs=1M count=9 conv=fsync; sleep 900
        }
        wc -c <copy >count; rm copy; ln -s /tmp planted; cat /data/ref/version >&2; true
    """
    set_with_a_link(study.analyst, "study/ref", "/data/cohort/a")
    study.seal("job", script, "--data", "study/cohort", "study/ref", "--scratch=64M")
    study.approve("job")
    bundle = study.upload() / "job"
    assert cluster.batch("--array=1", bundle / "job.sbatch").state == "FAILED"
    job = cluster.submit("--array=2", bundle / "job.sbatch")
    wait_for(lambda: (disk := scratch_disk(bundle)) and disk.stat().st_blocks * 512 > 9 << 20)
    cluster.run("scancel", job)
    wait_for(lambda: "are sealed in" in (cluster.work / f"slurm-{job}_2.out").read_text())
    result = study.analyst.unseal(bundle, code=1)
    assert "task 1: 1 links to files outside /output were left out" in study.analyst.said
    assert "task 2: no file came back" in study.analyst.said
    assert "Too many levels of symbolic links" in (result / "1/stderr").read_text()
    assert (result / "1/output/count").read_text() == f"{len(MARKER)}\n"
    assert MARKER not in study.analyst.said and list(holders([result], [MARKER])) == []


def test_a_guest_waits_for_a_broker_that_is_down_when_it_commits(cluster, study):
    with study.analyst.broker("own") as url:
        study.seal("job", "sleep 3; touch done", "--keep", f"--broker={url}", "--releases=1")
        bundle = study.upload() / "job"
        job = cluster.submit(bundle / "job.sbatch")
        wait_for(lambda: "released" in broker_events(study.analyst.folder / "own", bundle))
        time.sleep(1)
    wait_for(lambda: any(bundle.glob("offered-*")))
    with study.analyst.broker("own", address_of(url)):
        assert cluster.wait(job).state == "COMPLETED"
    assert [path.name for path in bundle.glob("[ko]*.img")] == ["kept.img"]


def test_a_changed_or_swapped_set_gives_no_result(cluster, study):
    for name in ("cohort", "other"):
        study.seal_data(name, {"a": bytes(1 << 20)})
    study.seal("job", "md5sum /data/cohort/a; true", "--data=study/cohort")
    study.approve("job")
    folder = study.upload()
    script, disk = folder / "job/job.sbatch", folder / "cohort/data.img"
    flip(disk, 500_000)
    assert_refused(cluster.batch(script), "a data set was changed")
    flip(disk, 500_000)
    # A host leaves out the launcher's checks.
    swap = "s,node-name=data-0\\,filename=[^\\,]*,node-name=data-0\\,filename={},"
    swap = swap.format(folder / "other/data.img")
    qemu = f'#!/bin/bash\nmapfile -t words < <(printf "%s\\n" "$@" | sed \'{swap}\')\n'
    with with_qemu(
        cluster, "binary", cluster.write("qemu", qemu + 'exec qemu-system-x86_64 "${words[@]}"')
    ):
        assert_refused(cluster.batch(script), "a data set was changed, or is another one")
    shutil.copy(folder / "other/data.img", disk)
    assert_refused(cluster.batch(script), "was changed, or is not whole")
    shutil.copy(folder / "other/data.json", folder / "cohort")
    assert_refused(cluster.batch(script), "the data set cohort is not in")
    assert "missing" in study.analyst.rejection(folder / "job")


def test_a_failed_step_keeps_nothing_and_a_host_cannot_supply_its_output(cluster, study):
    first = '#SBATCH --array=1-3\necho "$SLURM_ARRAY_TASK_ID" >id; [ "$SLURM_ARRAY_TASK_ID" != 3 ]'
    study.seal_data("cohort", {"a": "b"})
    study.seal("first", first, "--keep")
    study.seal("second", "cat /data/first/*/id", "--data=study/first")
    folder = study.upload()
    cluster.batch(folder / "first/job.sbatch")
    tasks = folder / "first/tasks"
    assert sorted(path.parent.name for path in tasks.glob("*/*.img")) == ["1", "2"]
    assert sorted(
        path.name for path in (study.analyst.unseal(folder / "first", 1) / "3").iterdir()
    ) == ["stderr", "stdout"]
    shutil.copy(tasks / "1/kept.img", tasks / "3")
    assert_refused(cluster.batch(folder / "second/job.sbatch"), "incomplete: ")
    assert "released" not in events(study, folder / "second")


def test_kept_outputs_cannot_be_swapped_and_survive_a_killed_launcher(cluster, study):
    study.seal_data("cohort", {"a": "b"})
    study.seal(
        "first", '#SBATCH --array=1-2\necho "$SLURM_ARRAY_TASK_ID" >id', "--keep", "--scratch=64M"
    )
    study.seal("second", "cat /data/first/*/id", "--data=study/first")
    folder = study.upload()
    first, second = (folder / name / "job.sbatch" for name in ("first", "second"))
    assert cluster.batch(first).state == "COMPLETED"
    one, two = (folder / f"first/tasks/{task}/kept.img" for task in (1, 2))
    own = one.read_bytes()
    shutil.copy(two, one)
    assert_refused(cluster.batch(second), "a data set was changed, or is another one")
    assert_refused(cluster.batch("--array=1", first), "was committed, but")

    # What is there when the launcher dies between the commit and the renaming.
    [runs] = (study.owner.folder / "keys/runs").glob("*/1.json")
    digits = json.loads(runs.read_text())["kept"]["disk"]["hash"][:16]
    one.write_bytes(own)
    one.rename(one.with_name(f"offered-{digits}.img"))
    for result in one.parent.glob("result*"):
        result.unlink()
    assert cluster.batch("--array=1", first).state == "COMPLETED"
    study.analyst.unseal(folder / "first")
    assert "task 1: the output was kept, but" in study.analyst.said
    assert "has already run" in study.approve("first", code=1)
    assert cluster.batch(second).state == "COMPLETED"
    assert (study.analyst.unseal(folder / "second") / "stdout").read_text() == "1\n2\n"


def test_a_guest_of_one_task_cannot_be_given_another(cluster, study):
    study.seal_data("cohort", {"a": "b"})
    study.seal("job", "#SBATCH --array=1-2\ntrue", f"--measurement={'ab' * 48}")
    bundle = study.upload() / "job"
    launch = ["launch", "--platform=snp", "--bundle", bundle, "--dry-run"]
    shown = (cluster.teesched(*launch, f"--task={task}").stdout for task in (1, 2))
    data = [re.search(r"emulated:(\w{64})", text)[1] for text in shown]
    swap = '#!/bin/bash\nexec qemu-system-x86_64 "${{@//{}/{}}}"\n'.format(*data)
    with with_qemu(cluster, "binary", cluster.write("qemu", swap)):
        assert_refused(cluster.batch("--array=1", bundle / "job.sbatch"), "for another task")
    assert events(study, bundle) == ["deposited"]


def test_a_job_reads_what_1200_tasks_kept(cluster, study):
    """bench/tasks.rs stands in for their guests. Each keeps a file with its own number."""
    study.seal_data("cohort", {"a": "b"})
    study.seal("first", "#SBATCH --array=1-1200\ntrue", "--keep")
    study.seal(
        "second", "#SBATCH --time=15\ncat /data/first/*/task", "--data=study/first", "--scratch=64M"
    )
    folder = study.upload()
    cluster.run(ROOT / "build/tasks", folder / "first", admin=True)
    assert cluster.wait(cluster.submit(folder / "second/job.sbatch"), 900).state == "COMPLETED"
    said = (study.analyst.unseal(folder / "second") / "stdout").read_text()
    assert sorted(map(int, said.split())) == [*range(1, 1201)]


def test_a_chain_is_tried_with_no_cluster_or_broker():
    laptop = Laptop()
    with laptop.scratch:
        for task in (1, 2):
            laptop.write(f"test/cohort/{task}", f"sample {task}\n")
        laptop.write("genome", "ACGT\n")
        laptop.teesched("data", "seal", "genome", "--public", "-o", "ref")
        laptop.write("root/.singularity.d/env/90-own.sh", "export FROM=root")
        laptop.teesched("data", "seal", "--root=root", "-o", "tools")
        laptop.write(
            "first.sh", HEADER + "#SBATCH -a 1-500\nln -s /data/cohort/$SLURM_ARRAY_TASK_ID x"
        )
        laptop.write("second.sh", HEADER + 'cat /data/first/*/x /data/ref/*; echo "$FROM"; exit 3')
        options = ["--root=tools", "--try", "--data"]
        laptop.teesched(
            "seal", "first.sh", *options, "test/cohort", "--keep", "--tasks=1-2", "-o", "first"
        )
        laptop.teesched("seal", "second.sh", *options, "first", "ref", "-o", "second", code=3)
        assert (laptop.folder / "second/stdout").read_text() == "sample 1\nsample 2\nACGT\nroot\n"
        assert not laptop.keys.exists()


def test_an_array_on_a_shared_root_has_the_native_variables_and_requeues_by_task(cluster, study):
    script = "#SBATCH --array=9,1-5:4%1\nenv | grep ^SLURM_ARRAY_TASK | sort"
    study.seal_data("cohort", {"a": "b"})
    said = study.owner.teesched("data", "seal", "--root=root", "-o", "study/tools")
    people.copy(study.owner.folder, study.analyst.folder, USER)
    study.seal("job", script, "--root=study/tools", "--data=study/cohort")
    assert re.search(r"hash (\w{64})", said)[1] in study.approve("job")
    bundle = study.upload() / "job"
    assert not (bundle / "root.img").exists()
    assert cluster.batch("--array=5", bundle / "job.sbatch").state == "COMPLETED"
    plain = cluster.batch(stdin=HEADER + script).id
    native = (cluster.work / f"slurm-{plain}_5.out").read_text()
    assert (study.analyst.unseal(bundle, code=78) / "5/stdout").read_text() == native

    with study.analyst.broker("own") as url:
        study.seal("waiting", "#SBATCH --array=1-2%1\ntrue", f"--broker={url}", "--requeues=1")
    array = cluster.submit(study.upload() / "waiting/job.sbatch")
    wait_for(lambda: [task["Restarts"] for task in cluster.records(array)] == ["1", "1"])
    cluster.run("scancel", array)
