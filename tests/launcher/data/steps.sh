#!/bin/bash
# Uses srun as job scripts do. The output must be the same in a guest.
# shellcheck disable=SC2016
srun --label sh -c 'echo $SLURM_PROCID/$SLURM_NTASKS $SLURM_LOCALID $SLURM_NODEID' | sort
/usr/bin/srun -N1 -n1 --cpus-per-task=2 printenv SLURM_CPUS_PER_TASK
srun -n1 --export=ALL,COLOUR='dark red' --chdir=/usr sh -c 'echo "$COLOUR"; pwd -P'
srun --output='task-%2t.txt' printenv SLURM_PROCID && tail task-*.txt
srun sh -c 'exit $((SLURM_PROCID * 3))' 2>/dev/null
echo "highest exit code: $?"
srun -n 1 -K1 -r0 -J farm printenv SLURM_JOB_NAME
srun -n 2 -K0 sh -c '[ $SLURM_PROCID = 1 ] && sleep 1 && echo spared' 2>/dev/null
printf '%s\n' "# ranks" "1 echo 'two  words' %t %o" '0 printenv SLURM_PROCID' >tasks.conf
srun --label --multi-prog tasks.conf | sort
srun --wait=1 sh -c 'sleep .5; [ $SLURM_PROCID = 0 ] || exec sleep 99' 2>/dev/null
echo "not waited for: $?"
srun -n1 --preserve-env --time=0:01 --mem-per-cpu=50 sh -c 'sleep 1.5; echo $SLURM_NTASKS'
test "$(scontrol show hostnames "$SLURM_JOB_NODELIST")" = "$SLURMD_NODENAME" && echo one node
seq 1000 | srun wc -l
for words in -N2 -n9 "-I --mem-per-cpu=1G" --time=soon "-x $SLURMD_NODENAME" "-n1 -c2 srun -n1 -I"; do
    # shellcheck disable=SC2086
    srun $words true 2>said || echo "refused: $? $(grep error said | grep -v Exited | tr -d 0-9)"
done
srun -n1 --mem-per-cpu=1 --signal=USR1 printenv SLURM_STEP_ID LD_PRELOAD 2>/dev/null
echo sent >here && sbcast here "$PWD/there" && cat there
srun -n1 true 2>&-
echo "closed: $?"
