"""Setting `teesched verify --image` against the public sev-snp-measure tool."""

import hashlib
import json
import subprocess

import evidence
from cluster import ROOT, TEESCHED

OPTIONS = (
    "console=ttyS0 quiet loglevel=3 panic=-1 no_timer_check 8250.nr_uarts=1 "
    "i8042.nopnp i8042.nokbd i8042.noaux pci=lastbus=0"
)
# The tool's options for a vCPU type, and its family, model and stepping. The last two have no name
# in QEMU: they are what `-cpu host` gives on a Genoa and on a Bergamo.
TYPES = {
    "--vcpu-type=EPYC-v4": (23, 1, 2),
    "--vcpu-type=EPYC-Milan": (25, 1, 1),
    "--vcpu-type=EPYC-Genoa": (25, 17, 0),
    "--vcpu-type=EPYC-Turin": (26, 0, 0),
    "--vcpu-sig=0xa10f11": (25, 17, 1),
    "--vcpu-sig=0xaa0f02": (25, 160, 2),
}
MILAN = "--vcpu-type=EPYC-Milan"


def receipt(chip, image, firmware, cpus=2, kind=MILAN, options=OPTIONS, features=1):
    """The receipt of a guest whose report has the measurement that the tool computes."""
    tool = [ROOT / ".venv/bin/sev-snp-measure", "--mode=snp", f"--vcpus={cpus}", kind]
    tool += [f"--ovmf={firmware}", f"--kernel={image}/vmlinuz", f"--append={options}"]
    tool += [f"--initrd={image}/initramfs.cpio", f"--guest-features={features:#x}"]
    measurement = bytes.fromhex(subprocess.check_output(tool, text=True))
    made = json.loads((ROOT / "tests/receipts/data/receipt-1.json").read_text().replace(".0,", ","))
    made["decision"] |= {"tee": "sev-snp", "emulated": False}
    made["settings"] = {
        "cpus": cpus,
        "vcpu_type": dict(zip(("family", "model", "stepping"), TYPES[kind], strict=True)),
        "guest_features": features,
        "kernel_options": options,
        "firmware_sha256": hashlib.sha256(firmware.read_bytes()).hexdigest(),
    }
    report = evidence.snp_report(chip, evidence.binding(made), measurement=measurement)
    return made | {"evidence": {"report": report.hex()}}


def verify(chip, receipts, *options):
    paths = [chip / f"receipt-{index}.json" for index in range(len(receipts))]
    for path, content in zip(paths, receipts, strict=True):
        path.write_text(json.dumps(content))
    argv = [TEESCHED, "verify", "--json", *paths, *options]
    return subprocess.run(argv, capture_output=True, text=True)


def statuses(chip, receipts, image, firmware):
    """For each receipt, the status of each check that is about what it booted."""
    run = verify(chip, receipts, f"--image={image}", f"--firmware={firmware}")
    assert run.stdout, run.stderr
    return [
        {c["name"]: c["status"] for c in result["checks"] if c["name"] in ("boot", "measurement")}
        for result in json.loads(run.stdout)["results"]
    ]


def assert_agreement(chip, image, firmware, **other_checks):
    receipts = [
        receipt(chip, image, firmware, cpus, kind, features=features)
        for kind in TYPES
        for cpus, features in [(1, 1), (4, 0x21), (384, 1)]
    ]
    expected = {"measurement": "passed", **other_checks}
    assert statuses(chip, receipts, image, firmware) == [expected] * len(receipts)
