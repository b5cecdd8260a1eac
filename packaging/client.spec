# rpm.sh stages the files, and loads macros.rpm.

Name: teesched-client
Version: %{teesched_version}
Release: 1%{?dist}
Summary: teesched's seal, data, unseal, broker and verify, which need no cluster
License: GPL-3.0-or-later
ExclusiveArch: x86_64
Requires: bash, gzip, squashfs-tools >= 4.4, util-linux, xz, zstd
# Not every distribution has it, and only OCI images need it.
Recommends: umoci
Suggests: bash-completion, qemu-kvm-core
# These had its files.
Conflicts: teesched < 0.2.0, teesched-node < 0.2.0

%description
%{about}

%install
mkdir -p %{buildroot}
cp -a %{stage}/*/. %{buildroot}

%files -f %{stage}/teesched-client.files
