"""The plugins' C under AddressSanitizer and UndefinedBehaviorSanitizer, inside real Slurm."""

import shutil
import subprocess

from cluster import ROOT, started, wait_for
from teesched import slurm

SANITIZE = "-fsanitize=address,undefined -fno-omit-frame-pointer"
OUR_FILES = ("spank_plugin/", "spank_tee.so", "job_submit_tee.so")


def instrument(cluster):
    """Restarts the daemons with instrumented plugins; returns the environment for clients."""
    daemons, reports = cluster.sandbox.daemons, cluster.folder("reports")
    reports.chmod(0o1777)
    nodes = [name for name in daemons.names() if name == "plain" or name.endswith("-node")]
    daemons.stop("slurmctld", *nodes)
    for plugin in cluster.layout.lib.glob("*.so"):
        plugin.unlink()
    build = ["make", "-C", ROOT, "--assume-old=rust", "plugins"]
    subprocess.run(
        [*build, f"PLUGIN_DIR={cluster.layout.lib}", f"SANITIZE={SANITIZE}"],
        check=True,
        umask=0o022,
    )
    runtime = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    options = {
        "LD_PRELOAD": runtime,
        "ASAN_OPTIONS": f"log_path={reports}/asan:detect_leaks=0",
        "UBSAN_OPTIONS": f"log_path={reports}/ubsan",
    }
    words = ["env", *(f"{name}={value}" for name, value in options.items())]
    # slurmd starts the prolog with an empty environment.
    stepd = cluster.root / "slurmstepd"
    stepd.write_text(f'#!/bin/sh\nexec {" ".join(words)} {slurm.program("slurmstepd")} "$@"\n')
    stepd.chmod(0o755)
    leaks = f"ASAN_OPTIONS=log_path={reports}/asan:detect_leaks=1"
    daemons.start("slurmctld", [*words, leaks, slurm.program("slurmctld"), "-D"])
    for node in nodes:
        daemons.start(node, [*words, slurm.program("slurmd"), "-D", "-N", node, "-d", stepd])
    wait_for(lambda: "UP" in cluster.run("scontrol", "ping", env=options, check=False).stdout)
    return options, reports


def test_the_plugins_are_clean():
    with started() as cluster:
        options, reports = instrument(cluster)
        cluster.write("p.json", '{"format": 1, "elapsed_s": 1}')
        tagged = ("--tee=none", "--tee=restricted", "--tee-max-slowdown=99", "--tee-keep-time")
        for words in (
            (*tagged, "--tee-profile=p.json", "--mem-per-cpu=99", "--time-min=1", "--array=1-2"),
            ("--tee-record=recorded.json",),
            ("--tee-profile=absent.json",),
        ):
            assert cluster.batch(*words, "--wrap=srun true", env=options).state == "COMPLETED"
        assert "unknown level" in cluster.refusal("--tee=" + "x" * 9999, "--wrap=true", env=options)
        assert (
            cluster.run(
                "salloc", "srun", "--tee=enclave", "true", env=options, check=False
            ).returncode
            == 78
        )
        shutil.rmtree(cluster.layout.run / "node" / "jobs")
        (cluster.layout.run / "node" / "jobs").touch()
        assert cluster.batch("--wrap=true", env=options).state == "COMPLETED"

        cluster.sandbox.daemons.stop("slurmctld")
        assert b"__asan_report" in (cluster.layout.lib / "job_submit_tee.so").read_bytes()
        findings = "\n\n".join(report.read_text() for report in reports.iterdir()).split("\n\n")
        assert [finding for finding in findings if any(name in finding for name in OUR_FILES)] == []
        for plugin in cluster.layout.lib.glob("*.so"):
            plugin.unlink()
            shutil.copy(ROOT / "build" / plugin.name, plugin)
        cluster.sandbox.start_controller()
