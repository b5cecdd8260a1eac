#!/bin/bash
# build.sh CACHE FILE: builds the firmware of sealed guests. CACHE keeps edk2's source. With the same
# gcc, binutils and nasm it gives the same bytes, wherever it is built.
set -euo pipefail
own=$(dirname "$(realpath "$0")") output=$(realpath -m "$2")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"$own/source.sh" "$1" "$work"
cp -r "$own" "$work/TeeschedPkg"
cd "$work"

platform=OvmfPkg/OvmfPkgX64
sed -n 's|^--- a/||p' "$own/edk2.patch" | xargs sed -i 's/\r$//' $platform.{dsc,fdf}
patch --quiet --strip=1 --fuzz=0 <"$own/edk2.patch"
# edk2 checks much of what the host says only with ASSERT, so those stay. A setting of a package that
# no module uses would be an error.
sed "/^\[Components\]/,\$d; /MDEPKG_NDEBUG\|NetworkPkg\|Shell\|OvmfTpm/d; s|$platform.fdf|TeeschedPkg/volumes.fdf|" $platform.dsc |
    cat - "$own/modules.dsc" >TeeschedPkg/sealed.dsc
# Our drivers need 1 MiB of the 14.5 that each boot would unpack.
sed -n '/^\[FD.MEMFD\]/,/^\[FV/{/^\[FV/!p}' $platform.fdf |
    sed 's/0xF80000/0x200000/; s/= 0xF8$/= 0x20/; s/|0xE80000/|0x100000/' >TeeschedPkg/memory.fdf
sed -n '/^\[Rule/,$p' $platform.fdf >TeeschedPkg/rules.fdf

build() {
    for tool in Common DevicePath GenFfs GenFv GenFw GenSec LzmaCompress; do
        make --jobs="$(nproc)" --directory="BaseTools/Source/C/$tool" BUILD_OPTFLAGS=-O0 || return
    done
    cp BaseTools/Conf/{build_rule,target,tools_def}.template Conf/
    for name in build_rule target tools_def; do mv "Conf/$name.template" "Conf/$name.txt"; done
    BaseTools/BinWrappers/PosixLike/build --platform=TeeschedPkg/sealed.dsc --arch=X64 --tagname=GCC5 \
        --buildtarget=RELEASE -n "$(nproc)" -D FD_SIZE_1MB -D DEBUG_ON_SERIAL_PORT
}
mkdir -p BaseTools/Source/C/{bin,libs}
env --ignore-environment PATH="$work/BaseTools/BinWrappers/PosixLike:/usr/bin:/bin" LC_ALL=C TZ=UTC \
    WORKSPACE="$work" EDK_TOOLS_PATH="$work/BaseTools" CONF_PATH="$work/Conf" PYTHON_COMMAND=python3 \
    SOURCE_DATE_EPOCH=0 PYTHONHASHSEED=0 bash -c "$(declare -f build); build" >log 2>&1 || {
    tail -n 40 log >&2
    exit 1
}
install -D -m 644 Build/OvmfX64/RELEASE_GCC5/FV/SEALED.fd "$output"
