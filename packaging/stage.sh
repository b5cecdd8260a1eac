#!/bin/bash
# stage.sh DIR [PLUGINS]: puts the files of each package in a folder under DIR. With PLUGINS, the
# directory of Slurm's own plugins, those are the cluster's four packages. Without, the client.
set -euo pipefail
umask 022
stage=$1 slurm_plugins=${2:-}
cd "$(dirname "$0")/.."

stage_license() {
    install -D -m 644 LICENSE "$stage/$1/usr/share/doc/$1/copyright"
}

stage_files() {
    make --silent "install-$2" DESTDIR="$stage/$1" PREFIX=/usr
    stage_license "$1"
    [[ ! -d $stage/$1/usr/share/man ]] || gzip -9nr "$stage/$1/usr/share/man"
}

if [[ -z $slurm_plugins ]]; then
    stage_files teesched-client client
    exit
fi
stage_files teesched-node node
stage_license teesched-guests
stage_files teesched python
stage_files teesched-controller controller
root=$stage/teesched-controller
mkdir -p "$root$slurm_plugins"
ln -sr "$root/usr/lib/teesched/job_submit_tee.so" "$root$slurm_plugins/"
install -D -m 644 etc/logrotate.conf "$root/etc/logrotate.d/teesched"
