"""`teesched predict` and the controller give one answer."""

import grp
import json
import os
import pwd
import random
import tomllib

import pytest
import tomli_w

from cluster import ROOT, edited

SHARED = True
LEVELS = ["none", "confidential", "restricted", "enclave"]
PLATFORMS = ["sev", "snp", "sgx1", "sgx2"]
PROFILES = sorted((ROOT / "models/profiles").glob("*.json"))
USER, GROUP = pwd.getpwuid(os.getuid()).pw_name, grp.getgrgid(os.getgid()).gr_name
PLATFORM_KEYS = {
    "max_time_min": [60, 2000],
    "max_mem_mib": [3000, 100_000],
    "max_cpus": [2, 6],
    "default_time_min": [5, 600],
    "cores_per_socket": [2],
    "numa_nodes": [4],
    "numa_policy": ["default"],
    "can_fork": [False],
    "allow_users": [[USER], ["someone-else"]],
    "allow_groups": [[GROUP], ["daemon"]],
    "allow_accounts": [["clinic"], ["physics"]],
}
RULES = [{"accounts": ["clinic"]}, {"groups": [GROUP]}, {"partitions": ["snp", "normal"]}]
# Each option as sbatch spells it, and its values. predict takes the same spelling.
OPTIONS = {
    "--mem": ["0", "100M", "2G", "90G"],
    "--time": ["0:20", "30", "2-12", "unlimited"],
    "--account": ["clinic", "Clinic", "physics"],
    "--partition": ["snp", "sev,sgx2", "normal"],
    "--tee-platform": PLATFORMS,
    "--tee-max-slowdown": ["1.1", "2"],
    "--signal": ["TERM@60", "B:USR1"],
}


def some(rng, choices, share):
    return {key: rng.choice(values) for key, values in choices.items() if rng.random() < share}


def random_site(rng, text):
    site = tomllib.loads(text)
    for platform in site["platform"].values():
        platform |= some(rng, PLATFORM_KEYS, 0.15)
    site["level"] = some(rng, {level: [{"max_slowdown": 1.5}] for level in LEVELS[1:]}, 0.2)
    site["minimum"] = [
        rule | {"level": rng.choice(LEVELS[1:])} | some(rng, {"except_users": [[USER]]}, 0.2)
        for rule in rng.sample(RULES, rng.randrange(3))
    ]
    return tomli_w.dumps(site)


@pytest.mark.parametrize("seed", range(4))
def test_predict_answers_as_sbatch_does(cluster, seed):
    rng, kinds = random.Random(seed), set()
    for _ in range(8):
        with edited(cluster.layout.site_file, lambda text: random_site(rng, text)):
            for _ in range(5):
                options = [f"--tee={rng.choice(LEVELS)}"]
                options += [f"{key}={value}" for key, value in some(rng, OPTIONS, 0.35).items()]
                profile = [rng.choice(PROFILES)] if rng.random() < 0.5 else []
                if profile or rng.random() < 0.5:
                    options.append(f"--cpus-per-task={rng.choice([1, 4, 8])}")
                answer = json.loads(
                    cluster.teesched("predict", "--json", *profile, *options).stdout
                )
                options += [f"--tee-profile={path}" for path in profile]
                submit = ("sbatch", "--test-only", *options, "--wrap=true")
                said = cluster.run(*submit, admin=True, check=False).stderr

                decision = answer["decision"]
                if decision["level"] == "none":
                    assert "teesched" not in said
                else:
                    # The message has the level, the platform, the prediction and both limits.
                    assert all(line in said for line in decision["message"].splitlines())
                kinds.add("none" if decision["level"] == "none" else bool(decision["platform"]))
    assert kinds == {"none", True, False}


def test_a_time_that_is_kept_is_not_slowed_again(cluster):
    options = ("--tee=enclave", "--tee-platform=sgx1", "--mem=2G", "--time=60", "--tee-keep-time")
    job_id = cluster.submit("--hold", *options, "--wrap=true")
    decision = cluster.audited(job_id)["decision"]
    assert decision["slowdown"] > 2
    assert (decision["time_min"], decision["predicted_s"]) == (60, 3600)
