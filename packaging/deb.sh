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

stage_files() {
    make --silent "install-$2" DESTDIR="$stage/$1" PREFIX=/usr
    install -D -m 644 LICENSE "$stage/$1/usr/share/doc/$1/copyright"
    [[ ! -d $stage/$1/usr/share/man ]] || gzip -9nr "$stage/$1/usr/share/man"
    mkdir "$stage/$1/DEBIAN"
}

# pack NAME DEPENDS SUGGESTS SUMMARY
pack() {
    cat >"$stage/$1/DEBIAN/control" <<CONTROL
Package: $1
Version: $version
Architecture: $(dpkg --print-architecture)
Maintainer: teesched maintainers
Section: admin
Priority: optional
Depends: $libc, $2
Suggests: $3
Description: $4
 teesched runs sensitive Slurm jobs in the cheapest trusted execution
 environment that protects them enough.
CONTROL
    dpkg-deb --root-owner-group -Zgzip --build "$stage/$1" "$out"
}

stage_files teesched-node node
pack teesched-node "libmunge2, libgomp1, $same_major" "qemu-system-x86, linux-perf" \
    "teesched's SPANK plugin and launcher, for nodes and submit hosts"

stage_files teesched-controller controller
root=$stage/teesched-controller
mkdir -p "$root$slurm_plugins"
ln -sr "$root/usr/lib/teesched/job_submit_tee.so" "$root$slurm_plugins/"
install -D -m 644 etc/logrotate.conf "$root/etc/logrotate.d/teesched"
echo /etc/logrotate.d/teesched >"$root/DEBIAN/conffiles"
install packaging/controller-postinst.sh "$root/DEBIAN/postinst"
pack teesched-controller "libmunge2, $same_micro" teesched "teesched's job_submit plugin, for slurmctld"

stage_files teesched cli
install packaging/cli-prerm.sh "$stage/teesched/DEBIAN/prerm"
python=$(printf ', python3-%s' matplotlib numpy pyelftools scipy sklearn threadpoolctl tomli-w)
pack teesched "teesched-node (= $version), python3 (>= 3.11), xz-utils$python" bash-completion \
    "teesched's command line: profile, predict, calibrate and train"
