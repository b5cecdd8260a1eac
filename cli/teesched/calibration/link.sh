#!/bin/sh
# One of the two jobs of the link's case, started on two nodes in the run's directory:
# link.sh TASK native|inside. The job inside the platform runs second, and creates done/TASK.
# shellcheck disable=SC1090,SC1091,SC2154

task=$1 side=$2
out=cases/$task
. ./settings.sh
. "./cases/$task.sh"

began=$(date +%s)
read -r ends <deadline
[ "$began" -lt "$ends" ] && [ ! -e "done/$task" ] || exit 0

finish() {
    echo "$1" >"done/.$task" && mv "done/.$task" "done/$task"
    exit 0
}

if [ "$side" = native ]; then
    where=natively
    [ -z "$TEESCHED_PLATFORM" ] ||
        finish "the job was sent into a TEE, so nothing can run natively; calibrate as a user under no minimum level"
    mkdir -p "$out" || exit 1
    "$launcher" detect >"$out/detect.json" || echo "{\"kernel\": \"$(uname -r)\"}" >"$out/detect.json"
    ls /sys/class/infiniband/* /sys/class/cxi/* >"$out/rdma" 2>/dev/null
    echo "$began $began $(uname -n)" >"$out/stamp"
else
    where="in the platform"
    [ "$TEESCHED_PLATFORM" = "$platform" ] || finish "the job was not sent to $platform"
    [ -s "$out/native" ] || exit 0
fi

# A node's name need not resolve, so the other node says at what address it sees this one.
set -- srun --nodes=1 --ntasks=1 --exclude="$SLURMD_NODENAME" --mpi=none --input=none
address=$("$@" printenv SLURM_LAUNCH_NODE_IPADDR) || finish "$where: srun started no task"
./teesched-suite link "$address" "$native_s" "$repeats" "$@" "$PWD/teesched-suite" >"$out/$side" ||
    finish "$where: exit code $?"
[ "$side" = native ] || finish ok
