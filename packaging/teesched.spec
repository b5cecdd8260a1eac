# rpm.sh stages the files, and defines the macros that name Slurm and Python.

# The files go in as they were built and tested: nothing is stripped, compiled or rewritten.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _binary_payload w6.gzdio
# The plugins and the Python module are no libraries for others.
%global __provides_exclude_from ^/usr/lib/teesched/
%global about teesched runs sensitive Slurm jobs in the cheapest trusted execution\
environment that protects them enough.

Name: teesched
Version: %{teesched_version}
Release: 1.slurm%{slurm}%{?dist}
Summary: teesched's command line: profile, predict, calibrate and train
License: GPL-3.0-or-later
ExclusiveArch: x86_64
Requires: teesched-node = %{version}-%{release}, xz
# Any other interpreter brings its own libraries.
%if "%{cli_python}" == "/usr/bin/python3"
Requires: python3 >= 3.11
Requires: python3dist(matplotlib), python3dist(numpy), python3dist(pyelftools), python3dist(scipy)
Requires: python3dist(scikit-learn), python3dist(threadpoolctl), python3dist(tomli-w)
%endif
Recommends: squashfs-tools, veritysetup
Suggests: bash-completion

%description
%{about}

%package node
Summary: teesched's SPANK plugin and launcher, for nodes and submit hosts
Requires: %{slurm_package} >= %{slurm_major}, %{slurm_package} < %{slurm_major}.99
Recommends: valgrind
Suggests: qemu-kvm-core, perf

%description node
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

%files controller -f %{stage}/teesched-controller.files
