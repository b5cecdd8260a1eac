#!/bin/sh
# One task of a calibration array, started in the run's directory. It needs no Python.
#
# settings.sh and cases/N.sh set the variables. The task writes into cases/N/, and last of all
# creates done/N, which holds "ok" or what went wrong.
# shellcheck disable=SC1090,SC1091,SC2154

task=$SLURM_ARRAY_TASK_ID
root=$PWD
out=$root/cases/$task
suite=$root/teesched-suite
. ./settings.sh
. "./cases/$task.sh"

# Keeps the budget even if `teesched calibrate` is no longer there to cancel us.
began=$(date +%s)
read -r ends <deadline
[ "$began" -lt "$ends" ] || exit 0

rm -rf "$out"
mkdir -p "$out/scratch" && cd "$out/scratch" || exit 1
export OMP_NUM_THREADS="$threads"
# BLAST+ would report each run to NCBI, and the probe repeats no request to a server.
export BLAST_USAGE_REPORT=false
pairs=0

finish() {
    cd "$root" || exit 1
    rm -rf "$out/scratch"
    echo "$began $(date +%s) $(uname -n)" >"$out/stamp"
    echo "$1" >"done/.$task" && mv "done/.$task" "done/$task"
    exit 0
}

# timed COMMAND...: runs it in what is left of the case's time. Sets `wall`, or `fault`.
timed() {
    left=$((began + timeout_s - $(date +%s)))
    "$suite" time "$((left > 1 ? left : 1))" "$out/wall" "$@" </dev/null >"${stdout:-/dev/null}"
    code=$?
    case $code in
    0) read -r wall <"$out/wall" && return 0 ;;
    124) fault="timed out after $timeout_s s" ;;
    129 | 130 | 143) exit "$code" ;; # cancelled or preempted, so it is to be run again
    *) fault="exit code $code" ;;
    esac
    return 1
}

launch() {
    set -- --platform "$platform" --cpus "$threads" --mem "$mem_mib" -- "$@"
    [ ! -s "$out/sizing.json" ] || set -- --profile "$out/sizing.json" "$@"
    [ -z "$config" ] || set -- --config "$config" "$@"
    timed "$launcher" run "$@"
}

# reported RUNNER...: runs a kernel, and sets `rounds` and `seconds` from the line that it prints.
reported() {
    stdout=$out/stdout
    "$@"
    code=$?
    stdout=
    [ "$code" = 0 ] || return 1
    while read -r program _ count _ elapsed; do
        [ "$program" != teesched-suite ] || { rounds=$count seconds=$elapsed && return 0; }
    done <"$out/stdout"
    fault="the kernel's output was lost"
    return 1
}

# The first run in the platform may stop early. All later runs then do only as many rounds, so
# that a hundredfold slowdown does not take a hundred times as long. A tenth is always done, or
# costs that are paid once would pass for slowdown.
kernel_in_platform() {
    [ "$pairs" != 0 ] || set -- "$@" --seconds "$platform_s" --at-least $((rounds / 10 + 1))
    reported launch "$suite" "$@" --rounds "$rounds"
}

# A command is timed from inside, except in an enclave, where the timer's fork would build a second
# enclave. There the launch of an empty program is taken off instead.
command_in_platform() {
    if [ "$enclave" = yes ]; then
        launch "$suite" empty && startup=$wall && launch "$@" && seconds=$wall
    else
        launch "$suite" time "$timeout_s" inner "$@" && read -r seconds <inner
    fi
}

native() {
    if [ "$kind" = command ]; then
        timed "$@" && seconds=$wall
    else
        reported timed "$suite" "$@" --rounds "$rounds"
    fi
}

# Alternates the two sides, so that a change in the node's speed falls on both.
time_pairs() {
    while [ "$pairs" -lt "$repeats" ]; do
        startup=0
        if [ "$kind" = command ]; then command_in_platform "$@"; else kernel_in_platform "$@"; fi ||
            { fault="in the platform: $fault" && break; }
        inside="$seconds $wall $startup"
        native "$@" || { fault="natively: $fault" && break; }
        echo "$seconds $inside" >>"$out/times"
        pairs=$((pairs + 1))
        [ $(($(date +%s) - began)) -lt "$allowance_s" ] || break
    done
    # Running out of time spoils only the unfinished pair. Any other fault spoils the case.
    case $fault in
    "") ;;
    *"timed out"*) [ "$pairs" != 0 ] || finish "$fault" ;;
    *) finish "$fault" ;;
    esac
}

# profile FILE [OPTION...] -- COMMAND...
profile() {
    timed "$profiler" -o "$@"
}

# only_probe_failed FILE: whether the command succeeded in the profile that has just failed.
only_probe_failed() {
    [ "$code" = 1 ] && [ -e "$1" ] || return 1
    case $(cat "$1") in *'"exit_code": 0,'*) ;; *) return 1 ;; esac
}

# Counting may take half of the profile's time. Past that, the row has the sampled curve alone.
probe() {
    count_s=$((timeout_s / 2))
    timeout_s=$((2 * timeout_s))
    profile "$out/profile.json" --probe --count-budget "$count_s" -- "$@" ||
        only_probe_failed "$out/profile.json" || finish "profiling: $fault"
}

[ -z "$TEESCHED_PLATFORM" ] ||
    finish "the job was sent into a TEE, so nothing can run natively; calibrate as a user under no minimum level"
"$launcher" detect >"$out/detect.json" || echo "{\"kernel\": \"$(uname -r)\"}" >"$out/detect.json"
fault=

case $kind in
survey)
    "$suite" machine >"$out/machine.json" || finish "teesched-suite cannot run"
    for program; do command -v "$program" >/dev/null && echo "$program"; done >"$out/programs"
    reported launch "$suite" empty || finish "in the platform: $fault"
    ;;
startup)
    rounds=1
    time_pairs "$@"
    ;;
kernel)
    reported profile "$out/sizing.json" -- "$suite" "$@" --seconds "$native_s" ||
        finish "natively: $fault"
    time_pairs "$@"
    probe "$suite" "$@" --rounds "$rounds"
    ;;
command)
    prepare || finish "preparing: $fault"
    profile "$out/sizing.json" -- "$@" || finish "natively: $fault"
    time_pairs "$@"
    probe "$@"
    ;;
esac
finish ok
