#!/bin/bash
# deb.sh DIR client|cluster: builds teesched-client there, or the four Debian packages for the
# Slurm release that is installed.
set -euo pipefail
umask 022
mkdir -p "$1"
out=$(realpath "$1")
cd "$(dirname "$0")/.."
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
release=$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
libc="libc6 (>= $(getconf GNU_LIBC_VERSION | cut -d' ' -f2)), libgcc-s1"

# pack NAME VERSION SUMMARY DEPENDS FIELD...
pack() {
    install -D -m 644 /dev/stdin "$stage/$1/DEBIAN/control" <<CONTROL
Package: $1
Version: $2
Architecture: $(dpkg --print-architecture)
Maintainer: teesched maintainers
Section: admin
Priority: optional
$(printf '%s\n' "Depends: $libc, $4" "${@:5}")
Description: $3
 teesched runs sensitive Slurm jobs in the cheapest trusted execution
 environment that protects them enough.
CONTROL
    dpkg-deb --root-owner-group -Zgzip --build "$stage/$1" "$out"
}

if [[ $2 = client ]]; then
    packaging/stage.sh "$stage"
    had_its_files="teesched (<< 0.2.0), teesched-node (<< 0.2.0)"
    pack teesched-client "$release" "teesched's seal, data, unseal, broker and verify, which need no cluster" \
        "squashfs-tools, umoci, xz-utils, zstd" "Suggests: bash-completion, qemu-system-x86" \
        "Replaces: $had_its_files" "Breaks: $had_its_files"
    exit
fi

# Tie the packages to the Slurm package that supplied the headers and plugins of this build.
auth=$(dpkg-query --search '*/auth_munge.so' | head -n 1)
slurm_package=${auth%%:*}
slurm=$(dpkg-query -W -f '${source:Upstream-Version}' "$slurm_package")
IFS=. read -r major minor micro <<<"$slurm"
same_major="$slurm_package (>= $major.$minor), $slurm_package (<< $major.$minor.99)"
same_micro="$slurm_package (>= $slurm), $slurm_package (<< $major.$minor.$((micro + 1)))"
version=$release+slurm$slurm
packaging/stage.sh "$stage" "$(dirname "${auth##*: }")"

pack teesched-node "$version" "teesched's SPANK plugin and launcher, for nodes and submit hosts" \
    "libmunge2, libgomp1, $same_major" "Recommends: valgrind" \
    "Suggests: teesched-client, teesched-guests, linux-perf" \
    "Breaks: teesched-client (<< $release), teesched-client (>> $release)"

private_slurm="slurmctld, slurmd, slurm-client"
# SchedMD's own packages have other names.
[[ $slurm_package != slurm-smd* ]] || private_slurm="slurm-smd-slurmctld, slurm-smd-slurmd, slurm-smd-client"
for script in preinst postrm; do
    install -D packaging/guests-service.sh "$stage/teesched-guests/DEBIAN/$script"
done
pack teesched-guests "$version" "what a node needs to run Slurm inside teesched's guests" \
    "teesched-client (= $release), teesched-node (= $version), munge, $private_slurm" \
    "Suggests: qemu-system-x86"

root=$stage/teesched-controller
install -D packaging/controller-postinst.sh "$root/DEBIAN/postinst"
echo /etc/logrotate.d/teesched >"$root/DEBIAN/conffiles"
pack teesched-controller "$version" "teesched's job_submit plugin, for slurmctld" \
    "libmunge2, $same_micro" "Suggests: teesched"

install -D packaging/cli-prerm.sh "$stage/teesched/DEBIAN/prerm"
python=$(printf ', python3-%s' matplotlib numpy pyelftools scipy sklearn threadpoolctl tomli-w)
pack teesched "$version" "teesched's commands to predict, calibrate, train and audit" \
    "teesched-client (= $release), teesched-node (= $version), python3 (>= 3.11)$python"
