"""doctor finds each fault and names its remedy; init drafts a site file that passes."""

import json
import os
import re
import shutil
import socket
import subprocess
import tomllib

import pytest

from cluster import ROOT, edited, started
from teesched import slurm
from teesched.doctor import host, munge, plugins, routing
from teesched.site import load_site
from teesched.slurm.conf import read_conf

RULE = '[[minimum]]\nlevel = "enclave"\ngroups = ["genomcs"]'
SITE = "[platform.sev]\nmax_time_min = 600\n"


def failures(cluster, *options):
    result = cluster.teesched("doctor", "--json", *options, check=False)
    report = json.loads(result.stdout)
    found = [check["message"] for check in report["checks"] if check["status"] == "fail"]
    assert result.returncode == bool(found)
    return found


def test_a_sandbox_passes_and_says_that_it_is_emulated(cluster):
    report = cluster.teesched("doctor").stdout
    assert "protects nothing" in report
    assert "NUMA node" in report


def test_9p_is_refused_by_name(cluster):
    def doctor(way):
        setting = f'[platform.snp]\nqemu.file_sharing = "{way}"'
        with edited(cluster.layout.site_file, lambda text: text.replace("[platform.snp]", setting)):
            return cluster.teesched("doctor", check=False)

    assert doctor("virtiofs").returncode == 0
    refused = doctor("9p")
    assert refused.returncode == 1
    assert 'qemu.file_sharing = "9p" is refused, since it loses locks' in refused.stdout


@pytest.mark.parametrize(
    ("file", "old", "new", "says"),
    [
        ("slurm.conf", "PrologFlags=Alloc", "", "add PrologFlags=Alloc"),
        ("slurm.conf", "JobSubmitPlugins=tee", "", "add tee to JobSubmitPlugins"),
        ("plugstack.conf", "/node\n", "/node\noptional other.so\n", "put spank_tee.so last"),
        ("plugstack.conf", "required", "#", "spank_tee.so is not loaded"),
        ("plugstack.conf", "required", "optional", "change `optional` to `required`"),
        ("teesched.toml", 'partition = "sev"', 'partition = "amd"', "no partition amd"),
        ("teesched.toml", "max_time_min = 600", "", "set max_time_min = 600"),
        ("teesched.toml", "max_cpus = 8", "max_cpus = 9", "set max_cpus = 8"),
        ("teesched.toml", '_gres = "sev"', '_gres = "asid"', "fewer than 1 of GRES asid"),
        ("teesched.toml", "edmm = true", "epc_mib = 70000", "fewer than 70000 of GRES epc"),
        ("teesched.toml", 'constraint = "sev"', 'constraint = "x"', "no node with feature x"),
        ("teesched.toml", '"env"', '"occlum-absent"', "occlum-absent is not installed"),
        ("teesched.toml", "state_dir", 'munge_socket = "/absent"\nstate_dir', "start munged"),
        ("teesched.toml", "[platform.snp]", f"{RULE}\n[platform.snp]", "no group genomcs"),
        ("teesched.toml", "edmm", "edm", "did you mean `edmm`"),
    ],
)
def test_a_fault_is_named_with_its_remedy(cluster, file, old, new, says):
    with edited(cluster.root / file, lambda text: text.replace(old, new)):
        found = failures(cluster)
    assert found
    assert all(says in message for message in found)


def test_a_partitions_own_limits_count(cluster):
    update = ("scontrol", "update", "PartitionName=sev")
    cluster.run(*update, "MaxMemPerNode=4000", admin=True)
    try:
        drafted = tomllib.loads(cluster.teesched("init").stdout)["platform"]["sev"]
        limit, more = "max_time_min = 600", "\nmax_mem_mib = 5000"
        with edited(cluster.layout.site_file, lambda t: t.replace(limit, limit + more)):
            (found,) = failures(cluster)
    finally:
        cluster.run(*update, "MaxMemPerNode=0", admin=True)
    assert drafted["max_mem_mib"] == 4000
    assert "set max_mem_mib = 4000" in found


def test_a_partitions_memory_for_each_cpu_is_drafted_and_checked(cluster):
    with cluster.changed("PartitionName=sev", "MaxMemPerCPU=4000", "MaxMemPerCPU=0"):
        drafted = tomllib.loads(cluster.teesched("init").stdout)
        (found,) = failures(cluster)
    assert drafted["default_partitions"] == ["normal"]
    keys = ("max_mem_per_cpu_mib", "default_mem_per_cpu_mib")
    assert [drafted["platform"]["sev"][key] for key in keys] == [4000, 100]
    assert "set max_mem_per_cpu_mib = 4000" in found


def test_a_missing_snapshot_is_warned_of_and_a_damaged_one_fails(cluster):
    snapshot = load_site(cluster.layout.site_file).load_path
    snapshot.write_text("{")
    assert "is damaged" in failures(cluster)[0]
    snapshot.unlink()
    assert "teesched-load.timer" in cluster.teesched("doctor").stdout
    cluster.load()
    assert "is fresh" in cluster.teesched("doctor").stdout


def test_settings_that_this_slurm_cannot_run_are_judged_from_the_file(cluster, monkeypatch):
    def said(findings):
        return " ".join(finding.message for finding in findings if finding.status == "fail")

    monkeypatch.setattr(slurm, "release", lambda: (23, 2, 0))
    assert "remove it from PrologFlags" in said(plugins.check({"prologflags": "RunInJob"}))
    assert "PrologFlags" not in said(plugins.check({"prologflags": "ForceRequeueOnFail"}))
    assert "PrologFlags" in said(plugins.check({"prologflags": "DeferBatch"}))
    site = load_site(cluster.layout.site_file)._replace(
        minimums=[{"partitions": ["a"], "groups": []}]
    )
    assert "every job" in said(routing.check(site, {"jobsubmitplugins": "all_partitions,tee"}))
    assert munge.FLAW in said(munge.check_release("munge-0.5.17 (2026-01-14)", "no such fix"))
    assert not said(munge.check_release("munge-0.5.15 (2022-06-22)", f"Fix {munge.FLAW}"))
    assert not said(munge.check_release("munge-0.5.18 (2026-02-10)", "no such fix"))


def test_a_backup_controller_with_an_older_model_fails(cluster, tmp_path):
    site = load_site(cluster.layout.site_file)._replace(model_path=tmp_path / "model.json")
    site.model_path.write_text("older")
    used = tmp_path / "teesched/model.json.good"
    used.parent.mkdir()
    used.write_text("newer")

    def statuses(seconds_later):
        os.utime(used, (site.model_path.stat().st_ctime + seconds_later,) * 2)
        return {f.status for f in routing.check(site, {"statesavelocation": str(tmp_path)})}

    assert "fail" in statuses(60)
    assert "fail" not in statuses(-60)


@pytest.mark.parametrize(
    ("lines", "is_controller"),
    [
        ("SlurmctldHost=head(192.0.2.1)\nSlurmctldHost=spare", False),
        ("SlurmctldHost=head(own)", False),
        ("SlurmctldHost=own(192.0.2.1)\nSlurmctldHost=spare", True),
        ("ControlMachine=head\nBackupController=own.example.org", True),
    ],
)
def test_slurmctld_on_a_node_for_guests_makes_it_no_controller(
    cluster, tmp_path, monkeypatch, lines, is_controller
):
    (tmp_path / "slurm.conf").write_text(f"{lines}\nPluginDir={tmp_path}\n")
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    monkeypatch.setattr(socket, "gethostname", lambda: "own.example.org")
    site = load_site(cluster.layout.site_file)._replace(audit_log=tmp_path / "absent/audit.log")
    conf = read_conf()
    found = [*plugins.check(conf), *host.check_files(site, conf), *routing.check(site, conf)]
    said = " ".join(f"{finding.check}: {finding.message}" for finding in found)
    for words in ("install teesched-controller", "cannot write the audit log", "queue:"):
        assert (words in said) == is_controller


def test_a_plugin_for_another_release_is_caught_before_a_restart(cluster):
    plugin = cluster.layout.lib / "job_submit_tee.so"
    source = (
        "#include <slurm/slurm_version.h>\nconst int plugin_version = SLURM_VERSION_NUMBER + 1;"
    )
    plugin.rename(plugin.with_suffix(".kept"))
    try:
        subprocess.run(
            ["cc", "-shared", "-xc", "-", "-o", plugin], input=source.encode(), check=True
        )
        plugin.chmod(0o755)
        (message,) = failures(cluster)
    finally:
        plugin.with_suffix(".kept").rename(plugin)
    assert "rebuild it before slurmctld restarts" in message


def test_unsafe_permissions_are_caught(cluster):
    cluster.layout.site_file.chmod(0o666)
    found = failures(cluster)
    cluster.layout.site_file.chmod(0o644)
    assert [message for message in found if "chmod go-w" in message] == found != []


def test_emulation_fails_outside_a_sandbox(cluster):
    cluster.layout.marker.unlink()
    found = failures(cluster)
    cluster.layout.marker.touch()
    assert found == ["is emulated, so its jobs run unprotected; remove it"] * 4


def test_init_drafts_what_the_cluster_has(cluster):
    draft = cluster.work / "draft.toml"
    cluster.teesched("init", "-o", draft)
    platforms = tomllib.loads(draft.read_text())["platform"]
    assert sorted(platforms) == ["sev", "sev-snp", "sgx1", "sgx2"]
    assert platforms["sev"]["max_time_min"] == 600
    assert platforms["sev-snp"]["key_slot_gres"] == "sev_es"
    assert (platforms["sgx1"]["epc_mib"], platforms["sgx2"]["epc_mib"]) == (93, 65536)
    assert (
        cluster.teesched("doctor", "--config", draft, check=False).stdout.count("agrees with") == 4
    )
    assert "exists" in cluster.teesched("init", "-o", draft, check=False).stderr


def test_the_shipped_files_configure_a_cluster():
    etc = {file.name: file.read_text() for file in (ROOT / "etc").iterdir()}
    with started(etc["teesched.toml"]) as cluster:
        assert load_site(cluster.layout.site_file).state_dir == cluster.root / "state"
        sandbox, layout = cluster.sandbox, cluster.layout
        sandbox.daemons.stop(*(name for name in sandbox.daemons.names() if name != "namespace"))
        shutil.rmtree(layout.run / "controller")
        ours = r"(?m)^(JobSubmitPlugins|PrologFlags|EnforcePartLimits|GresTypes)=.*"
        others = r"(?m)^(Node|Partition)Name=(sev|sgx1|sgx2)\b.*"
        rest = re.sub(others, "", re.sub(ours, "", layout.slurm_conf.read_text()))
        files = {
            "slurm.conf": etc["slurm.conf"] + rest.replace("sev_es:2", "sev_es:99"),
            "gres.conf": etc["gres.conf"],
            "plugstack.conf": etc["plugstack.conf"].replace("/usr/lib/teesched", str(layout.lib)),
            "teesched.toml": etc["teesched.toml"].replace('"/var/', f'"{cluster.root}/'),
        }
        for name, text in files.items():
            (cluster.root / name).write_text(text)
        sandbox.start(["plain", "sgx-node", "snp-node"])
        dry = ("sbatch", "--test-only", "--wrap=true")
        assert "clinical job goes to snp:" in cluster.run(*dry, "-A", "patient-data").stderr
        assert "goes to sgx:" in cluster.run(*dry, "--tee=enclave").stderr


def test_a_launcher_that_is_only_on_the_administrators_path_is_a_fault(cluster):
    (cluster.work / "my-wrapper").symlink_to("/usr/bin/env")
    path = {"PATH": f"{cluster.work}:/usr/bin:/bin"}
    with edited(cluster.layout.site_file, lambda text: text.replace('"env"', '"my-wrapper"')):
        checked = cluster.teesched("doctor", check=False, env=path)
    assert checked.returncode == 1
    assert "my-wrapper is not installed" in checked.stdout
