"""Key slots and EPC are scheduled."""

import pytest

from cluster import wait_for

SITE = """
[platform.sgx2]
epc_mib = 1000
"""
SEV = ("--tee=confidential", "--tee-platform=sev")


def assert_last_one_waits(cluster, count, *options):
    hold = "touch started.$SLURM_JOB_ID; until [ -e go ]; do sleep 0.1; done"
    *first, last = (cluster.submit(*options, "--wrap", hold) for _ in range(count))
    wait_for(lambda: all((cluster.work / f"started.{job}").exists() for job in first))
    wait_for(lambda: cluster.show(last)["Reason"] == "Resources")
    cluster.write("go", "")
    assert [cluster.wait(job).state for job in (*first, last)] == ["COMPLETED"] * count


def test_with_two_key_slots_a_third_job_waits(cluster):
    assert "sev:2" in cluster.run("sinfo", "-h", "-p", "sev", "-o%G").stdout
    assert_last_one_waits(cluster, 3, *SEV)


def test_steps_do_not_inherit_the_key_slot(cluster):
    meet = "touch $0; timeout 60 sh -c 'until [ -e a -a -e b ]; do sleep 0.1; done' && echo met"
    step = f'srun -n1 --exact --mem=100 sh -c "{meet.replace("$", chr(92) + "$")}"'
    job = cluster.batch(*SEV, "-n2", "--wrap", f"{step} a & {step} b & wait")
    assert job.output.count("met\n") == 2


def test_the_key_slot_is_added_to_the_jobs_own_gres(cluster):
    refused = cluster.refusal(*SEV, "--gres=epc:1", "--wrap=true")
    assert "node configuration is not available" in refused
    job = cluster.submit("--hold", *SEV, "--gres=sev:2", "--wrap=true")
    assert cluster.show(job)["TresPerNode"] in ("gres:sev:1", "gres/sev:1")


def test_two_jobs_whose_epc_needs_exceed_the_nodes_do_not_run_together(cluster):
    assert_last_one_waits(cluster, 2, "--tee=enclave", "--tee-platform=sgx2", "--mem=400")


def test_a_paging_job_reserves_the_whole_epc_and_still_runs(cluster):
    job = cluster.batch("--tee=enclave", "--tee-platform=sgx1", "--mem=1G", "--wrap=true")
    assert job.state == "COMPLETED"
    assert job.fields["TresPerNode"].endswith("epc:93")


def test_more_tasks_than_key_slots_are_refused_with_the_reason(cluster):
    refused = cluster.run("srun", *SEV, "-n3", "true", check=False)
    assert refused.returncode != 0
    assert "needs 3 key slots" in refused.stderr


@pytest.mark.parametrize(("option", "name"), [("mem", "NODE"), ("mem-per-cpu", "CPU")])
def test_a_step_is_told_the_same_memory_as_its_script(cluster, option, name):
    show = f"printenv SLURM_MEM_PER_{name}"
    job = cluster.batch(*SEV, f"--{option}=1G", "--wrap", f"{show}; srun {show}")
    assert job.output == "1024\n1024\n"
