#!/bin/bash
# Uses srun as job scripts do. The output must be the same in a guest.
# shellcheck disable=SC2016
srun --label sh -c 'echo $SLURM_PROCID/$SLURM_NTASKS $SLURM_LOCALID $SLURM_NODEID' | sort
/usr/bin/srun -N1 -n1 --cpus-per-task=2 printenv SLURM_CPUS_PER_TASK
srun -n1 --export=ALL,COLOUR='dark red' --chdir=/usr sh -c 'echo "$COLOUR"; pwd -P'
srun --output='task-%2t.txt' printenv SLURM_PROCID && tail task-*.txt
srun sh -c 'exit $((SLURM_PROCID * 3))' 2>/dev/null
echo "highest exit code: $?"
test "$(scontrol show hostnames "$SLURM_JOB_NODELIST")" = "$SLURMD_NODENAME" && echo one node
seq 1000 | srun wc -l
