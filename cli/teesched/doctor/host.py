"""This host's files, runtimes and hardware."""

import os
import pwd
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path

from teesched import _core
from teesched._core import TeeschedError, slurm_conf
from teesched.doctor import Finding
from teesched.doctor.plugins import installed
from teesched.sandbox.layout import Layout
from teesched.site import Site
from teesched.slurm import scontrol
from teesched.slurm.conf import is_controller
from teesched.system import launcher
from teesched.system.launcher import Hardware


def check_files(site: Site, conf: Mapping[str, str]) -> Iterator[Finding]:
    """Check that users cannot change what root reads, and that the controller can use its files."""
    plugins, name = installed(conf), conf.get("slurmuser", "root")
    try:
        controller = pwd.getpwnam(name)
    except KeyError:
        raise TeeschedError(f"SlurmUser {name} does not exist here; create that user") from None
    programs = [path.resolve().with_name("teesched-launch") for path in plugins]
    guarded = [
        site.path,
        site.model_path,
        site.load_path,
        site.audit_log.parent,
        *plugins,
        *programs,
    ]
    faults = set()
    for path in filter(os.path.exists, filter(None, guarded)):
        try:
            _core.check_trusted(path, controller.pw_uid)
        except TeeschedError as error:
            faults.add(str(error))
    for path in filter(os.path.exists, filter(None, (site.path, site.model_path))):
        if not _allows(path, controller, stat.S_IROTH):
            faults.add(f"{name} cannot read {path}; run `chmod a+r {path}`")
    folder = site.audit_log.parent
    if is_controller(conf) and not (folder.is_dir() and _allows(folder, controller, stat.S_IWOTH)):
        faults.add(f"{name} cannot write the audit log; run `install -d -o {name} {folder}`")
    yield from (Finding("fail", "permissions", fault) for fault in sorted(faults))
    if not faults:
        yield Finding("ok", "permissions", "users cannot change the site file, model or plugins")


def _allows(path: Path, user: pwd.struct_passwd, others_bit: int) -> bool:
    status = path.stat()
    in_group = status.st_gid in os.getgrouplist(user.pw_name, user.pw_gid)
    shift = 6 if status.st_uid == user.pw_uid else 3 if in_group else 0
    return user.pw_uid == 0 or bool(status.st_mode & others_bit << shift)


def check_platforms(site: Site, detected: Hardware) -> Iterator[Finding]:
    """Check for emulation, and for what each platform that this host serves needs."""
    in_sandbox = Layout(slurm_conf().parent).marker.exists()
    try:
        nodes = scontrol.show("node")
    except TeeschedError:
        nodes = {}
    missing = launcher.missing(site.path)
    for name, platform in site.platforms.items():
        subject = f"platform {name}"
        if platform["emulated"] and in_sandbox:
            yield Finding("warn", subject, "is emulated, as in any sandbox: it protects nothing")
        elif platform["emulated"]:
            yield Finding("fail", subject, "is emulated, so its jobs run unprotected; remove it")
        own = scontrol.nodes_in(platform["partition"], nodes, platform["constraint"])
        serves = in_sandbox or detected["node"] in own
        if not platform["emulated"] and (why := detected["unavailable"].get(platform["tee"])):
            missing[name].insert(0, f"{platform['tee']} is not available here: {why}")
        for fault in missing[name]:
            elsewhere = "" if serves else " (only the platform's own nodes need this)"
            yield Finding("fail" if serves else "warn", subject, fault + elsewhere)
