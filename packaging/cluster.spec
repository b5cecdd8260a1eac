# rpm.sh stages the files, loads macros.rpm, and defines the macros that name Slurm and Python.

Name: teesched
Version: %{teesched_version}
Release: 1.slurm%{slurm}%{?dist}
Summary: teesched's commands to predict, calibrate, train and audit
License: GPL-3.0-or-later
ExclusiveArch: x86_64
Requires: teesched-client = %{version}, teesched-node = %{version}-%{release}
# Any other interpreter brings its own libraries.
%if "%{cli_python}" == "/usr/bin/python3"
Requires: python3 >= 3.11
Requires: python3dist(matplotlib), python3dist(numpy), python3dist(pyelftools), python3dist(scipy)
Requires: python3dist(scikit-learn), python3dist(threadpoolctl), python3dist(tomli-w)
%endif

%description
%{about}

%package node
Summary: teesched's SPANK plugin and launcher, for nodes and submit hosts
Requires: %{slurm_package} >= %{slurm_major}, %{slurm_package} < %{slurm_major}.99
Recommends: valgrind
Suggests: teesched-client, teesched-guests, perf
Conflicts: teesched-client < %{version}, teesched-client > %{version}

%description node
%{about}

%package guests
Summary: What a node needs to run Slurm inside teesched's guests
Requires: teesched-client = %{version}, teesched-node = %{version}-%{release}
# srun and salloc are in Slurm's main package, which teesched-node requires.
Requires: munge, %{slurmctld_package}, %{slurmd_package}
Suggests: qemu-kvm-core

%description guests
%{about}

%package controller
Summary: teesched's job_submit plugin, for slurmctld
Requires: %{slurm_package} = %{slurm}
Suggests: teesched

%description controller
%{about}

%install
mkdir -p %{buildroot}
cp -a %{stage}/*/. %{buildroot}

%post controller
# The audit log is written by slurmctld, which does not run as root.
if [ ! -d /var/log/teesched ] && getent passwd slurm >/dev/null; then
    install -d -o slurm -g slurm /var/log/teesched
fi

%preun
# Python writes these, so rpm does not know them.
find /usr/lib/teesched/python -name __pycache__ -prune -exec rm -r {} +

%files -f %{stage}/teesched.files

%files node -f %{stage}/teesched-node.files

%files guests -f %{stage}/teesched-guests.files

%files controller -f %{stage}/teesched-controller.files
