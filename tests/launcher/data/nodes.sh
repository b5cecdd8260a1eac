#!/bin/bash
# Uses srun on three nodes with seven tasks. The output must be the same in guests.
# shellcheck disable=SC2016
place='echo $SLURM_PROCID/$SLURM_NTASKS $SLURM_NODEID $SLURM_LOCALID $SLURMD_NODENAME $SLURM_STEP_ID'
scontrol show hostnames
echo "$SLURM_JOB_CPUS_PER_NODE $SLURM_TASKS_PER_NODE $SLURM_MEM_PER_CPU ${SLURM_MEM_PER_NODE-}"
srun --label sh -c "$place \$SLURM_MEM_PER_CPU" | sort
srun --distribution=cyclic sh -c "$place" | sort
printf '%s\n' '0-2 echo low %t' '3-6 echo high %t %o' >tasks.conf
srun --label --multi-prog tasks.conf | sort
seq 1000 | srun wc -l
echo only | srun --input=6 --label cat
# Each of these ends only if the other runs beside it.
for own in 0 1; do
    srun --exact -N1 -n1 -r "$((own + 1))" sh -c \
        "touch $own; until [ -e $((1 - own)) ]; do sleep .2; done; echo \$SLURMD_NODENAME" >"$own.out" &
done
wait
cat 0.out 1.out
srun sh -c 'exit $((SLURM_PROCID == 5 ? 3 : 0))'
echo "a failed task: $?"
srun --time=0:01 -N2 -n2 sleep 999 2>late
echo "out of time: $? $(grep -c 'DUE TO TIME LIMIT' late)"
