#!/bin/bash
# rpm.sh DIR client|cluster: builds teesched-client there, or the four RPMs for the Slurm release
# that is installed.
set -euo pipefail
umask 022
mkdir -p "$1"
out=$(realpath "$1")
cd "$(dirname "$0")/.."
if ! command -v rpmbuild >/dev/null; then
    echo "teesched: rpmbuild is missing; install rpm-build, which Debian calls rpm" >&2
    exit 1
fi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

if [[ $2 = client ]]; then
    packaging/stage.sh "$work/stage"
    spec=(packaging/client.spec)
else
    slurm=$(.venv/bin/python -c 'from teesched import slurm; print("%d.%02d.%d" % slurm.release())')
    slurm_plugins=$(.venv/bin/python -c 'from teesched import slurm; print(slurm.plugin_dir())')
    # OpenHPC and some vendors give Slurm's package a name of their own.
    slurm_package=$(rpm --query --queryformat '%{NAME}' --file "$slurm_plugins/auth_munge.so" 2>/dev/null) ||
        slurm_package=slurm
    packaging/stage.sh "$work/stage" "$slurm_plugins"
    spec=(packaging/cluster.spec --define "cli_python ${CLI_PYTHON:-/usr/bin/python3}"
        --define "slurm_package $slurm_package" --define "slurm $slurm" --define "slurm_major ${slurm%.*}"
        --define "slurmctld_package ${slurm_package/slurm/slurm-slurmctld}"
        --define "slurmd_package ${slurm_package/slurm/slurm-slurmd}")
fi
for root in "$work"/stage/*; do
    find "$root" -mindepth 1 \
        -type d \( -regex "$root/usr/.*teesched.*" -printf '%%dir /%P\n' -o -true \) -o \
        -path "$root/etc/*" -printf '%%config(noreplace) /%P\n' -o \
        -printf '/%P\n' >"$root.files"
done

rpmbuild --quiet -bb --load packaging/macros.rpm --define "_topdir $work/top" --define "stage $work/stage" \
    --define "teesched_version $(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)" "${spec[@]}"
mv "$work"/top/RPMS/*/*.rpm "$out"
