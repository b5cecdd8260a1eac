#!/bin/bash
# stage.sh DIR PLUGINS: puts the files of each of the three packages in a folder under DIR.
# PLUGINS is the directory of Slurm's own plugins.
set -euo pipefail
umask 022
stage=$1 slurm_plugins=$2
cd "$(dirname "$0")/.."

stage_files() {
    make --silent "install-$2" DESTDIR="$stage/$1" PREFIX=/usr
    install -D -m 644 LICENSE "$stage/$1/usr/share/doc/$1/copyright"
    [[ ! -d $stage/$1/usr/share/man ]] || gzip -9nr "$stage/$1/usr/share/man"
}

stage_files teesched-node node
stage_files teesched cli
stage_files teesched-controller controller
root=$stage/teesched-controller
mkdir -p "$root$slurm_plugins"
ln -sr "$root/usr/lib/teesched/job_submit_tee.so" "$root$slurm_plugins/"
install -D -m 644 etc/logrotate.conf "$root/etc/logrotate.d/teesched"
