#!/bin/bash
# Installs what is missing for a make target: setup.sh build|demo|test|lint...
# With NO_INSTALL=1, or without apt, it only says what is missing.
set -euo pipefail
PATH=$PATH:/usr/sbin
root=$(dirname "$0")/..
missing=()

# A third word in packages.txt is a program or header that stands for the package, for sites
# that build their own Slurm or QEMU.
present() {
    local package=$1 stand_in=$2
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) = installed ]] && return
    case $stand_in in
    "") return 1 ;;
    *.h)
        local flags
        read -ra flags <<<"${SLURM_CPPFLAGS:-}"
        echo "#include <$stand_in>" | cc "${flags[@]}" -E - &>/dev/null
        ;;
    *) command -v "$stand_in" >/dev/null ;;
    esac
}

rust_is_recent() {
    local least have
    least=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' "$root/Cargo.toml")
    have=$(cargo --version 2>/dev/null | cut -d' ' -f2) || return 1
    printf '%s\n' "$least" "$have" | sort --check=quiet --version-sort
}

while read -r target package stand_in; do
    if [[ " $* " = *" $target "* ]] && ! present "$package" "$stand_in"; then
        missing+=("$package")
    fi
done <"$root/scripts/packages.txt"
# Debian's plain rustc is too old; the -web packages follow the current release.
rust_is_recent || missing+=(rustc-web cargo-web)
if [[ " $* " = *" lint "* ]]; then
    cargo clippy --version &>/dev/null || missing+=(rust-web-clippy)
    cargo fmt --version &>/dev/null || missing+=(rustfmt-web)
fi

((${#missing[@]})) || exit 0
echo "teesched: missing Debian packages: ${missing[*]}" >&2
if [[ -n ${NO_INSTALL:-} ]] || ! command -v apt-get >/dev/null; then
    echo "teesched: going on without installing them" >&2
    exit 0
fi
as_root=(env DEBIAN_FRONTEND=noninteractive)
if ((EUID != 0)); then
    command -v sudo >/dev/null || {
        echo "teesched: have root run: apt-get install ${missing[*]}" >&2
        exit 1
    }
    as_root=(sudo "${as_root[@]}")
fi
"${as_root[@]}" apt-get update -qq || echo "teesched: using the package lists at hand" >&2
"${as_root[@]}" apt-get install -qq --no-install-recommends --no-remove "${missing[@]}" >/dev/null
