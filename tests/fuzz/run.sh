#!/bin/bash
# run.sh SECONDS [TARGET...]: fuzzes the targets side by side. Findings land in build/fuzz/.
set -euo pipefail
cd "$(dirname "$0")/../.."
seconds=$1
shift
(($#)) || set -- site model profile script submit prolog messages handshake payload request evidence study deposit

# The flags that cargo-fuzz would pass. They need no nightly compiler.
triple=$(rustc -vV | sed -n 's/^host: //p')
coverage=$(printf -- '-Cllvm-args=-sanitizer-coverage-%s ' level=4 inline-8bit-counters pc-table trace-compares)
RUSTFLAGS="-Cpasses=sancov-module $coverage -Coverflow-checks -Cdebug-assertions -Copt-level=2" \
    cargo build --release --target "$triple" --package teesched-fuzz --features engine

FUZZ_STATE=$(mktemp -d)
export FUZZ_STATE
trap 'rm -rf "$FUZZ_STATE"' EXIT
sed 's|^audit_log.*|audit_log = "/dev/null"|; /^groups/d; /^except_users/d; /^allow_groups/d' \
    common/tests/data/site-1.toml | install -m 644 /dev/stdin "$FUZZ_STATE/teesched.toml"

mkdir -p build/fuzz/{site,model,profile,script,submit,prolog}
cp etc/teesched.toml common/tests/data/site-1.toml build/fuzz/site
cp models/model.json build/fuzz/model
cp tests/profiler/data/*.json build/fuzz/profile
cp tests/slurm/jobscripts/* build/fuzz/script
printf '%s\n' '#SBATCH --tee="a"' 'cat <<E' '#SBATCH --tee b' E >build/fuzz/script/tagged
printf '%s\n' tee,sgx 'snp&a' gres:x:1 100 60 30 2 2 '2 3 0 0 0' TEESCHED_{LEVELS=confidential+none,KEEP_TIME=} \
    TEESCHED_{MAX_SLOWDOWN=9,ON_PLATFORM=snp,'PROFILE={"format":1,"elapsed_s":9}'} >build/fuzz/submit/job
cp spank_plugin/logic/tests/data/verdict-1.json build/fuzz/prolog
printf '%s\n' SLURM_JOB_{UID=0,GID=0,PARTITION=sgx,ACCOUNT=clinic,CONSTRAINTS=a} "SPANK_TEESCHED_DECISION=$(
    tr -d '\n' <spank_plugin/logic/tests/data/decision-1.json | sed 's/"sgx2"/"sgx"/; s/"emulated": true/"emulated": false/'
)" >build/fuzz/prolog/job
PYTHONPATH=tests .venv/bin/python tests/fuzz/sealed_seeds.py build/fuzz "$FUZZ_STATE"

declare -A pids
for target; do
    FUZZ_TARGET=$target "${CARGO_TARGET_DIR:-target}/$triple/release/fuzz" -max_total_time="$seconds" -timeout=60 \
        -artifact_prefix="build/fuzz/$target-" "build/fuzz/$target" 2>"build/fuzz/$target.log" &
    pids[$target]=$!
done
status=0
for target; do
    wait "${pids[$target]}" || status=1
    echo "$target: $(tail -n 1 "build/fuzz/$target.log")"
done
exit $status
