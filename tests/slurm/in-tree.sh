#!/bin/bash
# in-tree.sh TREES RELEASE ARGUMENT...: runs pytest on that release of Slurm, in a Debian tree that
# is made under TREES and kept. Run it as root, after `make`. Only the plugins are built again.
set -euo pipefail

declare -A suites=([24.11]=trixie [26.05]=forky)
packages=(
    busybox-static e2fsprogs iproute2 mount openssl procps squashfs-tools strace tcpdump
    gcc libc6-dev libmunge-dev libslurm-dev make
    mariadb-client-core mariadb-server-core munge slurm-client slurmctld slurmd slurmdbd
    libcap-ng0 linux-perf openmpi-bin libopenmpi-dev qemu-system-x86
    python3-cryptography python3-matplotlib python3-pyelftools python3-sklearn python3-tomli-w
    python3-pytest python3-pytest-timeout python3-pytest-xdist
)

fail() {
    echo "in-tree.sh: $*" >&2
    exit 1
}

# From this machine's own mirror, with its apt's settings for proxies and dates.
make_tree() {
    local suite=$1 tree=$2 mirrors
    # shellcheck disable=SC2016 # apt expands this.
    mapfile -t mirrors < <(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian')
    ((${#mirrors[@]})) || fail "apt knows no mirror of Debian; add one, and run apt-get update"
    rm -rf --one-file-system "$tree"
    apt-config dump | sed -En '/^Acquire::(https?::|Check-|Retries)/Ip' >"$scratch/apt.conf"
    mmdebstrap --variant=apt --include="${packages[*]}" --aptopt="$scratch/apt.conf" \
        --dpkgopt=force-unsafe-io "$suite" "$tree" "${mirrors[0]}"
    echo "${packages[*]}" >"$tree/packages"
}

outside() {
    (($# >= 2)) || fail "usage: in-tree.sh TREES RELEASE ARGUMENT..."
    local suite=${suites[$2]:-} tree
    [[ $suite ]] || fail "no tree has Slurm $2; choose one of ${!suites[*]}"
    ((EUID == 0)) || fail "only root can make and enter a tree"
    mkdir -p "$1"
    tree=$(realpath "$1")/$suite
    scratch=$(mktemp -d "$tree.XXXXXX")
    trap 'rm -rf --one-file-system "$scratch"' EXIT
    [[ -e $tree/packages && $(<"$tree/packages") = "${packages[*]}" ]] || make_tree "$suite" "$tree"

    cd "$(dirname "$0")/../.."
    mkdir -m 755 "$scratch/checkout"
    mkdir -m 1777 "$scratch/tmp"
    {
        find . -mindepth 1 -maxdepth 1 ! -name '.*' ! -name build ! -name dist ! -name target
        find build -maxdepth 1 -type f ! -name '*.so' -o -name guest
    } | xargs cp -a --parents -t "$scratch/checkout"
    unshare --mount --net --uts --ipc --pid --fork --kill-child \
        tests/slurm/in-tree.sh --enter "$tree" "$scratch" "${@:2}"
}

# Not by chroot, under which no process may make a user namespace.
enter() {
    mount --bind "$1" "$1"
    cd "$1"
    mkdir -p checkout
    mount --bind "$2/checkout" checkout
    mount --bind "$2/tmp" tmp
    if [[ ${TEESCHED_TEST_RANKS:-} ]]; then
        mount --mkdir --bind -o ro "$TEESCHED_TEST_RANKS" ".$TEESCHED_TEST_RANKS"
    fi
    mount --rbind /dev dev
    mount -t proc proc proc
    mount -t sysfs -o ro sysfs sys
    mount -t tmpfs -o mode=755 run run
    pivot_root . mnt
    exec /usr/bin/env -i PATH=/usr/sbin:/usr/bin HOME=/root LANG=C.UTF-8 TERM="${TERM:-dumb}" \
        ${TEESCHED_TEST_PATIENCE:+"TEESCHED_TEST_PATIENCE=$TEESCHED_TEST_PATIENCE"} \
        ${TEESCHED_TEST_RANKS:+"TEESCHED_TEST_RANKS=$TEESCHED_TEST_RANKS"} \
        /checkout/tests/slurm/in-tree.sh --inside "${@:3}"
}

inside() {
    local release=$1 found
    cd /checkout
    umount --lazy /mnt
    hostname localhost
    echo '127.0.0.1 localhost' >/etc/hosts
    ip link set lo up
    # getaddrinfo ignores 127.0.0.1 when it looks for a configured address.
    ip address add 127.0.0.2/8 dev lo
    found=$(slurmd -V)
    [[ $found = *" $release."* ]] ||
        fail "the tree has $found, not $release; change the release or its suite in this script"
    echo "== $found"

    export TEESCHED_TEST_USER=tester
    id "$TEESCHED_TEST_USER" &>/dev/null || useradd --shell /bin/bash "$TEESCHED_TEST_USER"
    python3 -m venv --system-site-packages --without-pip .venv
    # The Python packages are the tree's own, as at a site, so pip has nothing to do.
    ln -s /usr/bin/true .venv/bin/pip
    make --silent --assume-old=setup --assume-old=rust .venv/bin/teesched-python plugins
    ln -s ../.venv/bin/teesched-python build/
    ln -s ../../build/teesched .venv/bin/
    # Not by exec: this shell is process 1, and reaps the daemons.
    .venv/bin/python -m pytest "${@:2}"
}

case ${1:-} in
--enter) enter "${@:2}" ;;
--inside) inside "${@:2}" ;;
*) outside "$@" ;;
esac
