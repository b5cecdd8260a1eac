"""Runs pytest, with these arguments, in an emulated host. It needs root.

The host has KVM, claims every VM TEE, and has cgroup v2 for Slurm to take over. Each of its two
sockets is a NUMA node with two cores of two threads, which makes as many CPUs as a sandbox claims.
"""

import ctypes
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from hardware import tools
from hardware.platforms import Platforms

# The usual cache of translated code is too small for a QEMU inside.
QEMU = """#!/bin/bash
set -- "${@/tb-size=64,thread=single/tb-size=1024}"
for word; do [[ $word =~ ^([0-9]+)M$ ]] && half=$((BASH_REMATCH[1] / 2))M; done
exec NEWER_QEMU "${@/memory-backend=ram,/}" -smp 8,sockets=2,cores=2,threads=2 \\
    -object memory-backend-memfd,id=n0,size=$half,share=on -numa node,memdev=n0,cpus=0-3 \\
    -object memory-backend-memfd,id=n1,size=$half,share=on -numa node,memdev=n1,cpus=4-7
"""
SITE = '[platform.nested-host]\ntee = "sev"\nemulated = true\nqemu.binary = "{}"\n'
# Where any user can reach tools.NEWER.
NEWER = Path("/run/newer")
SET_UP = rf"""
# The guest has stand-ins over Slurm's commands, and the node's temporary directories.
awk '$5 ~ /\/bin\/s[a-z]+$/ {{ print $5 }}' /proc/self/mountinfo | xargs -r umount
for folder in /tmp /var/tmp /var/spool /run /sys/module; do mount -t tmpfs tmpfs $folder; done
chmod 755 /run /var/spool
mount --bind --mkdir "$0" {NEWER}

mount -t cgroup2 cgroup2 /sys/fs/cgroup
mkdir /sys/fs/cgroup/{{system.slice,tests}}
echo $PPID > /sys/fs/cgroup/tests/cgroup.procs
# Slurm 22.05 overlooks the last controller of the list, which is then pids.
for parent in /sys/fs/cgroup{{,/system.slice}}; do
    echo +cpu +cpuset +memory +pids > $parent/cgroup.subtree_control
done

mkdir -p /sys/module/kvm_{{amd,intel}}/parameters
echo Y | tee /sys/module/kvm_amd/parameters/sev{{,_es,_snp}} > /sys/module/kvm_intel/parameters/tdx
printf '%s 9\n' sev sev_es tdx > /run/misc.capacity
mount --bind /run/misc.capacity /sys/fs/cgroup/misc.capacity
mknod -m 600 /dev/sev c 1 5

# Emulation inside emulation is too slow to boot, so an emulated platform gets KVM too.
mknod -m 666 /run/kvm c 10 232
cat > /run/accelerated <<'END'
#!/bin/bash
exec /run/qemu "${{@/#tcg,*/kvm,device=/run/kvm}}" -cpu host
END
chmod 755 /run/accelerated
mount --bind /run/accelerated /usr/bin/qemu-system-x86_64
"""


def start():
    with tempfile.TemporaryDirectory() as scratch:
        qemu, site = Path(scratch, "host"), Path(scratch, "site.toml")
        qemu.write_text(QEMU.replace("NEWER_QEMU", str(Platforms(Path(scratch)).qemu)))
        qemu.chmod(0o755)
        site.write_text(SITE.format(qemu))
        modules = tools.modules(["kvm_amd", "vsock_loopback"])
        for index, (name, content) in enumerate(modules.items()):
            Path(scratch, f"{index:02}-{name}.ko").write_bytes(content)
        launch = [tools.BUILD / "teesched-launch", "run", f"--config={site}"]
        launch += ["--platform=nested-host", "--cpus=8", "--mem=6000", "--"]
        environment = os.environ | {"MODULES": scratch}
        return subprocess.call([*launch, sys.executable, *sys.argv], env=environment)


def inside():
    libc = ctypes.CDLL(None, use_errno=True)
    for path in sorted(Path(os.environ["MODULES"]).glob("*.ko")):
        module = path.read_bytes()
        if libc.init_module(module, ctypes.c_ulong(len(module)), b""):
            raise OSError(ctypes.get_errno(), f"cannot load {path.name}")
    subprocess.run(["bash", "-ec", SET_UP, tools.NEWER], check=True)
    Platforms(Path("/run"), NEWER)  # Writes /run/qemu.
    for name in ("TMPDIR", "TEESCHED_PLATFORM"):
        os.environ.pop(name, None)
    os.environ |= {"XDG_DATA_HOME": "/tmp/data", "TEESCHED_TEST_PATIENCE": "1800"}
    os.environ["TEESCHED_TEST_CGROUPS"] = "1"
    pytest = [sys.executable, "-m", "pytest", "--timeout=0", "-p", "no:cacheprovider"]
    os.execv(sys.executable, [*pytest, *sys.argv[1:]])


if __name__ == "__main__":
    raise SystemExit(inside() if os.environ.get("TEESCHED_PLATFORM") == "nested-host" else start())
