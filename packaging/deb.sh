#!/bin/bash
# deb.sh DIR: builds the three Debian packages there, for the Slurm release that is installed.
set -euo pipefail
umask 022
mkdir -p "$1"
out=$(realpath "$1")
cd "$(dirname "$0")/.."
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT

# Tie the packages to the Slurm package that supplied the headers and plugins of this build.
auth=$(dpkg-query --search '*/auth_munge.so' | head -n 1)
slurm_package=${auth%%:*}
slurm_plugins=$(dirname "${auth##*: }")
slurm=$(dpkg-query -W -f '${source:Upstream-Version}' "$slurm_package")
IFS=. read -r major minor micro <<<"$slurm"
same_major="$slurm_package (>= $major.$minor), $slurm_package (<< $major.$minor.99)"
same_micro="$slurm_package (>= $slurm), $slurm_package (<< $major.$minor.$((micro + 1)))"
version=$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)+slurm$slurm
libc="libc6 (>= $(getconf GNU_LIBC_VERSION | cut -d' ' -f2)), libgcc-s1"

packaging/stage.sh "$stage" "$slurm_plugins"
mkdir "$stage"/teesched{,-node,-controller}/DEBIAN

# pack NAME DEPENDS SUGGESTS SUMMARY [RECOMMENDS]
pack() {
    cat >"$stage/$1/DEBIAN/control" <<CONTROL
Package: $1
Version: $version
Architecture: $(dpkg --print-architecture)
Maintainer: teesched maintainers
Section: admin
Priority: optional
Depends: $libc, $2
Suggests: $3${5:+
Recommends: $5}
Description: $4
 teesched runs sensitive Slurm jobs in the cheapest trusted execution
 environment that protects them enough.
CONTROL
    dpkg-deb --root-owner-group -Zgzip --build "$stage/$1" "$out"
}

pack teesched-node "libmunge2, libgomp1, $same_major" "qemu-system-x86, linux-perf" \
    "teesched's SPANK plugin and launcher, for nodes and submit hosts" valgrind

root=$stage/teesched-controller
echo /etc/logrotate.d/teesched >"$root/DEBIAN/conffiles"
install packaging/controller-postinst.sh "$root/DEBIAN/postinst"
pack teesched-controller "libmunge2, $same_micro" teesched "teesched's job_submit plugin, for slurmctld"

install packaging/cli-prerm.sh "$stage/teesched/DEBIAN/prerm"
python=$(printf ', python3-%s' matplotlib numpy pyelftools scipy sklearn threadpoolctl tomli-w)
pack teesched "teesched-node (= $version), python3 (>= 3.11), xz-utils$python" bash-completion \
    "teesched's command line: profile, predict, calibrate and train" "cryptsetup-bin, squashfs-tools"
