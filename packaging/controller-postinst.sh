#!/bin/sh
# The audit log is written by slurmctld, which does not run as root.
set -e
if [ "$1" = configure ] && [ ! -d /var/log/teesched ] && getent passwd slurm >/dev/null; then
    install -d -o slurm -g slurm /var/log/teesched
fi
