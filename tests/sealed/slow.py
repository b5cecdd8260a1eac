"""Sealed jobs with images, a scratch disk or a bad end. `make test-sealed` runs them."""

import json
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest

from cluster import assert_refused, wait_for
from sealing import OTHER_FIRMWARE, address_of, broker_events, scratch_disk, upload, with_qemu

VM = True
OVMF = Path("/usr/share/ovmf/OVMF.fd")


def outcome(cluster, laptop, script, *options, code=0, **keywords):
    bundle = upload(cluster, laptop.seal(script, *options, **keywords))
    assert cluster.batch(bundle / "job.sbatch").state == ("FAILED" if code else "COMPLETED")
    return laptop.unseal(bundle, code)


def started(cluster, bundle):
    """Returns the job once it has its key."""
    job = cluster.submit(bundle / "job.sbatch")
    wait_for(lambda: "released" in broker_events(cluster.layout.broker, bundle))
    return job


def test_an_oci_layout_with_two_layers(cluster, laptop):
    steps = """
        umoci init --layout oci && umoci new --image oci:one
        umoci insert --rootless --image oci:one root /
        umoci insert --rootless --image oci:one --tag two --whiteout /bin/vi
        umoci config --image oci:two --config.env FROM=image
        chmod -R a+rX oci
    """
    subprocess.run(["sh", "-ec", steps], cwd=laptop.folder, check=True)
    laptop.write("job.sh", "true")
    said = laptop.teesched("seal", "job.sh", "--root=oci", "-o", "new", code=1)
    assert '["one", "two"]' in said
    result = outcome(cluster, laptop, "echo $FROM /bin/vi* /bin/ls", "--root=oci:two")
    assert (result / "stdout").read_text() == "image /bin/vi* /bin/ls\n"


def test_two_cpus_a_signal_and_odd_outputs(cluster, laptop):
    script = "#SBATCH -c 2\nnproc; mkfifo pipe; mkdir -m 0 shut; kill -9 $$"
    result = outcome(cluster, laptop, script, code=137)
    assert (result / "stdout").read_text() == "2\n"
    assert [path.name for path in (result / "output").iterdir()] == ["shut"]
    assert "left out, such as output/pipe" in laptop.said


def test_a_trial_s_result_has_no_link_that_leads_out_of_it(cluster, laptop):
    script = "mkdir a; cd a; ln -s .. top; ln -s top/.. b; ln -s ../../stdout c; ln -s /etc d"
    result = outcome(cluster, laptop, script)
    assert [str(link.readlink()) for link in (result / "output/a").iterdir()] == [".."]
    assert "3 links were left out" in laptop.said


@pytest.mark.skipif(not OVMF.exists(), reason=f"{OVMF} is absent")
@pytest.mark.parametrize("cpus", [1, 4])
def test_under_uefi_every_cpu_starts_and_no_acpi_code_is_loaded(cluster, laptop, cpus):
    script = f"#SBATCH -c {cpus} --mem=256M\nnproc; ls /sys/firmware /sys/bus"
    with with_qemu(cluster, "firmware", OVMF):
        count, *names = (
            (outcome(cluster, laptop, script, OTHER_FIRMWARE) / "stdout").read_text().split()
        )
    assert int(count) == cpus
    assert {"efi", "acpi"} & set(names) == {"efi"}


def test_a_kernel_that_loads_acpi_code_gets_no_key(cluster, laptop):
    bundle = upload(cluster, laptop.seal("#SBATCH -c 2\ntrue", OTHER_FIRMWARE))
    qemu = '#!/bin/bash\nexec qemu-system-x86_64 "${@//=acpi_init/=renamed}"\n'
    with with_qemu(cluster, "binary", cluster.write("qemu", qemu)):
        assert_refused(cluster.batch(bundle / "job.sbatch"), "loaded its host's ACPI code")
    assert broker_events(cluster.layout.broker, bundle) == ["deposited"]


def test_a_root_that_changes_later_stops_the_guest_and_no_console_hears_it(cluster, laptop):
    tree = shutil.copytree(laptop.root, laptop.folder / "larger", symlinks=True)
    (tree / "table").write_bytes(table := os.urandom(8 << 20))
    bundle = upload(cluster, laptop.seal("sleep 15; cat /table >copy; true", f"--root={tree}"))
    heard = cluster.work / "heard"
    listeners = f"-chardev file,id=a,path={heard},mux=on -device virtio-serial-pci,id=more,addr=9 "
    listeners += "-device virtconsole,chardev=a,bus=more.0 -device isa-serial,chardev=a"
    qemu = cluster.write("qemu", f'#!/bin/sh\nexec qemu-system-x86_64 "$@" {listeners}\n')
    with with_qemu(cluster, "binary", qemu):
        job = started(cluster, bundle)
    with (bundle / "root.img").open("r+b") as image:
        image.seek(image.read().index(table[6 << 20 :][:32]))
        image.write(b"changed")
    assert_refused(cluster.wait(job), "stopped before the job ended")
    assert heard.read_bytes() == b""
    (receipt,) = cluster.home.glob(f".local/share/teesched/receipts/*-{job}.json")
    assert json.loads(receipt.read_text())["sealed"]["release"]["signature"]


def test_a_scratch_disk_holds_more_than_memory_and_no_plaintext(cluster, laptop):
    marker = os.urandom(12).hex()
    script = f"""
        yes {marker} | head -c 1048576 >/tmp/part
        for i in $(seq 320); do cat /tmp/part; done >/tmp/large
        head -n 1 /tmp/large; wc -c </tmp/large; grep MemTotal /proc/meminfo
    """
    bundle = upload(cluster, laptop.seal(script, "--scratch=1G"))
    job = started(cluster, bundle)
    with scratch_disk(bundle).open("rb") as disk:
        assert cluster.wait(job).state == "COMPLETED"
        assert os.fstat(disk.fileno()).st_blocks > (200 << 20) // 512
        assert not any(marker.encode() in part for part in iter(lambda: disk.read(1 << 24), b""))
    first, size, _, kib, _ = (laptop.unseal(bundle) / "stdout").read_text().split()
    assert (first, int(size)) == (marker, 320 << 20)
    assert int(kib) < 320 << 10


def test_a_scratch_disk_that_shrinks_gives_no_result(cluster, laptop):
    script = """
        dd if=/dev/zero of=/tmp/file bs=1M count=16 conv=fsync
        while dd if=/tmp/file of=/dev/null bs=1M iflag=direct; do :; done
    """
    bundle = upload(cluster, laptop.seal(script, "--scratch=64M"))
    monitor = cluster.work / "monitor"
    qemu = f'#!/bin/sh\nexec qemu-system-x86_64 "$@" -qmp unix:{monitor},server=on,wait=off\n'
    with with_qemu(cluster, "binary", cluster.write("qemu", qemu)):
        job = started(cluster, bundle)
    wait_for(lambda: scratch_disk(bundle).stat().st_blocks > (17 << 20) // 512)
    resize = {"execute": "block_resize", "arguments": {"node-name": "scratch", "size": 12 << 20}}
    with socket.socket(socket.AF_UNIX) as qmp:
        qmp.connect(str(monitor))
        qmp.sendall(f'{{"execute": "qmp_capabilities"}}{json.dumps(resize)}'.encode())
        assert_refused(cluster.wait(job), "the scratch disk was changed")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may mount a small file system")
@pytest.mark.parametrize("size", ["4k", "8M"])
def test_a_scratch_disk_without_room_names_its_directory(cluster, laptop, size):
    small = cluster.folder("small")
    bundle = upload(cluster, laptop.seal("dd if=/dev/zero of=/tmp/a conv=fsync", "--scratch=64M"))
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "small", small], check=True)
    try:
        job = cluster.batch(f"--export=TMPDIR={small}", bundle / "job.sbatch")
    finally:
        subprocess.run(["umount", "--lazy", small], check=True)
    assert_refused(job, f"{small} has no room for the job's --scratch disk")


def test_an_expired_job_gets_no_key(cluster, laptop):
    bundle = upload(cluster, laptop.seal("true", "--expires=1"))
    job = cluster.submit("--hold", bundle / "job.sbatch")
    time.sleep(61)
    assert_refused(cluster.release(job), "expired:")


def test_a_requeued_job_runs_once_its_broker_is_back(cluster, laptop):
    with laptop.broker() as url:
        bundle = upload(cluster, laptop.seal("echo done", f"--broker={url}"))
    job = cluster.submit(bundle / "job.sbatch")
    wait_for(lambda: cluster.show(job)["Restarts"] == "1")
    with laptop.broker(address=address_of(url)):
        assert cluster.wait(job).state == "COMPLETED"
    assert (laptop.unseal(bundle) / "stdout").read_text() == "done\n"
