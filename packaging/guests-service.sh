#!/bin/sh
# The preinst and postrm of teesched-guests. Debian's slurmctld package enables and starts its
# service, but a node has that program only for the Slurm inside its guests.
set -e
folder=/etc/systemd/system/slurmctld.service.d
plugin=/usr/lib/teesched/job_submit_tee.so

# A slurmctld that was ever configured may be a controller's. One that comes with this package is
# at most unpacked by now.
was_here() {
    # shellcheck disable=SC2016 # dpkg-query expands these.
    dpkg-query -W -f '${db:Status-Status}${Config-Version}\n' slurmctld slurm-smd-slurmctld 2>/dev/null |
        grep -Eqvx 'not-installed|half-installed|unpacked'
}

case $1 in
install)
    [ ! -e $plugin ] || exit 0
    ! was_here || exit 0
    mkdir -p $folder
    cat >$folder/teesched-guests.conf <<END
# slurmctld came with teesched-guests, for the Slurm inside guests, and is no service here.
# Installing teesched-controller deletes this file.
[Unit]
ConditionPathExists=$plugin
END
    ;;
purge)
    rm -f $folder/teesched-guests.conf
    rmdir $folder 2>/dev/null || true
    ;;
*) exit 0 ;;
esac
[ ! -d /run/systemd/system ] || systemctl daemon-reload || true
