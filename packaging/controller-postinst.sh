#!/bin/sh
set -e
# Here slurmctld is a service, even if it came with teesched-guests.
condition=/etc/systemd/system/slurmctld.service.d/teesched-guests.conf
if [ "$1" = configure ] && [ -e $condition ]; then
    rm $condition
    [ ! -d /run/systemd/system ] || systemctl daemon-reload || true
fi
# The audit log is written by slurmctld, which does not run as root.
if [ "$1" = configure ] && [ ! -d /var/log/teesched ] && getent passwd slurm >/dev/null; then
    install -d -o slurm -g slurm /var/log/teesched
fi
