"""Sealing a small job, running it in the platform on trial, and opening its result."""

import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from teesched._core import TeeschedError
from teesched.doctor.trial.launch import Launches
from teesched.doctor.trial.step import Step, from_fault
from teesched.system import native

CHECK = "sealed"
SCRIPT = '#!/bin/sh\n#SBATCH --cpus-per-task={}\necho "$1"\n'
WORD = "opened"


def check(launches: Launches, settings: Mapping[str, Any], vendor: Mapping[str, str]) -> Step:
    """`settings` are an ordinary guest's, and `vendor` names certificates and collateral."""
    if launches.platform["launcher"] != "qemu" or launches.platform["tee"] in ("sev", "sev-es"):
        return Step("skip", CHECK, "this kind of platform takes no sealed job")
    try:
        said = _run(launches, settings, vendor)
    except TeeschedError as error:
        return from_fault("fail", CHECK, str(error))
    if said != f"{WORD}\n":
        return Step("fail", CHECK, f"a sealed job printed {said!r}", "report it with `--json`")
    return Step("ok", CHECK, "a sealed job got its key from a broker, and its result opened")


def _run(launches: Launches, settings: Mapping[str, Any], vendor: Mapping[str, str]) -> str:
    folder, program = launches.folder, native.find("teesched-seal")
    (folder / "job.sh").write_text(SCRIPT.format(len(launches.cpus)))
    _copy_shell(folder / "root")
    # These keys guard nothing, and go with the trial.
    trial = ["--keys-on-cluster", *["--allow-emulated"] * launches.platform["emulated"]]
    launches.output([program, "broker", "init", "broker", *trial])
    launches.output([program, "broker", "enrol", "broker", "any"])
    for path in map(Path, vendor.values()):
        for file in filter(Path.is_file, [path, *path.glob("*")]):
            shutil.copy(file, folder / "broker/certs")
    options = ["--root=root", *trial, f"--image={settings['image_dir']}"]
    if launches.platform["tee"] == "sev-snp" and not launches.platform["emulated"]:
        vcpu = "{family},{model},{stepping}".format(**settings["vcpu_type"])
        options.append(f"--vcpu-type={vcpu}")

    serve = [str(program), "broker", "serve", "broker", "--listen=127.0.0.1:0"]
    with subprocess.Popen(serve, cwd=folder, stdout=subprocess.PIPE, text=True) as broker:
        try:
            assert broker.stdout
            if not (url := broker.stdout.readline().removeprefix("serving").strip()):
                raise TeeschedError("the trial's broker did not start; check that loopback is up")
            options += [f"--broker={url}", "--output=bundle"]
            launches.output([program, "seal", "job.sh", *options, "--", WORD])
            launches.output(launches.inside("--bundle=bundle"))
        finally:
            broker.kill()
    launches.output([program, "unseal", "bundle", "-o", "result"])
    return (folder / "result/stdout").read_text()


def _copy_shell(root: Path) -> None:
    libraries = subprocess.run(["ldd", "/bin/sh"], capture_output=True, text=True, check=False)
    for path in ["/bin/sh", *re.findall(r"(/\S+) \(0x", libraries.stdout)]:
        copy = root / path.lstrip("/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
