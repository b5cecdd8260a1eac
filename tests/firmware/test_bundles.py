"""Which firmware and measurements `seal` gives a job, and how a node would launch it."""

import base64
import json
import shlex
import shutil
import socket
import ssl
import subprocess

import pytest

import evidence
from cluster import ROOT
from sealing import HEADER, address_of

OWN_BROKER = True
NAMED = "ab" * 48
RECIPIENT = "age1ql3z7hjy54pw3hyww5ayyfg7zqgvc7w3j2elw8zmrj2kg5sfn9aqmcac8p"
BUILT = ROOT / "build/teesched-firmware.fd"


def policy(laptop, bundle):
    header = (bundle / "job.sbatch").read_text().splitlines()[1].removeprefix("#SEALED ")
    record = laptop.folder / "broker/jobs" / f"{json.loads(header)['manifest']}.json"
    return json.loads(record.read_text())["policy"]


def measurements(laptop, *options, header=HEADER):
    bundle = laptop.seal("true", *options, emulated=False, header=header)
    return bundle, policy(laptop, bundle)["measurements"]


def qemu_words(laptop, bundle, tee, more='qemu.image = "/nonexistent"'):
    site = laptop.write("site.toml", f'[platform.p]\ntee = "{tee}"\n{more}\n')
    launch = ["launch", "--config", site, "--platform=p", "--bundle", bundle, "--dry-run"]
    return shlex.split(laptop.teesched(*launch).splitlines()[-1])


def after(words, option):
    return [words[at + 1] for at, word in enumerate(words) if word == option]


def image_copy(laptop, edit):
    image = shutil.copytree(ROOT / "build/guest", laptop.new_name(), ignore=lambda *_: ["vmlinux"])
    manifest = json.loads((image / "image.json").read_text())
    edit(manifest)
    (image / "image.json").write_text(json.dumps(manifest))
    return image


@pytest.mark.parametrize("cpus", [1, 6, 255])
def test_the_measurements_are_those_that_the_public_tool_computes(laptop, cpus):
    bundle, allowed = measurements(laptop, header=f"#!/bin/sh\n#SBATCH -c {cpus}\n")
    tool = [ROOT / ".venv/bin/sev-snp-measure", "--mode=snp", f"--vcpus={cpus}"]
    tool += [f"--ovmf={bundle}/firmware.fd"]
    for kind in ("--vcpu-type=EPYC-Milan", "--vcpu-sig=0xa10f11", "--vcpu-sig=0xb00f21"):
        assert subprocess.check_output([*tool, kind], text=True).strip() in allowed
    assert (bundle / "firmware.fd").read_bytes()[4096:] == BUILT.read_bytes()[4096:]


def test_both_measurements_follow_the_image_and_not_the_memory(laptop):
    def both(*options, memory="1G"):
        header = f"#!/bin/sh\n#SBATCH --mem={memory}\n"
        return measurements(laptop, "--vcpu-type=25,1,1", *options, header=header)[1]

    tdx, snp = both()
    assert both(memory="900G") == [tdx, snp]
    image = image_copy(laptop, lambda own: own["kernel_options"].update(sealed="later=1"))
    assert not {tdx, snp} & set(both("--image", image))


@pytest.mark.parametrize(
    ("tee", "key", "size"), [("sev-snp", "host-data", 32), ("tdx", "mrconfigid", 48)]
)
def test_a_real_platform_boots_the_bundles_firmware_with_its_digest(laptop, tee, key, size):
    bundle = laptop.seal("#SBATCH -c 2\n", "--scratch=1G", emulated=False)
    digest = bytes.fromhex(policy(laptop, bundle)["manifest"])
    options = json.loads((bundle / "manifest.json").read_text())["kernel_options"]
    options = options[tee.replace("-", "_")]
    assert {"nopv", "acpi=off"} & set(options.split()) == {"nopv"}
    bundle = bundle.rename(bundle.with_name(f"a,file={bundle.name}"))
    words, escaped = qemu_words(laptop, bundle, tee), str(bundle).replace(",", ",,")

    protection = after(words, "-object")[1].split(",")
    launch_data = base64.b64encode(digest.ljust(size, b"\0")).decode()
    assert f"{key}={launch_data}" in protection
    assert not {"kernel-hashes=on", "-kernel"} & {*protection, *words}
    assert after(words, "-bios") == [f"{bundle}/firmware.fd"]
    assert after(words, "-fw_cfg") == [
        f"name=opt/teesched/kernel,file={escaped}/vmlinuz",
        f"name=opt/teesched/initramfs,file={escaped}/sealed.cpio",
        f"name=opt/teesched/options,string={options.replace(',', ',,')}",
    ]
    assert after(words, "-smp")[0].split(",")[0] == "2"
    devices = [device.split(",")[0] for device in after(words, "-device")]
    assert devices == ["virtio-serial-pci", "virtserialport", *["virtio-blk-pci"] * 3]
    assert ["read-only=on" in disk for disk in after(words, "-blockdev")] == [True, True, False]


@pytest.mark.parametrize("trial", [[], ["--allow-emulated"]])
def test_other_firmware_is_refused_whatever_it_looks_like(laptop, trial):
    laptop.write("job.sh", HEADER)
    for content in (evidence.firmware(), BUILT.read_bytes()[:-1] + b"!"):
        other = laptop.write("other.fd", content)
        options = ("job.sh", "--root=root", "-o", "never", "--firmware", other, *trial)
        assert "vouch for yours with --measurement" in laptop.teesched("seal", *options, code=1)


def test_a_named_measurement_is_the_only_one_and_may_bring_its_firmware(laptop):
    other = laptop.write("other.fd", evidence.firmware())
    bundle, allowed = measurements(laptop, "--firmware", other, f"--measurement={NAMED}")
    assert allowed == [NAMED]
    words = qemu_words(laptop, bundle, "sev-snp")
    assert (bundle / "firmware.fd").read_bytes() == other.read_bytes()
    assert after(words, "-bios") + after(words, "-kernel") == [
        f"{bundle}/firmware.fd",
        f"{bundle}/vmlinuz",
    ]
    assert "kernel-hashes=on" in after(words, "-object")[1]
    assert "acpi=off" in after(words, "-append")[0]
    assert str(bundle) not in after(qemu_words(laptop, bundle, "tdx"), "-bios")[0]


def test_naming_one_of_our_own_measurements_narrows_the_policy(laptop):
    tdx = measurements(laptop)[1][0]
    bundle, allowed = measurements(laptop, f"--measurement={tdx}")
    assert allowed == [tdx]
    assert after(qemu_words(laptop, bundle, "tdx"), "-bios") == [f"{bundle}/firmware.fd"]


def test_the_broker_finds_what_seal_deposits_in_a_tdx_quote(laptop):
    """Only Intel can sign a quote, so this one is refused, but the broker gives every reason."""
    bundle, allowed = measurements(laptop)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    host, port = address_of(laptop.url).split(":")

    def refusal(rtmr2):
        quote = bytearray(evidence.tdx_quote())
        quote[48 + 136 : 48 + 184], quote[48 + 424] = bytes.fromhex(allowed[0][:96]), rtmr2
        release = {"manifest": policy(laptop, bundle)["manifest"], "recipient": RECIPIENT}
        release["evidence"] = {"hardware": {"report": quote.hex(), "certificates": ""}}
        release["run"] = {"task": None, "signer": "00" * 32}
        with context.wrap_socket(socket.create_connection((host, int(port)))) as stream:
            stream.sendall(json.dumps({"release": release}).encode() + b"\n")
            with stream.makefile() as lines:
                lines.readline()
                return json.loads(lines.readline())["refused"]

    assert "signature:" in refusal(0) and "measurement:" not in refusal(0)
    assert "measurement:" in refusal(1)


def test_a_bundle_keeps_the_kernel_options_of_its_image(laptop):
    image = shutil.copytree(ROOT / "build/guest", laptop.new_name())
    text = (image / "image.json").read_text()
    (image / "image.json").write_text(text.replace("console=null", "console=null later=1"))
    bundle = laptop.seal("true", "--image", image)
    assert " later=1 " in after(qemu_words(laptop, bundle, "sev-snp"), "-fw_cfg")[2]


def test_the_brokers_owner_computes_the_same_measurements(laptop):
    printed = laptop.teesched("broker", "measure", "--cpus=2,1")
    lines = [line.split() for line in printed.splitlines()]
    own = [words for words in lines if words[-1] == "cpus=1"]
    assert [words[0].replace(",", "") for words in own] == measurements(laptop)[1]
    assert own[0][0].split(",")[1:] == ["00" * 48] * 3
    assert [words[1] for words in own[:2]] == ["tdx", "sev-snp"]
    assert len({words[0] for words in lines}) == len(lines) == 2 * len(own)


def test_an_image_without_the_firmware_serves_only_trials(laptop):
    image = image_copy(laptop, lambda own: own["sha256"].pop("sealed.fd"))
    bundle = laptop.seal("true", "--image", image)
    assert policy(laptop, bundle)["measurements"] == []
    # It boots the node's unpacked copy of its kernel.
    words = qemu_words(laptop, bundle, "tdx", more="emulated = true")
    assert after(words, "-kernel")[0].endswith("/guest/vmlinux")
    options = ("job.sh", "--root=root", "-o", "never", "--image", image)
    assert "has no firmware for sealed jobs" in laptop.teesched("seal", *options, code=1)


def test_more_cpus_than_the_guest_can_start_are_refused(laptop):
    laptop.write("job.sh", "#!/bin/sh\n#SBATCH -c 256\n")
    said = laptop.teesched("seal", "job.sh", "--root=root", "-o", "never", code=1)
    assert "cannot have 256 CPUs; ask for 1 to 255" in said
