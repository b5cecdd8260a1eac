#!/bin/bash
# clean-tree.sh TREE PACKAGES: follows docs/admin-guide.md to the letter in a fresh Debian tree,
# which holds the packages from `make deb` and no checkout. Run it as root, after
#   debootstrap --variant=minbase bookworm TREE
set -euo pipefail

if [[ ${1:-} != --inside ]]; then
    mkdir -p "$1/root/check"
    cp "$2"/teesched*.deb "$0" "$1/root/check"
    # The guide's sh blocks, one file each.
    awk -v to="$1/root/check/step" '/^```/ { n += on = $0 == "```sh"; next } on { print > (to n) }' \
        "$(dirname "$0")/../../docs/admin-guide.md"
    # Its own mounts and processes, so that nothing outlives the check.
    # shellcheck disable=SC2016 # The inner shell expands these.
    exec unshare --mount --uts --pid --fork --kill-child sh -c \
        'mount -t proc proc "$0/proc" && mount --rbind /dev "$0/dev" && mount --rbind /sys "$0/sys" &&
         exec chroot "$0" bash /root/check/clean-tree.sh --inside' "$1"
fi

cd /root/check
export DEBIAN_FRONTEND=noninteractive PATH=/usr/sbin:/usr/bin
hostname localhost
echo '127.0.0.1 localhost' >/etc/hosts
apt-get update -qq
apt-get install -qq --no-install-recommends munge slurmctld slurmd slurm-client >/dev/null
echo 'APT::Install-Recommends "false";' >/etc/apt/apt.conf.d/lean

# The working cluster that the guide starts from.
cat >/etc/slurm/slurm.conf <<CONF
ClusterName=check
SlurmctldHost=localhost
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=slurm
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
SlurmctldLogFile=/var/log/slurm/slurmctld.log
SlurmdLogFile=/var/log/slurm/slurmd.log
ProctrackType=proctrack/linuxproc
ReturnToService=2
NodeName=localhost RealMemory=2000
PartitionName=main Nodes=localhost Default=YES
CONF
for daemon in munge slurmctld slurmd; do service $daemon restart; done
srun true

for step in step*; do
    echo "== $step"
    timeout 600 bash -ex "$step" | tee -a transcript
done
grep -qx rehearsal transcript
srun true
test ! -e /usr/lib/teesched
echo "a tagged job was routed and ran, and the cluster works after removal"
