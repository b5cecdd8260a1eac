#!/bin/bash
# Profiles Bowtie2, predicts its slowdown, and submits five jobs to a private Slurm cluster.
set -euo pipefail
PATH=$(cd "$(dirname "$0")/../.venv/bin" && pwd):$PATH
examples=/usr/share/doc/bowtie2/examples
demo=$(mktemp -d /tmp/teesched-demo-XXXXXX)
chmod 755 "$demo"
mkdir "$demo/work"
cd "$demo/work"
export XDG_DATA_HOME=$demo/data

finish() {
    [[ ! -d $demo/cluster ]] || teesched sandbox down "$demo/cluster"
    rm -rf "$demo"
}
trap finish EXIT

heading() { printf '\n== %s\n' "$1"; }
fail() { echo "demo: $1" >&2; exit 1; }
show() {
    echo "\$ $*"
    teesched sandbox run "$demo/cluster" -- "$@"
}

heading "A private Slurm cluster. Its TEEs are emulated and protect nothing."
teesched sandbox up "$demo/cluster" --nodes 2

heading "Profile Bowtie2 natively, on Debian's sample reads"
zcat "$examples/reference/lambda_virus.fa.gz" >lambda.fa
zcat "$examples/reads/reads_1.fq.gz" >reads.fq
bowtie2-build --quiet lambda.fa lambda >/dev/null
cat >align.sh <<'SCRIPT'
#!/bin/sh
#SBATCH --mem=256M --time=5
bowtie2 --quiet --no-head -x lambda -U reads.fq -S "$1"
echo "aligned $(wc -l <"$1") reads on Linux $(uname -r), platform ${TEESCHED_PLATFORM:-none}"
SCRIPT
show teesched profile -o align.json -- sh align.sh native.sam

heading "Predict what each TEE would cost it"
show teesched predict align.json --mem 256M --time 5

heading "1. A confidential job runs in a guest"
show sbatch --wait -o 1.out --tee=confidential --tee-profile=align.json --tee-platform=sev \
    align.sh guest.sam
cat 1.out
cmp native.sam guest.sam || fail "the guest's alignments differ from the native ones"
echo "The guest's alignments equal the native ones."

heading "2. A small enclave job goes to an SGX node"
# shellcheck disable=SC2016 # The job expands these.
show sbatch --wait -o 2.out --tee=enclave --mem=64M --time=1 \
    --wrap 'echo "ran on $SLURMD_NODENAME, platform $TEESCHED_PLATFORM"'
grep 'platform sgx' 2.out || fail "the job did not run on an SGX node"

heading "3. A large one with a tight ceiling is refused"
if show sbatch --tee=enclave --tee-max-slowdown=1.2 --mem=128G -c 8 --time=600 align.sh big.sam; then
    fail "the job was not refused"
fi

heading "4. A job on two nodes, whose guests talk over WireGuard"
cat >halves.sh <<'SCRIPT'
#!/bin/bash
#SBATCH --nodes=2 --mem=256M --time=10
split --lines=20000 -d -a1 reads.fq half
srun sh -c 'bowtie2 --quiet --no-head -x lambda -U half$SLURM_PROCID | sed "s/^/$(hostname) /"' >both.txt
cut -d' ' -f1 both.txt | sort | uniq -c | sed 's/^ *\([0-9]*\) /aligned \1 reads on /'
SCRIPT
show sbatch --wait -o 4.out --tee=restricted halves.sh
cat 4.out
cmp <(sort native.sam) <(cut -d' ' -f2- both.txt | sort) || fail "the two nodes' alignments differ"
[[ $(grep -c 'reads on' 4.out) = 2 ]] || fail "the job did not run on two nodes"
echo "Together they equal the native ones."

heading "5. A sealed job, whose script, reads and results the cluster never sees"
# The user's own machine, and the cluster's file system.
mkdir -p "$demo/laptop/root/bin" "$demo/laptop/index"
cd "$demo/laptop"
aligner=$(command -v bowtie2-align-s)
ldd "$aligner" | grep -o '/[^ ]*' | xargs cp --dereference --parents --target-directory=root
cp "$aligner" "$(command -v busybox)" root/bin
ln -s busybox root/bin/sh
cp ../work/lambda.*.bt2 index
# Markers to look for: one in the script and its stdout, and one in each read's name and alignment.
in_script=script$RANDOM$RANDOM$RANDOM in_data=patient$RANDOM$RANDOM$RANDOM
sed "1~4s/^@/@$in_data-/" ../work/reads.fq >reads.fq
bowtie2 --quiet --no-head -x index/lambda -U reads.fq -S native.sam
cat >secret.sh <<SCRIPT
#!/bin/sh
#SBATCH --mem=256M --time=5
bowtie2-align-s --quiet --no-head -x /input/index/lambda -U /input/reads.fq -S /output/sealed.sam
echo "$in_script: aligned \$(busybox wc -l </output/sealed.sam) reads"
SCRIPT
show teesched seal secret.sh --root root --input index reads.fq --allow-emulated -o ../work/bundle
cd ../work
show sbatch --wait -o 5.out bundle/job.sbatch
cat 5.out
cd ../laptop
show teesched unseal ../work/bundle -o result
cat result/stdout
cmp native.sam result/output/sealed.sam || fail "the sealed alignments differ from the native ones"
echo "The sealed job's alignments equal the native ones."
if ! { grep -q "$in_script" result/stdout && grep -q "$in_data" result/output/sealed.sam; }; then
    fail "the result lacks its markers"
fi
leaks=$(grep -Rls -D skip -e "$in_script" -e "$in_data" "$demo/cluster" "$demo/work" || true)
[[ -z $leaks ]] || fail "these files of the cluster hold a marker: $leaks"
echo "No file of the cluster holds a marker."

heading "Done. Predictions are for real TEEs; these runs were emulated, so their times say nothing."
