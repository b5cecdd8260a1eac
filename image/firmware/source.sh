#!/bin/bash
# source.sh CACHE DIR [PART...]: unpacks edk2, or some folders of it, in DIR. The archive is that of
# Debian 13's source package. It comes from this machine's Debian mirror, unless it is in CACHE.
# Debian's own patches change none of the modules that are built.
set -euo pipefail
archive=edk2_2025.02.orig.tar.xz
sha256=b63b6053d6d89c74d9291f9e96fde1584be99e6fb9c169ba9511505129d6b049
mkdir -p "$1" "$2"
tree=$(realpath "$2") parts=("${@:3}")
cd "$1"

if [[ ! -e $archive ]] && command -v apt-get >/dev/null; then
    # shellcheck disable=SC2016 # apt fills it in
    for mirror in $(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep '/debian/$' | sort -u); do
        /usr/lib/apt/apt-helper -qq -o APT::Sandbox::User=root download-file \
            "${mirror}pool/main/e/edk2/$archive" "$PWD/partial" "SHA256:$sha256" && mv partial "$archive" && break
    done
fi
sha256sum --check --status <<<"$sha256  $archive" || {
    echo "teesched: $PWD/$archive is missing or altered; copy it there from Debian's edk2 source package" >&2
    exit 1
}
tar --extract --file="$archive" --directory="$tree" --strip-components=1 --no-same-owner \
    "${parts[@]/#/edk2-2025.02/}"
